"""How weights lie on the device, and how a kernel reads them."""

from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait_kernels.cuda import four_bits
from plait_kernels.operands import Matrix
from plait_kernels.quantization import GROUP, Quantized

LEAST_DEPTH = GROUP  # a step of a product takes whole groups of int8
_WIDENED_ROWS = 8192


class Weight(NamedTuple):
    """A matrix as one argument of a kernel. The parts are those of `Quantized`, but 4-bit `data` is int32."""

    data: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    row_scales: Tensor | None
    KIND: tl.constexpr  # of its `WeightFormat`, or "float"
    BITS: tl.constexpr  # 16 stands for any float
    GROUP: tl.constexpr


@dataclass(frozen=True, eq=False)
class RowMatrix(Matrix):
    dtype: torch.dtype  # of the operands of its products, to which quantized weights are widened in registers

    @cached_property
    def weight(self) -> Weight:
        stored = self.format
        constants = (stored.kind, stored.bits, stored.group) if stored else ("float", 16, None)
        return Weight(self.data, self.scales, self.zeros, self.row_scales, *map(tl.constexpr, constants))


def pack(
    weight: Tensor | Quantized, bias: Tensor | None, gated: bool, device: torch.device, dtype: torch.dtype
) -> Matrix:
    """Row-major, as in a checkpoint, except that each gate row is next to its up row, so that one tile has both."""

    def arranged(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        tensor = tensor.to(device, dtype or tensor.dtype, copy=True)
        return (tensor.unflatten(-2, (2, -1)).transpose(-2, -3).flatten(-3, -2) if gated else tensor).contiguous()

    rows, inputs = weight.shape[-2:]
    outputs = rows // 2 if gated else rows
    bias = None if bias is None else arranged(bias[:, None], torch.float32).flatten()
    if isinstance(weight, Tensor):
        return RowMatrix(arranged(weight, dtype), bias, outputs, inputs, gated, None, dtype)
    weight = weight.map(arranged)
    data = weight.values.view(torch.int32) if weight.format.bits == 4 else weight.values
    return RowMatrix(
        data, bias, outputs, inputs, gated, weight.scales, dtype,
        format=weight.format, zeros=weight.zeros, row_scales=weight.row_scales,
    )  # fmt: skip


def unpack(matrix: Matrix) -> Matrix:
    def in_order(tensor: Tensor) -> Tensor:
        tensor = tensor[..., : matrix.rows, :]
        return tensor.unflatten(-2, (-1, 2)).transpose(-2, -3).flatten(-3, -2) if matrix.gated else tensor

    assert isinstance(matrix, RowMatrix)
    if matrix.format:
        assert matrix.scales is not None
        values = matrix.data.view(torch.uint8) if matrix.format.bits == 4 else matrix.data
        data = _widen(Quantized(values, matrix.scales, matrix.format, matrix.zeros, matrix.row_scales).map(in_order))
    else:
        data = in_order(matrix.data).float()
    bias = None if matrix.bias is None else in_order(matrix.bias[:, None]).flatten()
    return Matrix(data, bias, matrix.outputs, matrix.inputs, matrix.gated, None)


def _widen(weight: Quantized) -> Tensor:
    """In pieces, because the check at a start has only the memory that the weights leave."""
    rows = weight.map(lambda part: part.flatten(0, -2))
    wide = weight.scales.new_empty(rows.shape, dtype=torch.float32)
    for start in range(0, len(wide), _WIDENED_ROWS):
        piece = slice(start, start + _WIDENED_ROWS)
        wide[piece] = rows.map(itemgetter(piece)).widen()
    return wide.view(weight.shape)


def weight_of(matrix: Matrix) -> Weight:
    assert isinstance(matrix, RowMatrix)
    return matrix.weight


def weight_and_bias(matrix: Matrix | None) -> tuple[Weight | None, Tensor | None]:
    return (weight_of(matrix), matrix.bias) if matrix else (None, None)


def product_dtype(matrix: Matrix) -> torch.dtype:
    assert isinstance(matrix, RowMatrix)
    return matrix.dtype


def product_type(matrix: Matrix) -> tl.dtype:
    return getattr(tl, str(product_dtype(matrix)).removeprefix("torch."))


def has_4_bits(matrix: Matrix) -> bool:
    return matrix.format is not None and matrix.format.bits == 4


def scheme(matrix: Matrix) -> str | bool:
    """The fact of a site that names a quantized weight."""
    return matrix.packing or False


@triton.jit
def within(k, INPUTS: tl.constexpr, BK: tl.constexpr):
    """The mask of a step's inputs. It compiles to nothing if the steps are all whole."""
    return (k < INPUTS) | (INPUTS % BK == 0)


@triton.jit
def load_weights(weight, n, inside, first, INPUTS: tl.constexpr, BK: tl.constexpr):
    """The rows n of a weight at BK inputs from `first`. Quantized ones come scaled, in fp32.

    A row's index counts through a whole stack. `first` is a multiple of BK below INPUTS, and BK one of LEAST_DEPTH.
    """
    n = n.to(tl.int64)[:, None]
    if weight.BITS == 4:
        w = four_bits.load_widened(weight, n, inside[:, None], first, INPUTS, BK)
    else:
        k = first + tl.arange(0, BK)[None, :]
        w = tl.load(weight.data + n * INPUTS + k, inside[:, None] & within(k, INPUTS, BK), 0.0)
    if weight.KIND == "int8":
        GROUPS: tl.constexpr = (INPUTS + weight.GROUP - 1) // weight.GROUP
        g = first // weight.GROUP + tl.arange(0, BK // weight.GROUP)[None, :]
        by_group = tl.load(weight.scales + n * GROUPS + g, inside[:, None] & (g < GROUPS), 0.0).to(tl.float32)
        scaled = tl.reshape(w.to(tl.float32), [n.shape[0], BK // weight.GROUP, weight.GROUP]) * by_group[:, :, None]
        w = tl.reshape(scaled, [n.shape[0], BK])
    if weight.KIND == "fp8":
        w = w.to(tl.float32) * tl.load(weight.scales + n, inside[:, None], 0.0)
    return w
