"""Which slice of a layer each rank holds, and the collectives that join the slices."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from plait_models.errors import LoadError

Parts = Sequence[range] | None  # of a dimension; None is all of it


@dataclass(frozen=True)
class HeadShare:
    """A rank's heads, and the KV head or Mamba group that each equal run of them uses."""

    heads: range
    groups: tuple[int, ...]
    whole: bool  # no other rank uses these groups


@dataclass
class Ranks:
    """This process's place among the shards of its pipeline stage, and that stage's among the others."""

    rank: int = 0
    size: int = 1
    stage: int = 0
    stages: int = 1
    group: dist.ProcessGroup | None = None  # the stage's, once they have met; None is all processes

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == self.stages - 1

    def layers(self, count: int, head: float) -> range:
        """This stage's. The last also runs the head, which counts as `head` layers."""
        if count < self.stages:
            raise LoadError(f"cannot split {count} layers over {self.stages} stages; lower --pipeline-stages")
        return range(self._first_layer(self.stage, count, head), self._first_layer(self.stage + 1, count, head))

    def share(self, count: int, what: str) -> range:
        """This rank's part of `count` things. Parts differ by at most one."""
        if count < self.size:
            raise LoadError(f"cannot split {what} of {count} over {self.size} shards; lower --num-shard")
        return self._part(count, self.rank)

    def share_heads(self, heads: int, groups: int, what: str) -> HeadShare:
        """Whole groups where there are enough. Otherwise equal numbers of heads, which repeat their groups."""
        per_group = heads // groups
        if groups >= self.size:
            own = self._part(groups, self.rank)
            return HeadShare(range(own.start * per_group, own.stop * per_group), tuple(own), whole=True)
        if heads % self.size:
            raise LoadError(
                f"cannot split {heads} {what} heads in {groups} groups over {self.size} shards; "
                f"--num-shard must divide {heads} or be at most {groups}"
            )
        own = self._part(heads, self.rank)
        run = gcd(per_group, len(own))  # so many heads in a row are sure to share a group
        return HeadShare(own, tuple(head // per_group for head in own[::run]), whole=False)

    def once(self, term: Tensor | None) -> Tensor | None:
        """A term that `sum` must count once."""
        return term if self.rank == 0 else None

    def sum(self, part: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(part, group=self.group)
        return part

    def stack(self, part: Tensor) -> Tensor:
        """[ranks, *part.shape]"""
        parts = part.new_empty(self.size, *part.shape)
        dist.all_gather(list(parts), part, group=self.group)
        return parts

    def join(self, part: Tensor, count: int) -> Tensor:
        """Undo `share(count)` along the last dimension."""
        if self.size == 1:
            return part
        parts = self.stack(F.pad(part, (0, -(-count // self.size) - part.shape[-1])))
        return torch.cat([part[..., : len(self._part(count, rank))] for rank, part in enumerate(parts)], dim=-1)

    def _first_layer(self, stage: int, count: int, head: float) -> int:
        if stage == self.stages:
            return count
        balanced = round((count + head) * stage / self.stages)
        latest = count - (self.stages - stage)  # this stage and each later one needs a layer
        return min(max(balanced, stage), latest)

    def _part(self, count: int, rank: int) -> range:
        return range(count * rank // self.size, count * (rank + 1) // self.size)


def spans(units: range | tuple[int, ...], width: int, offset: int = 0) -> list[range]:
    """The rows of these units, such as heads, of `width` rows each. Neighbours are merged."""
    merged: list[range] = []
    for unit in units:
        start = offset + unit * width
        begin = merged.pop().start if merged and merged[-1].stop == start else start
        merged.append(range(begin, start + width))
    return merged


def take(tensor: Tensor, dim: int, parts: Parts) -> Tensor:
    """The parts one after another. A single part is not copied."""
    slices = [tensor.narrow(dim, part.start, len(part)) for part in parts] if parts else [tensor]
    return torch.cat(slices, dim) if len(slices) > 1 else slices[0]
