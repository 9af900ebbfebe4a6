"""The parts that the projections' and the experts' kernels share: a tile's product, and what follows it."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from plait_kernels.cuda import four_bits
from plait_kernels.cuda.elementary import silu
from plait_kernels.cuda.launch import await_inputs, padded
from plait_kernels.cuda.weights import LEAST_DEPTH, load_weights, within
from plait_kernels.operands import Matrix


class Tiles(NamedTuple):
    tokens: int
    rows: int  # of the weight
    depth: int  # inputs a step
    warps: int
    stages: int


def fit_tiles(tiles: Mapping[str, int], rows: int, inputs: int, dtype: torch.dtype) -> Tiles:
    """A variant's tiles, for `multiply` on a weight of this shape."""
    tokens, height, depth = tiles["tokens"], tiles["rows"], padded(inputs, LEAST_DEPTH, tiles["depth"])
    if dtype == torch.float32:  # without tensor cores, larger tiles do not fit the registers
        return Tiles(min(tokens, 64), padded(rows, 16, 64), LEAST_DEPTH, warps=4, stages=3)
    same_area = height * tiles["depth"] // depth
    height = max(height, min(same_area, 64))
    return Tiles(tokens, padded(rows, 16, height), depth, tiles["warps"], tiles["stages"])


def fit_vector_tile(weights: int, rows: int, matrix: Matrix) -> tuple[int, int]:
    """The rows and depth at which `multiply_vector` holds about this many weights.

    In int4 it holds twice as many. The 4-bit floats take too many registers for that.
    """
    if matrix.format and matrix.format.kind == "int4":
        weights *= 2
    least_rows = 2 if matrix.gated else 1
    depth = padded(matrix.inputs, LEAST_DEPTH, min(weights // least_rows, 4096))
    return padded(rows, least_rows, min(weights // depth, 128)), depth


@triton.jit
def multiply(
    x_rows, live, gain, eps, weight, n, inside, begin, end,
    INPUTS: tl.constexpr, TYPE: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """rms_norm(x) @ weight[n].T in fp32, over the inputs from `begin` to `end`, for the vectors at `x_rows`.

    The norm's divisor is one number a token, so it is applied to the products, and x is read once. That needs all of
    the inputs. `gain` may be None.
    """
    y = tl.full([x_rows.shape[0], n.shape[0]], 0.0, tl.float32)
    squares = tl.full([x_rows.shape[0], BK], 0.0, tl.float32)
    for first in range(begin, end, BK):
        k = first + tl.arange(0, BK)[None, :]
        w = load_weights(weight, n, inside, first, INPUTS, BK)
        v = tl.load(x_rows[:, None] + k, live[:, None] & within(k, INPUTS, BK), 0.0)
        if gain is not None:
            v = v.to(tl.float32)
            squares += v * v
            v *= tl.load(gain + k, within(k, INPUTS, BK), 0.0)
        y = tl.dot(v.to(TYPE), tl.trans(w.to(TYPE)), y, input_precision="ieee")
    if gain is not None:
        y *= tl.rsqrt(tl.sum(squares, 1) / INPUTS + eps)[:, None]
    return y


@triton.jit
def load_vector(x, first, INPUTS: tl.constexpr, BK: tl.constexpr):
    """BK inputs from `first`, as a row of fp32, with eight neighbours to a thread.

    That is how threads hold 16-bit weights. A single load of fp32 would give each thread four, and the threads would
    then have to exchange them through shared memory.
    """
    if x.dtype.element_ty == tl.float32:
        k = first + 8 * tl.arange(0, BK // 8)[:, None] + tl.arange(0, 4)[None, :]
        halves = tl.join(tl.load(x + k, k < INPUTS, 0.0), tl.load(x + k + 4, k + 4 < INPUTS, 0.0))
        v = tl.reshape(tl.permute(halves, 0, 2, 1), [1, BK])
    else:
        k = first + tl.arange(0, BK)[None, :]
        v = tl.load(x + k, k < INPUTS, 0.0).to(tl.float32)
    return v


@triton.jit
def multiply_vector(x, gain, eps, weight, n, inside, INPUTS: tl.constexpr, BK: tl.constexpr, DEPENDENT: tl.constexpr):
    """`multiply` for one vector, without tensor cores. It awaits x only once its first weights are on their way."""
    y = tl.full([n.shape[0]], 0.0, tl.float32)
    squares = 0.0
    for first in tl.static_range(0, INPUTS, BK):
        if weight.BITS == 4:
            word = first // 8 + tl.arange(0, BK // 8)[None, :]
            wanted = inside[:, None] & within(8 * word, INPUTS, BK)
            w = four_bits.load_words(weight, n.to(tl.int64)[:, None], word, wanted, INPUTS)
        else:
            w = load_weights(weight, n, inside, first, INPUTS, BK)
        if gain is not None:
            g = load_vector(gain, first, INPUTS, BK)
        if first == 0:
            await_inputs(DEPENDENT)
        v = load_vector(x, first, INPUTS, BK)
        if gain is not None:
            squares += tl.sum(v * v)
            v *= g
        if weight.BITS == 4:
            y += four_bits.multiply(weight, w, v)
        else:
            y += tl.sum(w.to(tl.float32) * v, 1)
    if gain is not None:
        y *= tl.rsqrt(squares / INPUTS + eps)
    return y[None, :]


@triton.jit
def activate(y, first, bias, outputs, GATED: tl.constexpr):
    """gate(y + bias) and its columns, for the products y of the weight's rows from `first`."""
    BM: tl.constexpr = y.shape[0]
    BN: tl.constexpr = y.shape[1]
    n = first + tl.arange(0, BN)
    if bias is not None:
        y += tl.load(bias + n, n < (2 * outputs if GATED else outputs), 0.0)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(y, [BM, BN // 2, 2]))
        y = silu(gate) * up
        n = tl.multiple_of(first // 2, BN // 2) + tl.arange(0, BN // 2)
    return y, n[None, :]


@triton.jit
def store_outputs(y, t, live, first, bias, residual, out, outputs, scale, GATED: tl.constexpr):
    """out[t] = residual[t] + scale * gate(y + bias), for the products y of the weight's rows from `first`."""
    BM: tl.constexpr = y.shape[0]
    BN: tl.constexpr = y.shape[1]
    MOST: tl.constexpr = 8192 if residual is None else 4096  # more at once would cost registers, and so programs
    if BM * BN > MOST:
        left, right = tl.split(tl.permute(tl.reshape(y, [BM, 2, BN // 2]), 0, 2, 1))
        store_outputs(left, t, live, first, bias, residual, out, outputs, scale, GATED)
        store_outputs(right, t, live, first + BN // 2, bias, residual, out, outputs, scale, GATED)
    else:
        y, n = activate(y, first, bias, outputs, GATED)
        where, inside = t[:, None] * outputs + n, live[:, None] & (n < outputs)
        y *= scale
        if residual is not None:
            y += tl.load(residual + where, inside, 0.0)
        tl.store(out + where, y, inside)
