"""Room for adapters that come after the model has loaded.

Every projection gets a `Lora` of zeros with a few slots. An adapter is written into its slot in place, so a graph that
was captured before it came computes it too.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from plait_kernels.interface import Kernels
from plait_models.adapters import Adapter
from plait_models.layers.projection import Lora
from plait_models.sharding import Parts, take

_NOBODY = -1  # the owner of an unused rank. Tokens without an adapter have 0.


class Adaptable(NamedTuple):
    """A rank's part of one module that adapters may change."""

    module: str
    outputs: int  # of the whole
    inputs: int
    rows: Parts
    columns: Parts


class _Site(NamedTuple):
    """A projection. Its ranks go slot by slot, and within a slot part by part."""

    lora: Lora
    parts: Sequence[Adaptable]
    embedding: bool


_Factors = tuple[Tensor, Tensor] | None  # this rank's A and B of a part


class _Staged(NamedTuple):
    slot: int
    factors: list[list[_Factors]]  # by site and part


class AdapterRoom:
    """Any thread may `stage` and `forget`. Only the one that runs the steps may `activate`."""

    def __init__(self, kernels: Kernels, dtype: torch.dtype, *, slots: int, rank: int, skips_idle: bool) -> None:
        """With `skips_idle`, a projection that no adapter changes does no work for them. A graph cannot skip work."""
        self.slots = slots
        self.rank = rank
        self.aliases: Sequence[tuple[str, str]] = ()  # as in `Adapter.rename`
        self.checks: list[Callable[[Adapter], None]] = []  # in order, once its factors are read
        self._kernels = kernels
        self._dtype = dtype
        self._skips_idle = skips_idle
        self._sites: list[_Site] = []
        self._staged: dict[int, _Staged] = {}  # by number

    def reserve(self, parts: Sequence[Adaptable], *, embedding: bool) -> Lora:
        """For a projection with these parts' rows, one after another."""
        ranks = self.slots * len(parts) * self.rank
        inputs = _count(parts[0].columns, parts[0].inputs)
        outputs = sum(_count(part.rows, part.outputs) for part in parts)
        lora = Lora(
            down=self._kernels.pack(torch.zeros((inputs, ranks) if embedding else (ranks, inputs))),
            up=self._kernels.pack(torch.zeros(outputs, ranks)),
            owners=torch.full((ranks,), _NOBODY, dtype=torch.int32, device=self._kernels.device),
            users=set() if self._skips_idle else None,
        )
        self._sites.append(_Site(lora, parts, embedding))
        return lora

    def stage(self, adapter: Adapter, *, number: int, slot: int) -> None:
        """Read and check the adapter, and keep it on the host. Nothing that a step reads is changed."""
        adapter.check_rank(self.rank)
        adapter.rename(self.aliases)
        factors = [[self._read(adapter, part, site.embedding) for part in site.parts] for site in self._sites]
        for check in self.checks:
            check(adapter)
        self._staged[number] = _Staged(slot, factors)

    def activate(self, number: int) -> None:
        """Write a staged adapter over what its slot held. Any other number is in place already, or is 0."""
        if staged := self._staged.pop(number, None):
            for site, factors in zip(self._sites, staged.factors, strict=True):
                self._write(site, factors, number=number, slot=staged.slot)

    def forget(self, number: int) -> None:
        """Its weights stay in the slot, where they do nothing: no later token has this number."""
        self._staged.pop(number, None)
        for site in self._sites:
            if site.lora.users:
                site.lora.users.discard(number)

    def _read(self, adapter: Adapter, part: Adaptable, embedding: bool) -> _Factors:
        factors = adapter.factors(part.module, part.outputs, part.inputs, embedding=embedding, dtype=self._dtype)
        if factors is None:
            return None
        down, up = factors
        return take(down, 1, part.columns).clone(), take(up, 0, part.rows).clone()  # a view would keep the file mapped

    def _write(self, site: _Site, factors: Sequence[_Factors], *, number: int, slot: int) -> None:
        """What an earlier adapter left in the other ranks is masked out."""
        lora = site.lora
        owners = torch.full((len(site.parts), self.rank), _NOBODY, dtype=torch.int32)
        slot_start = slot * owners.numel()
        first_output = 0
        for index, (part, own) in enumerate(zip(site.parts, factors, strict=True)):
            if own is not None:
                down, up = own
                first_rank = slot_start + index * self.rank
                if site.embedding:
                    self._kernels.overwrite(lora.down, down.T, row=0, column=first_rank)
                else:
                    self._kernels.overwrite(lora.down, down, row=first_rank, column=0)
                self._kernels.overwrite(lora.up, up, row=first_output, column=first_rank)
                owners[index, : len(down)] = number
            first_output += _count(part.rows, part.outputs)
        lora.owners.narrow(0, slot_start, owners.numel()).copy_(owners.flatten())
        if lora.users is not None and any(factors):
            lora.users.add(number)


def _count(parts: Parts, whole: int) -> int:
    return sum(map(len, parts)) if parts else whole
