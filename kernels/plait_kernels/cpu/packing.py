"""Lays weights out in the panels that linear.c and int8.c read."""

import contextlib
import mmap
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from plait_kernels.operands import Matrix
from plait_kernels.quantization import GROUP, INT8_FORMAT, Quantized

_HUGE_PAGE = 2 << 20
_STREAMS = 4
_STREAM_GAP_BYTES = 17 * 64  # keeps the streams in different cache sets


@dataclass(frozen=True, eq=False)
class PanelMatrix(Matrix):
    bf16: bool  # otherwise fp32, or with scales int8
    stream_bytes: int  # from one stream to the next
    shape: tuple[int, ...]  # of the weight


class WeightMemory:
    """Hands out memory from large mappings on huge pages, which stream faster. Untouched memory costs nothing."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, count: int, dtype: torch.dtype) -> Tensor:
        size = count * dtype.itemsize
        if size > len(self._free):
            mapping = mmap.mmap(-1, max(size + _HUGE_PAGE, 128 * _HUGE_PAGE), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # not every system has them
                mapping.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(mapping, dtype=torch.uint8)
        taken, self._free = self._free[:size], self._free[-(-size // 64) * 64 :]
        return taken.view(dtype)


def pack_panels(weight: Tensor | Quantized, bias: Tensor | None, gated: bool, memory: WeightMemory) -> PanelMatrix:
    rows, inputs = weight.shape[-2:]
    scales = None
    if isinstance(weight, Quantized):
        assert weight.format == INT8_FORMAT
        pairs = _by_panel(F.pad(weight.values, (0, -inputs % GROUP)), gated).unflatten(-1, (-1, 2))
        lines, dtype = pairs.transpose(-2, -4).transpose(-1, -2).flatten(-2), torch.int8  # [..., line, 8, 4]
        by_group = _by_panel(weight.scales, gated).transpose(-1, -3)
        scales = memory.take(by_group.numel(), torch.bfloat16).view(by_group.shape).copy_(by_group)
    else:
        dtype = weight.dtype if weight.dtype == torch.bfloat16 else torch.float32
        panels = _by_panel(F.pad(weight, (0, -inputs % _STREAMS)) if inputs % _STREAMS else weight, gated)
        lines = (
            panels.movedim(-1, -3) if dtype == torch.float32 else panels.transpose(-1, -3)
        )  # bf16 pairs j with j + 8
    streams = lines.unflatten(-3, (-1, _STREAMS)).movedim(-3, 0)
    length = streams[0].numel()
    stride = length + _STREAM_GAP_BYTES // dtype.itemsize
    data = memory.take(_STREAMS * stride, dtype).view(_STREAMS, stride)
    data[:, :length].view(streams.shape).copy_(streams)
    if bias is not None:
        bias = _by_panel(bias[:, None], gated).contiguous()
    outputs = rows // 2 if gated else rows
    layout = dtype == torch.bfloat16, stride * dtype.itemsize, tuple(weight.shape)
    return PanelMatrix(
        data, bias, outputs, inputs, gated, scales, *layout, format=None if scales is None else INT8_FORMAT
    )


def unpack_panels(matrix: PanelMatrix) -> Matrix:
    """Undo `pack_panels`, and widen to fp32."""
    data, inputs = matrix.data, matrix.inputs
    *stack, rows, _ = matrix.shape
    panel_count = -(-rows // 2 // 8) if matrix.gated else -(-rows // 16)

    def by_row(panels: Tensor) -> Tensor:
        if matrix.gated:
            return panels.transpose(-3, -4).flatten(-3, -2)[..., : matrix.outputs, :].flatten(-3, -2)
        return panels.flatten(-4, -2)[..., : matrix.outputs, :]

    line = (8, 4) if matrix.scales is not None else (8, 2) if matrix.bf16 else (2, 8)
    streams = data[:, : -_STREAM_GAP_BYTES // data.itemsize].unflatten(1, (*stack, panel_count, -1, *line))
    lines = streams.movedim(0, -3).flatten(-4, -3)
    if matrix.scales is not None:
        pairs = lines.unflatten(-1, (2, 2)).transpose(-1, -2).transpose(-2, -4)
        values = by_row(pairs.flatten(-2))[..., :inputs]
        weight = Quantized(values, by_row(matrix.scales.transpose(-1, -3)), INT8_FORMAT).widen()
    else:
        panels = lines.transpose(-1, -3) if matrix.bf16 else lines.movedim(-3, -1)
        weight = by_row(panels)[..., :inputs].float()
    bias = None if matrix.bias is None else by_row(matrix.bias).flatten()
    return Matrix(weight.contiguous(), bias, matrix.outputs, inputs, matrix.gated, None)


def _by_panel(weight: Tensor, gated: bool) -> Tensor:
    """[..., panels, 2, 8, inputs], with zeros after the last output."""
    if gated:
        return _pad(weight.unflatten(-2, (2, -1)), 8).unflatten(-2, (-1, 8)).transpose(-3, -4)
    return _pad(weight, 16).unflatten(-2, (-1, 2, 8))


def _pad(weight: Tensor, multiple: int) -> Tensor:
    missing = -weight.shape[-2] % multiple
    return F.pad(weight, (0, 0, 0, missing)) if missing else weight
