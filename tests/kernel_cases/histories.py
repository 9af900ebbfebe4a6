"""Sequences that advance over several steps. A cache's layout is private, so only later outputs can check it."""

import random
from copy import copy
from dataclasses import dataclass, field
from itertools import accumulate

import torch

from kernel_cases.compare import REFERENCE, assert_identical, assert_near, place
from plait_kernels.batch import PAGE_SIZE, Batch, KVCache, MambaCache, Prefill
from plait_kernels.operands import Attention, DeltaNet

SLOTS = 4


@dataclass(frozen=True)
class Step:
    decode: dict[int, tuple[int, int]] = field(default_factory=dict)  # slot: (tokens, how many of them stay)
    prefill: dict[int, int] = field(default_factory=dict)  # slot: tokens
    release: tuple[int, ...] = ()  # slots that start a new sequence
    padding: int = 0  # this many empty rows, and as many tokens of NaN


def decodes(slot, *rows):
    return [Step(decode={slot: row}) for row in rows]


def prefills(slot, *lengths):
    return [Step(prefill={slot: length}) for length in lengths]


HISTORIES = {
    "one-token prompt": [*prefills(2, 1), *decodes(2, *[(1, 1)] * 5)],
    "decoding from position zero": decodes(1, (1, 1), (3, 2), (2, 2), (1, 1)),
    "prefill in pieces": [*prefills(1, 1, 2, 13, 1, 17, 3), *decodes(1, (1, 1), (1, 1))],
    "long prefill": [*prefills(3, 131, 70), *decodes(3, (4, 2), (1, 1))],
    "rejected drafts": [*prefills(0, 14), *decodes(0, (4, 1), (4, 3), (4, 1), (4, 4), (4, 2), (4, 4), (4, 4), (4, 1))],
    "alternating drafts": [*prefills(2, 5), *decodes(2, (4, 2), (1, 1), (3, 3), (1, 1), (5, 1), (1, 1), (2, 2))],
    "mixed batches": [
        Step(prefill={2: 19, 0: 3}),
        Step(decode={0: (3, 2)}, prefill={3: 66, 2: 2, 1: 1}),
        Step(decode={2: (1, 1), 0: (4, 4), 1: (2, 1)}, prefill={3: 5}),
        Step(decode={3: (2, 2), 1: (1, 1), 0: (1, 1), 2: (4, 3)}),
    ],
    "reused slot": [
        *prefills(1, 20),
        *decodes(1, (3, 3)),
        Step(prefill={1: 2}, release=(1,)),
        *decodes(1, (2, 2)),
        Step(decode={1: (2, 2)}, release=(1,)),
    ],
    "padding": [
        Step(prefill={0: 9, 2: 4}),
        Step(decode={0: (1, 1)}, padding=3),
        Step(decode={2: (3, 1), 0: (2, 2)}, padding=2),
        Step(decode={2: (1, 1)}, prefill={1: 6}, padding=1),
        Step(decode={0: (1, 1), 1: (1, 1), 2: (1, 1)}, padding=1),
    ],
}
# Every kind of row in few steps, for sweeps over shapes and options.
BRIEF = [
    Step(prefill={2: 21}),
    Step(decode={2: (4, 3)}, prefill={0: 3}),
    Step(decode={0: (1, 1), 2: (3, 1)}, padding=1),
    Step(decode={2: (1, 1)}),
]


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


class Sequences:
    """The scheduler's accounting for a history. `fold` is "early", "late" or "anywhere"."""

    def __init__(self, steps, *, fold="anywhere", ring=None, table_width=None):
        self.widest = max((tokens for step in steps for tokens, _ in step.decode.values()), default=1)
        self.ring = ring or 2 * self.widest + 1
        self.fold = fold
        self.lengths, self.folded = [0] * SLOTS, [0] * SLOTS
        self.random = random.Random(0)
        longest = sum(self.widest + max(step.prefill.values(), default=0) for step in steps)
        each = longest // PAGE_SIZE + 1
        self.pages = SLOTS * each
        self.page_table = torch.randint(self.pages, (SLOTS, table_width or each + 1), dtype=torch.int32)
        self.page_table[:, :each] = torch.randperm(self.pages).view(SLOTS, each)

    def advance(self, step):
        for slot in step.release:
            self.lengths[slot] = self.folded[slot] = 0
        rows = [self._decode(slot, *row) for slot, row in step.decode.items()]
        # An empty row's other fields mean nothing, even if they name a live slot and ask for a fold.
        rows += [(0, 0, 3, 0, 2)] * step.padding
        first_prefill = len(rows)
        rows += [self._prefill(slot, tokens) for slot, tokens in step.prefill.items()]
        counts, slots, starts, folded, fold_to = zip(*rows, strict=True)
        offsets = [0, *accumulate(counts)]
        token_rows = [row for row, count in enumerate(counts) for _ in range(count)] + [-1] * step.padding
        return Batch(
            *map(ints, (offsets, slots, starts, folded, fold_to, token_rows)),
            self.page_table,
            max(counts[:first_prefill], default=0) + bool(step.padding),
            tuple(Prefill(offsets[r], counts[r], slots[r], starts[r]) for r in range(first_prefill, len(rows))),
        )

    def _decode(self, slot, tokens, kept):
        start, folded = self.lengths[slot], self.folded[slot]
        least = max(folded, start + kept + self.widest - self.ring)
        fold_to = {"early": start, "late": least, "anywhere": self.random.randint(least, start)}[self.fold]
        self.lengths[slot], self.folded[slot] = start + kept, fold_to
        return tokens, slot, start, folded, fold_to

    def _prefill(self, slot, tokens):
        start = self.lengths[slot]
        assert self.folded[slot] == start
        self.lengths[slot] = self.folded[slot] = start + tokens
        return tokens, slot, start, start, start + tokens


def nan_cache(layer, sequences, kernels):
    def pool(*shape, dtype=kernels.cache_dtype):
        return torch.full(shape, torch.nan, dtype=dtype, device=kernels.device)

    if isinstance(layer, Attention):
        heads = sequences.pages, PAGE_SIZE, layer.kv_heads
        dtype = kernels.kv_dtype or kernels.cache_dtype
        if dtype != torch.int8:
            return KVCache(*(pool(*heads, layer.head_dim, dtype=dtype) for _ in range(2)))
        entries = (torch.full((*heads, layer.head_dim), 127, dtype=dtype, device=kernels.device) for _ in range(2))
        return KVCache(*entries, *(pool(*heads, 1, dtype=torch.float32) for _ in range(2)))
    return MambaCache(
        pool(SLOTS, layer.heads, layer.head_dim, layer.state_size, dtype=kernels.state_dtype),
        pool(SLOTS, sequences.ring, layer.heads, layer.head_dim),
        pool(SLOTS, sequences.ring, layer.groups, layer.state_size),
        pool(SLOTS, sequences.ring, layer.heads, dtype=torch.float32),
        pool(SLOTS, sequences.widest + len(layer.conv_weight) - 1, layer.channels),
    )


def op_and_width(layer):
    if isinstance(layer, Attention):
        return "attention", (layer.heads + 2 * layer.kv_heads) * layer.head_dim
    if isinstance(layer, DeltaNet):
        return "delta_net", layer.width + layer.channels + 2 * layer.heads
    return "mamba", layer.width + layer.channels + layer.heads


def mixer_inputs(kernels, tokens, width):
    """In the dtype that this back end's projections give a mixer."""
    return torch.randn(tokens, width).to(getattr(kernels, "mixer_dtype", torch.float32))


def assert_history_agrees(kernels, layer, steps, **accounting):
    """Every step's outputs equal the reference's, starting from caches full of NaN."""
    for got, want in run_history(kernels, layer, steps, **accounting):
        assert_near(got, want, kernels)


def run_history(kernels, layer, steps, **accounting):
    """Each step's outputs, and the reference's."""
    op, width = op_and_width(layer)
    sequences = Sequences(steps, **accounting)
    reference = copy(REFERENCE)
    reference.kv_dtype = kernels.kv_dtype
    cache, reference_cache = nan_cache(layer, sequences, kernels), nan_cache(layer, sequences, reference)
    for step in steps:
        batch = sequences.advance(step)
        real = batch.token_rows >= 0
        inputs = mixer_inputs(kernels, len(real), width).masked_fill(~real[:, None], torch.nan)
        placed = place(inputs, kernels)
        got = getattr(kernels, op)(placed, place(layer, kernels), place(batch, kernels), cache)
        want = getattr(REFERENCE, op)(inputs.float(), layer, batch, reference_cache)
        assert got.shape == want.shape
        assert got.dtype in (torch.float32, kernels.cache_dtype)
        assert_identical(placed.cpu(), inputs)
        yield got.cpu()[real], want[real]


def assert_padding_changes_no_cache(kernels, layer):
    op, width = op_and_width(layer)
    sequences = Sequences([Step(decode={0: (4, 4)}, prefill={0: 9})])
    cache = nan_cache(layer, sequences, kernels)
    pools = [pool.normal_() for pool in vars(cache).values() if pool is not None]
    before = [pool.clone() for pool in pools]
    batch = sequences.advance(Step(padding=3))
    inputs = torch.full((3, width), torch.nan)
    getattr(kernels, op)(place(inputs, kernels), place(layer, kernels), place(batch, kernels), cache)
    assert_identical(pools, before)
