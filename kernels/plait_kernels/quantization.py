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
    format: WeightFormat
    zeros: Tensor | None = None  # [..., outputs, groups] uint8 from 0 to 16, if int4 is asymmetric
    row_scales: Tensor | None = None  # [..., outputs, 1] fp32, of nvfp4. Fused matrices differ in theirs.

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


def quantize(weight: Tensor, scheme: Scheme) -> Quantized:
    """In pieces, so that no fp32 copy of a large matrix is made. int4 needs rows of whole groups."""
    round_rows: Callable[[Tensor], Quantized] = {"int8": _to_int8, "fp8": to_fp8, "int4": _to_int4}[scheme]
    pieces = [round_rows(piece.float()) for piece in weight.flatten(0, -2).split(4096)]
    values, scales = (torch.cat(parts).unflatten(0, weight.shape[:-1]) for parts in zip(*pieces, strict=True))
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


def _to_int4(weight: Tensor) -> Quantized:
    """A group's weight of the largest size takes the level -8, so a scale may be negative."""
    groups = weight.unflatten(-1, (-1, GROUP))
    scales = (groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / -INT4_ZERO).bfloat16()
    levels = (groups / scales.float()).nan_to_num().round().clamp(-INT4_ZERO, INT4_ZERO - 1)
    values = pack_nibbles((levels + INT4_ZERO).flatten(-2).to(torch.uint8))
    return Quantized(values, scales[..., 0], WeightFormat("int4", GROUP))
