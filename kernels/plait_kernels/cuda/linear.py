"""Projections, fused with the norm before them and with the bias, gate and residual after them."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from plait_kernels.cuda import cublas
from plait_kernels.cuda.launch import await_inputs, cdiv, kernel, launch, padded
from plait_kernels.cuda.norms import norm_facts, normalize
from plait_kernels.cuda.products import (
    fit_tiles,
    fit_vector_tile,
    multiply,
    multiply_vector,
    store_outputs,
)
from plait_kernels.cuda.weights import (
    LEAST_DEPTH,
    load_weights,
    product_dtype,
    product_type,
    scheme,
    weight_and_bias,
    weight_of,
)
from plait_kernels.operands import MLP, Matrix, Norm
from plait_kernels.variants import Selector, Variant

FEW_TOKENS = 16  # up to here, for every program to repeat the norm costs less than a launch
_BAND = tl.constexpr(8)  # tiles of tokens that go through the weight together


class Epilogue(NamedTuple):
    """What follows a product, besides its matrix's bias and gate."""

    residual: Tensor | None
    scale: float
    dtype: torch.dtype


@kernel
def vector_kernel(
    x, gain, weight, bias, residual, out, outputs, eps, scale,
    INPUTS: tl.constexpr, GATED: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """out = residual + scale * gate(rms_norm(x) @ weight.T + bias) for one token. A program takes BN weight rows."""
    first = tl.program_id(0) * BN
    n, rows = first + tl.arange(0, BN), 2 * outputs if GATED else outputs
    y = multiply_vector(x, gain, eps, weight, n, n < rows, INPUTS, BK, DEPENDENT)
    t = tl.arange(0, 1)
    store_outputs(y, t, t == 0, first, bias, residual, out, outputs, scale, GATED)


@kernel
def linear_kernel(
    x, gain, weight, bias, residual, out, tokens, outputs, eps, scale,
    INPUTS: tl.constexpr, GATED: tl.constexpr, TYPE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """out = residual + scale * gate(rms_norm(x) @ weight.T + bias). A program takes BM tokens and BN weight rows.

    A band of token tiles goes through all of the weight before the next starts, so that it stays in L2.
    """
    rows = 2 * outputs if GATED else outputs
    band_programs = _BAND * ((rows + BN - 1) // BN)
    band, index = tl.program_id(0) // band_programs, tl.program_id(0) % band_programs
    band_tiles = tl.minimum((tokens + BM - 1) // BM - band * _BAND, _BAND)  # the last band may be short
    t = (band * _BAND + index % band_tiles).to(tl.int64) * BM + tl.arange(0, BM)
    first = index // band_tiles * BN
    n = first + tl.arange(0, BN)
    await_inputs(DEPENDENT)
    y = multiply(x + t * INPUTS, t < tokens, gain, eps, weight, n, n < rows, 0, INPUTS, INPUTS, TYPE, BK)
    store_outputs(y, t, t < tokens, first, bias, residual, out, outputs, scale, GATED)


@kernel
def split_kernel(
    x, weight, partials, tokens, rows,
    INPUTS: tl.constexpr, SPAN: tl.constexpr, TYPE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """partials[split] = x @ weight.T over that split's SPAN inputs. A program takes BM tokens and BN weight rows."""
    t = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)
    n, split = tl.program_id(1) * BN + tl.arange(0, BN), tl.program_id(2)
    begin, end = split * SPAN, tl.minimum((split + 1) * SPAN, INPUTS)
    await_inputs(DEPENDENT)
    y = multiply(x + t * INPUTS, t < tokens, None, 0.0, weight, n, n < rows, begin, end, INPUTS, TYPE, BK)
    tl.store(partials + (split * tokens + t[:, None]) * rows + n, y, (t[:, None] < tokens) & (n < rows))


@kernel
def epilogue_kernel(
    partials, bias, residual, out, tokens, outputs, scale,
    SPLITS: tl.constexpr, GATED: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """out = residual + scale * gate(sum of partials, in order, + bias). A program takes BM tokens and BN products."""
    t, first = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM), tl.program_id(1) * BN
    n, rows = first + tl.arange(0, BN), 2 * outputs if GATED else outputs
    await_inputs(DEPENDENT)
    y = tl.full([BM, BN], 0.0, tl.float32)
    for split in tl.static_range(SPLITS):
        y += tl.load(partials + (split * tokens + t[:, None]) * rows + n, (t[:, None] < tokens) & (n < rows), 0.0)
    store_outputs(y, t, t < tokens, first, bias, residual, out, outputs, scale, GATED)


@kernel
def widen_kernel(weight, out, rows, INPUTS: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, DEPENDENT: tl.constexpr):
    """out = a quantized weight times its scales. A program takes BK inputs of BN rows."""
    n, first = tl.program_id(0).to(tl.int64) * BN + tl.arange(0, BN), tl.program_id(1) * BK
    w = load_weights(weight, n, n < rows, first, INPUTS, BK)
    await_inputs(DEPENDENT)
    k = first + tl.arange(0, BK)
    tl.store(out + n[:, None] * INPUTS + k, w, (n[:, None] < rows) & (k < INPUTS))


def linear(
    selector: Selector,
    x: Tensor,
    matrix: Matrix,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    variant = selector.choose(
        "linear",
        len(x),
        rows=matrix.rows,
        inputs=matrix.inputs,
        quantized=matrix.format is not None,
        scheme=scheme(matrix),
        **norm_facts(norm),
        bias=matrix.bias is not None,
        gated=matrix.gated,
        scaled=scale != 1,
        residual=residual is not None,
        narrow_input=x.dtype != torch.float32,
        narrow_output=dtype != torch.float32,
    )
    return _VARIANTS[variant.name](variant, x, matrix, norm, Epilogue(residual, float(scale), dtype))


def run_mlp(
    selector: Selector, x: Tensor, mlp: MLP, norm: Norm | None, residual: Tensor | None, scale: float
) -> Tensor:
    hidden = linear(selector, x, mlp.gate_up, norm, dtype=product_dtype(mlp.down))
    return linear(selector, hidden, mlp.down, None, residual, scale)


def prepare_input(variant: Variant, x: Tensor, norm: Norm | None, dtype: torch.dtype) -> tuple[Tensor, Norm | None]:
    """The input as a product should read it, and the norm if that is left to the product."""
    plain_norm = norm is None or (norm.groups == 1 and not norm.centered)
    # `multiply` rounds a vector before it divides by the norm, and fp16 lacks the range for that.
    in_range = norm is None or dtype != torch.float16
    if len(x) <= FEW_TOKENS and plain_norm and in_range:
        return x, norm
    return _operand(variant, x, norm, dtype), None


def norm_arguments(norm: Norm | None) -> tuple[Tensor | None, float]:
    """A product's gain and eps."""
    return (None, 0.0) if norm is None else (norm.weight, float(norm.eps))


def _operand(variant: Variant, x: Tensor, norm: Norm | None, dtype: torch.dtype) -> Tensor:
    return x.to(dtype) if norm is None else normalize(variant, x, norm, dtype)


def _run_vector(variant: Variant, x: Tensor, matrix: Matrix, norm: Norm | None, epilogue: Epilogue) -> Tensor:
    x, norm = prepare_input(variant, x, norm, product_dtype(matrix))
    gain, eps = norm_arguments(norm)
    out = x.new_empty(len(x), matrix.outputs, dtype=epilogue.dtype)
    rows, depth = fit_vector_tile(variant.tiles["weights"], matrix.rows, matrix)
    launch(vector_kernel, (cdiv(matrix.rows, rows), len(x)), variant)(
        x, gain, *weight_and_bias(matrix), epilogue.residual, out, matrix.outputs, eps, epilogue.scale,
        matrix.inputs, matrix.gated, rows, depth, num_warps=variant.tiles["warps"],
    )  # fmt: skip
    return out


def _run_fused(variant: Variant, x: Tensor, matrix: Matrix, norm: Norm | None, epilogue: Epilogue) -> Tensor:
    x, norm = prepare_input(variant, x, norm, product_dtype(matrix))
    gain, eps = norm_arguments(norm)
    out = x.new_empty(len(x), matrix.outputs, dtype=epilogue.dtype)
    tiles = fit_tiles(variant.tiles, matrix.rows, matrix.inputs, product_dtype(matrix))
    launch(linear_kernel, (cdiv(len(x), tiles.tokens) * cdiv(matrix.rows, tiles.rows),), variant)(
        x, gain, *weight_and_bias(matrix), epilogue.residual, out, len(x), matrix.outputs, eps, epilogue.scale,
        matrix.inputs, matrix.gated, product_type(matrix), tiles.tokens, tiles.rows, tiles.depth,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return out


def _run_split(variant: Variant, x: Tensor, matrix: Matrix, norm: Norm | None, epilogue: Epilogue) -> Tensor:
    """Split-K: where tokens and rows give too few programs, the inputs are shared out too."""
    x = _operand(variant, x, norm, product_dtype(matrix))
    tiles = fit_tiles(variant.tiles, matrix.rows, matrix.inputs, product_dtype(matrix))
    span = cdiv(matrix.inputs, variant.tiles["splits"] * tiles.depth) * tiles.depth
    splits = cdiv(matrix.inputs, span)
    partials = x.new_empty(splits, len(x), matrix.rows, dtype=torch.float32)
    launch(split_kernel, (cdiv(len(x), tiles.tokens), cdiv(matrix.rows, tiles.rows), splits), variant)(
        x, weight_of(matrix), partials, len(x), matrix.rows,
        matrix.inputs, span, product_type(matrix), tiles.tokens, tiles.rows, tiles.depth,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return _finish(variant, partials, matrix, epilogue)


def _run_cublas(variant: Variant, x: Tensor, matrix: Matrix, norm: Norm | None, epilogue: Epilogue) -> Tensor:
    x = _operand(variant, x, norm, product_dtype(matrix))
    weight = matrix.data[: matrix.rows] if matrix.format is None else _widen(variant, matrix)
    bare = matrix.bias is None and not matrix.gated and epilogue.residual is None and epilogue.scale == 1
    if bare:
        return cublas.multiply(x, weight, epilogue.dtype)
    return _finish(variant, cublas.multiply(x, weight, torch.float32)[None], matrix, epilogue)


def _widen(variant: Variant, matrix: Matrix) -> Tensor:
    out = matrix.data.new_empty(matrix.rows, matrix.inputs, dtype=product_dtype(matrix))
    depth = padded(matrix.inputs, LEAST_DEPTH, 512)
    rows = 4096 // depth
    launch(widen_kernel, (cdiv(matrix.rows, rows), cdiv(matrix.inputs, depth)), variant)(
        weight_of(matrix), out, matrix.rows, matrix.inputs, rows, depth
    )
    return out


def _finish(variant: Variant, partials: Tensor, matrix: Matrix, epilogue: Epilogue) -> Tensor:
    splits, tokens, _ = partials.shape
    out = partials.new_empty(tokens, matrix.outputs, dtype=epilogue.dtype)
    columns = padded(matrix.rows, 2, 512)
    height = 1024 // columns
    launch(epilogue_kernel, (cdiv(tokens, height), cdiv(matrix.rows, columns)), variant)(
        partials, matrix.bias, epilogue.residual, out, tokens, matrix.outputs, epilogue.scale,
        splits, matrix.gated, height, columns,
    )  # fmt: skip
    return out


_VARIANTS = {"vector": _run_vector, "fused": _run_fused, "wide": _run_fused, "split": _run_split, "cublas": _run_cublas}
