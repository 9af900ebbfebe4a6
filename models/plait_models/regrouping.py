"""Cuts and joins 4-bit weights. Values, scales and zeros are only moved or repeated, so every weight stays the same."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from plait_kernels.quantization import INT4_GROUPS, INT4_ZERO, Quantized, WeightFormat, pack_nibbles, unpack_nibbles
from plait_models.compressed import SMALLEST_GROUP


class Packed(NamedTuple):
    """A rank's part of a 4-bit weight."""

    weight: Quantized
    order: Tensor | None = None  # [columns] the input that each column reads, if the groups were scattered

    def widen(self, inputs: int) -> Tensor:
        wide = self.weight.widen()
        return wide if self.order is None else wide.new_zeros(*wide.shape[:-1], inputs).index_add_(-1, self.order, wide)


def in_whole_groups(weight: Quantized, groups: Tensor) -> Quantized | None:
    """In the largest groups that the kernels take, if any fits. `groups` has the index of each column's scale."""
    for size in sorted(INT4_GROUPS, reverse=True):
        if len(groups) % size == 0 and torch.equal(groups[::size].repeat_interleave(size), groups):
            return _with_groups(weight, groups[::size], size)
    return None


def sorted_by_group(weight: Quantized, groups: Tensor) -> Packed:
    """Gathers the columns of each group, which GPTQ's act-order scatters.

    A shard has only some columns of a group. Weights of 0, which read the first input, fill those up to whole groups.
    """
    inputs = len(groups)
    fillers = torch.repeat_interleave(-groups.bincount() % SMALLEST_GROUP)
    groups, places = torch.cat([groups, fillers]).sort(stable=True)
    is_filler = places >= inputs
    order = places.masked_fill(is_filler, 0)
    nibbles = unpack_nibbles(weight.values).gather(-1, order.expand(*weight.shape[:-1], -1))
    nibbles[..., is_filler] = _zeros_of(weight)[..., groups[is_filler]]
    regrouped = in_whole_groups(replace(weight, values=pack_nibbles(nibbles)), groups)
    assert regrouped is not None
    return Packed(regrouped, order)


def join(parts: Sequence[Quantized], combine: Callable[[list[Tensor]], Tensor]) -> Quantized:
    """Weights of one kind as one. `combine` concatenates or stacks their rows."""
    size = min(part.format.group or 0 for part in parts)
    first_columns = torch.arange(0, parts[0].shape[-1], size)
    parts = [_with_groups(part, first_columns // (part.format.group or 0), size) for part in parts]
    scales = [part.scales for part in parts]
    if len({each.dtype for each in scales}) > 1:
        scales = [each.float() for each in scales]
    has_zeros = any(part.zeros is not None for part in parts)
    row_scales = [part.row_scales for part in parts if part.row_scales is not None]
    return Quantized(
        values=combine([part.values for part in parts]),
        scales=combine(scales),
        format=parts[0].format,
        zeros=combine([_zeros_of(part) for part in parts]) if has_zeros else None,
        row_scales=combine(row_scales) if row_scales else None,
    )


def _with_groups(weight: Quantized, chosen: Tensor, size: int) -> Quantized:
    """Each new group of `size` columns takes the scale and the zero of a `chosen` old one."""
    chosen = chosen.to(weight.scales.device)
    zeros = None if weight.zeros is None else weight.zeros.index_select(-1, chosen)
    if zeros is not None and (zeros == INT4_ZERO).all():
        zeros = None
    scales = weight.scales.index_select(-1, chosen)
    return replace(weight, scales=scales, zeros=zeros, format=WeightFormat(weight.format.kind, size))


def _zeros_of(weight: Quantized) -> Tensor:
    return torch.full_like(weight.scales, INT4_ZERO, dtype=torch.uint8) if weight.zeros is None else weight.zeros
