"""The formats of weights in 8 and 4 bits. Activations keep at least 16."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Scheme = Literal["int8", "fp8", "int4"]  # what a weight can be rounded to as it is loaded
GROUP = 32  # inputs that share an int8 scale. One scale for a whole row loses too much.
FP8 = torch.float8_e4m3fn
INT4_GROUPS = 16, 32, 64, 128
INT4_ZERO = 8  # the zero point of a weight that stores none
E2M1 = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0  # bit 3 is the sign
# The levels run from -8 to 7, so a peak goes to the negative end, and a scale may be negative. -8 is plain rounding.
_PEAK_LEVELS = -8.0, -7.0, -7.5, -8.5, -9.0
_PIECE_ON_A_CPU = 2**18  # weights that are searched at once: few enough for its cache
_PIECE_ON_A_GPU = 2**24  # enough to pay for the launches


class WeightFormat(NamedTuple):
    """A weight is its level, times its group's scale.

    | kind  | level                 | scales                                     | group        |
    | int8  | the value             | bf16                                       | 32           |
    | fp8   | the value, in E4M3    | fp32                                       | the row      |
    | int4  | the value less a zero | bf16, fp16 or fp32                         | INT4_GROUPS  |
    | nvfp4 | the value, in E2M1    | E4M3 as uint8, times the row's scale       | 16           |
    | mxfp4 | the value, in E2M1    | uint8 e, for 2^(e - 127)                   | 32 or 16     |
    """

    kind: Literal["int8", "fp8", "int4", "nvfp4", "mxfp4"]
    group: int | None  # inputs that share a scale. In 4 bits, a row has whole groups.

    @property
    def bits(self) -> int:
        return 8 if self.kind in ("int8", "fp8") else 4


INT8_FORMAT = WeightFormat("int8", GROUP)
FP8_FORMAT = WeightFormat("fp8", None)


@dataclass(frozen=True, eq=False)
class Quantized:
    values: Tensor  # [..., outputs, inputs] int8 or fp8; in 4 bits [..., outputs, inputs / 2] uint8, low nibble first
    scales: Tensor  # [..., outputs, groups]
    format: WeightFormat = INT8_FORMAT  # or FP8_FORMAT, if the values are fp8
    zeros: Tensor | None = None  # [..., outputs, groups] uint8 from 0 to 16, if int4 is asymmetric
    row_scales: Tensor | None = None  # [..., outputs, 1] fp32, of nvfp4. Fused matrices differ in theirs.

    def __post_init__(self) -> None:
        if self.values.dtype == FP8:
            object.__setattr__(self, "format", FP8_FORMAT)

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.values, self.scales))

    @property
    def shape(self) -> torch.Size:
        *rows, width = self.values.shape
        return torch.Size([*rows, width * 8 // self.format.bits])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        """With every tensor changed alike, as by a choice of rows or a move to another device."""
        zeros, row_scales = (None if part is None else change(part) for part in (self.zeros, self.row_scales))
        return Quantized(change(self.values), change(self.scales), self.format, zeros, row_scales)

    def widen(self) -> Tensor:
        return self._levels() * self._by_input(self._group_scales())

    def _levels(self) -> Tensor:
        if self.format.bits == 8:
            return self.values.float()
        nibbles = unpack_nibbles(self.values)
        if self.format.kind == "int4":
            return nibbles.float() - (INT4_ZERO if self.zeros is None else self._by_input(self.zeros))
        magnitudes = torch.tensor(E2M1, device=nibbles.device)
        return torch.cat([magnitudes, -magnitudes])[nibbles.int()]

    def _group_scales(self) -> Tensor:
        if self.format.kind == "mxfp4":
            return self.scales.view(torch.float8_e8m0fnu).float()
        if self.format.kind == "nvfp4":
            assert self.row_scales is not None
            return self.scales.view(FP8).float() * self.row_scales
        return self.scales.float()

    def _by_input(self, by_group: Tensor) -> Tensor:
        group = self.format.group
        return by_group if group is None else by_group.repeat_interleave(group, -1)[..., : self.shape[-1]]


def pack_nibbles(nibbles: Tensor) -> Tensor:
    """From uint8 values below 16 to half as many bytes."""
    return nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def quantize(weight: Tensor, scheme: Scheme, importance: Tensor | None = None, group: int = GROUP) -> Quantized:
    """In pieces, so that no fp32 copy of a large matrix is made. Rows that are not whole groups get int8 for int4.

    Only int4 heeds `group`, and `importance` [..., inputs], which is what a squared error costs at each input.
    """
    if scheme == "int4" and weight.shape[-1] % group == 0:
        return _to_int4(weight, importance, group)
    round_rows: Callable[[Tensor], Quantized] = to_fp8 if scheme == "fp8" else _to_int8
    return _join([round_rows(piece.float()) for piece in weight.flatten(0, -2).split(4096)], weight.shape)


def _join(pieces: list[Quantized], shape: torch.Size) -> Quantized:
    values, scales = (torch.cat(parts).unflatten(0, shape[:-1]) for parts in zip(*pieces, strict=True))
    return Quantized(values, scales, pieces[0].format)


def to_fp8(weight: Tensor, scales: Tensor | None = None) -> Quantized:
    """With the `scales` of a checkpoint that the weight was widened from, this gives back the stored values."""
    most = torch.finfo(FP8).max
    scales = weight.abs().amax(-1, keepdim=True) / most if scales is None else scales
    return Quantized((weight / scales.clamp(min=1e-30)).clamp(-most, most).to(FP8), scales, FP8_FORMAT)


def _to_int8(weight: Tensor) -> Quantized:
    inputs = weight.shape[-1]
    groups = F.pad(weight, (0, -inputs % GROUP)).unflatten(-1, (-1, GROUP))
    scales = (groups.abs().amax(-1) / 127).bfloat16()
    values = (groups / scales.float().clamp(min=1e-30)[..., None]).round().clamp(-127, 127)
    return Quantized(values.flatten(-2)[..., :inputs].to(torch.int8), scales, INT8_FORMAT)


def _to_int4(weight: Tensor, importance: Tensor | None, group: int) -> Quantized:
    outputs, inputs = weight.shape[-2:]
    rows = weight.flatten(0, -2)
    by_matrix = None if importance is None else importance.expand(*weight.shape[:-2], inputs).reshape(-1, inputs)
    step = max(1, (_PIECE_ON_A_CPU if weight.is_cpu else _PIECE_ON_A_GPU) // inputs)
    pieces = []
    for start in range(0, len(rows), step):
        piece = rows[start : start + step]
        if by_matrix is None:
            own = piece.new_ones(1, inputs)
        elif len(by_matrix) == 1:
            own = by_matrix
        else:
            own = by_matrix[torch.arange(start, start + len(piece), device=rows.device) // outputs]
        pieces.append(_search_int4(piece, own, group))
    return _join(pieces, weight.shape)


def _search_int4(weight: Tensor, importance: Tensor, group: int) -> Quantized:
    """A group tries several levels for its peak, the weight of the largest size, and keeps the least weighted error.

    For levels l, the best scale is sum(i l w) / sum(i l l), and it lowers the error by sum(i l w)^2 / sum(i l l).
    """
    groups = _by_place(weight, group)
    importance = _by_place(importance, group)
    highest = groups.amax(0)
    lowest = groups.amin(0)
    peaks = torch.where(highest > -lowest, highest, lowest)
    relative = (groups / peaks).nan_to_num_()
    best_gain = best_scale = torch.zeros_like(peaks)
    for peak_level in _PEAK_LEVELS:
        levels = _nearest_levels(relative * peak_level)
        weighted = levels * importance
        overlap = _sum_places(weighted * relative)
        scale = overlap / _sum_places(weighted.mul_(levels))
        gain = overlap * scale
        better = gain > best_gain
        best_scale = torch.where(better, scale, best_scale)
        best_gain = torch.where(better, gain, best_gain)
    scales = (best_scale * peaks).bfloat16()
    nibbles = _nearest_levels((groups / scales.float()).nan_to_num_()).add_(INT4_ZERO)
    values = nibbles[0::2].add(nibbles[1::2], alpha=16).to(torch.uint8)
    return Quantized(values.permute(1, 2, 0).flatten(1), scales, WeightFormat("int4", group))


def _by_place(rows: Tensor, group: int) -> Tensor:
    """[place in the group, rows, groups] fp32"""
    return rows.unflatten(1, (-1, group)).permute(2, 0, 1).contiguous().float()


def _nearest_levels(steps: Tensor) -> Tensor:
    return steps.round_().clamp_(-INT4_ZERO, INT4_ZERO - 1)


def _sum_places(terms: Tensor) -> Tensor:
    """By halves, in place. The order of `sum` depends on the shape, so shards would round some groups differently."""
    while len(terms) > 1:
        first, second = terms.chunk(2)
        terms = first.add_(second)
    return terms[0]
