"""Rows that are trees: who descends from whom, and the move of an accepted path."""

import torch
from torch import Tensor

from plait_kernels.batch import PAGE_SIZE, Batch, KVCache, MambaCache


def ancestry(batch: Batch, row: int) -> Tensor:
    """[tokens, tokens] of one row: entry (t, s) says whether s is t or one of its ancestors."""
    begin, end = batch.offsets[row : row + 2].tolist()
    nodes = torch.arange(end - begin, device=batch.offsets.device)
    if batch.lineage is None or row >= batch.decode_rows:
        return nodes <= nodes[:, None]
    return (batch.lineage[begin:end, None] >> nodes) & 1 == 1


def after_confirmed(ancestors: Tensor, confirmed: int) -> Tensor:
    """`ancestry` with leading columns for earlier tokens, from which the whole row descends."""
    return torch.cat([ancestors.new_ones(len(ancestors), confirmed), ancestors], dim=1)


def keep(kept: Tensor, batch: Batch, cache: KVCache | MambaCache) -> None:
    for row, (lineage, count) in enumerate(zip(kept.tolist(), batch.offsets.diff().tolist(), strict=False)):
        slot, start = int(batch.slots[row]), int(batch.starts[row])
        path = [start + node for node in range(count) if lineage >> node & 1]
        for to, source in enumerate(path, start):
            if isinstance(cache, KVCache):
                pages = batch.page_table[slot]
                for pool in (pool for part in cache.parts for pool in (part.keys, part.values)):
                    pool[pages[to // PAGE_SIZE], to % PAGE_SIZE] = pool[pages[source // PAGE_SIZE], source % PAGE_SIZE]
            else:
                for ring in cache.x[slot], cache.b[slot], cache.dt[slot], cache.conv[slot]:
                    ring[to % len(ring)] = ring[source % len(ring)]
