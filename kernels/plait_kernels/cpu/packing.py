"""Lays weights out in the panels that linear.c and quantized.c read."""

import contextlib
import mmap
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from plait_kernels.cpu.build import build_library
from plait_kernels.cpu.library import load_library
from plait_kernels.operands import Matrix
from plait_kernels.quantization import INT4_GROUPS, INT8_FORMAT, Quantized

_HUGE_PAGE = 2 << 20
_STREAMS = 4
_SPAN = 32  # quantized rows are padded to a multiple of this many inputs
_STREAM_GAP_BYTES = 17 * 64  # keeps the streams in different cache sets
_SCALE_TYPES = {torch.bfloat16: "BF16", torch.float16: "FP16", torch.float32: "FP32"}


@dataclass(frozen=True, eq=False)
class PanelMatrix(Matrix):
    bf16: bool  # otherwise fp32, or quantized
    stream_bytes: int  # from one stream of floats to the next
    shape: tuple[int, ...]  # of the weight

    @property
    def kind(self) -> str:
        """As library.h names it."""
        return "FLOATS" if self.format is None else self.format.kind.upper()

    @property
    def scale_type(self) -> str | None:
        """As library.h names it."""
        if self.scales is None:
            return None
        return {"NVFP4": "E4M3", "MXFP4": "E8M0"}.get(self.kind) or _SCALE_TYPES[self.scales.dtype]

    @property
    def group(self) -> int | None:
        return None if self.format is None else self.format.group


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


def pack_panels(
    weight: Tensor | Quantized, bias: Tensor | None, gated: bool, memory: WeightMemory, band_panels: int | None = None
) -> PanelMatrix:
    """`band_panels` is that of the library that will read the matrix, by default the host's own."""
    rows, inputs = weight.shape[-2:]
    if isinstance(weight, Quantized):
        band_panels = band_panels or load_library(build_library("cc", None)).plait_band_panels()
        data = _to_bands(_as_words(weight), gated, band_panels, memory).view(weight.values.dtype)
        parts = weight.scales, weight.zeros, weight.row_scales
        scales, zeros, row_scales = (
            None if part is None else _to_bands(part, gated, band_panels, memory) for part in parts
        )
    else:
        data = _to_streams(weight, gated, memory)
        scales = zeros = row_scales = None
    return PanelMatrix(
        data=data,
        bias=None if bias is None else _by_panel(bias[:, None], gated).contiguous(),
        outputs=rows // 2 if gated else rows,
        inputs=inputs,
        gated=gated,
        scales=scales,
        format=weight.format if isinstance(weight, Quantized) else None,
        bf16=data.dtype == torch.bfloat16,
        stream_bytes=0 if isinstance(weight, Quantized) else data.stride(0) * data.itemsize,
        shape=tuple(weight.shape),
        zeros=zeros,
        row_scales=row_scales,
    )


def unpack_panels(matrix: PanelMatrix) -> Matrix:
    """Undo `pack_panels`, and widen to fp32."""
    if matrix.format is None:
        weight = _from_streams(matrix).float()
    else:
        words = _from_bands(matrix.data.view(torch.int32), matrix).contiguous()
        values = words.view(matrix.data.dtype)[..., : matrix.inputs * matrix.format.bits // 8]
        parts = matrix.scales, matrix.zeros, matrix.row_scales
        scales, zeros, row_scales = (None if part is None else _from_bands(part, matrix) for part in parts)
        assert scales is not None
        weight = Quantized(values, scales, matrix.format, zeros, row_scales).widen()
    bias = None if matrix.bias is None else _by_row(matrix.bias, matrix).flatten()
    return Matrix(weight.contiguous(), bias, matrix.outputs, matrix.inputs, matrix.gated, None)


def overwrite_panels(matrix: PanelMatrix, block: Tensor, row: int, column: int) -> None:
    """In an ungated, unstacked matrix of fp32."""
    assert matrix.data.dtype == torch.float32 and not matrix.gated and len(matrix.shape) == 2
    panel_size = 16 * -(-matrix.inputs // _STREAMS)  # in one stream
    rows = torch.arange(row, row + block.shape[0])
    columns = torch.arange(column, column + block.shape[1])
    row_places = rows // 16 * panel_size + rows % 16
    column_places = columns % _STREAMS * matrix.data.stride(0) + columns // _STREAMS * 16
    matrix.data.view(-1)[row_places[:, None] + column_places] = block


def _to_streams(weight: Tensor, gated: bool, memory: WeightMemory) -> Tensor:
    """The layout of linear.c."""
    dtype = weight.dtype if weight.dtype == torch.bfloat16 else torch.float32
    panels = _by_panel(_pad_inputs(weight, _STREAMS), gated)
    lines = panels.movedim(-1, -3) if dtype == torch.float32 else panels.transpose(-1, -3)  # bf16 pairs j with j + 8
    streams = lines.unflatten(-3, (-1, _STREAMS)).movedim(-3, 0)
    length = streams[0].numel()
    stride = length + _STREAM_GAP_BYTES // dtype.itemsize
    data = memory.take(_STREAMS * stride, dtype).view(_STREAMS, stride)
    data[:, :length].view(streams.shape).copy_(streams)
    return data


def _from_streams(matrix: PanelMatrix) -> Tensor:
    *stack, rows, _ = matrix.shape
    panel_count = -(-rows // 2 // 8) if matrix.gated else -(-rows // 16)
    line = (8, 2) if matrix.bf16 else (2, 8)
    streams = matrix.data[:, : -_STREAM_GAP_BYTES // matrix.data.itemsize]
    lines = streams.unflatten(1, (*stack, panel_count, -1, *line)).movedim(0, -3).flatten(-4, -3)
    panels = lines.transpose(-1, -3) if matrix.bf16 else lines.movedim(-3, -1)
    return _by_row(panels, matrix)[..., : matrix.inputs]


def _as_words(weight: Quantized) -> Tensor:
    """The values, with 4 stored bytes to an int32."""
    assert weight.format == INT8_FORMAT or (weight.format.bits == 4 and weight.format.group in INT4_GROUPS)
    values = _pad_inputs(weight.values, _SPAN * weight.format.bits // 8)
    if not values.is_contiguous() or values.storage_offset() % 4:
        values = values.clone(memory_format=torch.contiguous_format)
    return values.view(torch.int32)


def _to_bands(part: Tensor, gated: bool, band_panels: int, memory: WeightMemory) -> Tensor:
    """The layout of quantized.c: [..., bands, columns, band_panels, 2, 8]."""
    bands = _by_panel(part, gated, band_panels).unflatten(-4, (-1, band_panels)).movedim(-1, -4)
    return memory.take(bands.numel(), bands.dtype).view(bands.shape).copy_(bands)


def _from_bands(bands: Tensor, matrix: Matrix) -> Tensor:
    return _by_row(bands.movedim(-4, -1).flatten(-5, -4), matrix)


def _pad_inputs(weight: Tensor, multiple: int) -> Tensor:
    missing = -weight.shape[-1] % multiple
    return F.pad(weight, (0, missing)) if missing else weight


def _by_panel(weight: Tensor, gated: bool, multiple: int = 1) -> Tensor:
    """[..., panels, 2, 8, inputs], with zeros from the last output up to a multiple of so many panels."""
    if gated:
        return _pad(weight.unflatten(-2, (2, -1)), 8 * multiple).unflatten(-2, (-1, 8)).transpose(-3, -4)
    return _pad(weight, 16 * multiple).unflatten(-2, (-1, 2, 8))


def _by_row(panels: Tensor, matrix: Matrix) -> Tensor:
    """Undo `_by_panel`."""
    if matrix.gated:
        return panels.transpose(-3, -4).flatten(-3, -2)[..., : matrix.outputs, :].flatten(-3, -2)
    return panels.flatten(-4, -2)[..., : matrix.outputs, :]


def _pad(weight: Tensor, multiple: int) -> Tensor:
    missing = -weight.shape[-2] % multiple
    return F.pad(weight, (0, 0, 0, missing)) if missing else weight
