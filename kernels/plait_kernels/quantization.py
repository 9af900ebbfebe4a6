"""Weights in 8 bits. Activations keep at least 16."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Scheme = Literal["int8", "fp8"]
GROUP = 32  # inputs that share an int8 scale. One scale for a whole row loses too much.
FP8 = torch.float8_e4m3fn


class Quantized(NamedTuple):
    values: Tensor  # [..., outputs, inputs] int8 or fp8
    scales: Tensor  # for int8, [..., outputs, groups] bf16; for fp8, [..., outputs, 1] fp32

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def widen(self) -> Tensor:
        scales = self.scales.float()
        if self.values.dtype == torch.int8:
            scales = scales.repeat_interleave(GROUP, -1)[..., : self.shape[-1]]
        return self.values.float() * scales


def quantize(weight: Tensor, scheme: Scheme) -> Quantized:
    """In pieces, so that no fp32 copy of a large matrix is made."""
    rows = weight.flatten(0, -2)
    pieces = [(_to_int8 if scheme == "int8" else to_fp8)(piece.float()) for piece in rows.split(4096)]
    return Quantized(*(torch.cat(parts).unflatten(0, weight.shape[:-1]) for parts in zip(*pieces, strict=True)))


def to_fp8(weight: Tensor, scales: Tensor | None = None) -> Quantized:
    """With the `scales` of a checkpoint that the weight was widened from, this gives back the stored values."""
    most = torch.finfo(FP8).max
    scales = weight.abs().amax(-1, keepdim=True) / most if scales is None else scales
    return Quantized((weight / scales.clamp(min=1e-30)).clamp(-most, most).to(FP8), scales)


def _to_int8(weight: Tensor) -> Quantized:
    inputs = weight.shape[-1]
    groups = F.pad(weight, (0, -inputs % GROUP)).unflatten(-1, (-1, GROUP))
    scales = (groups.abs().amax(-1) / 127).bfloat16()
    values = (groups / scales.float().clamp(min=1e-30)[..., None]).round().clamp(-127, 127)
    return Quantized(values.flatten(-2)[..., :inputs].to(torch.int8), scales)
