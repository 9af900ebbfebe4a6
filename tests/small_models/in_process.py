"""The real scheduler and the real step runner, joined without processes or gRPC."""

import functools
import itertools
import random
from collections import Counter
from dataclasses import replace

import torch

from plait_engine.blocking import BlockingEngine
from plait_engine.in_process import InlineExecutor
from plait_kernels.cpu.backend import CpuKernels
from plait_models.checkpoint import Checkpoint
from plait_models.sharding import Ranks
from plait_proto import shard_pb2 as pb
from plait_router.loop.session import capacity_of
from plait_router.scheduler.scheduler import Scheduler
from plait_router.speculation.acceptance import Draft, accepted_path
from plait_server.cache.kinds import fill
from plait_server.cache.pools import PoolSize, count_bytes, pages_for
from plait_server.step.runner import Models, Runner
from small_models.targets import VOCAB

c_kernels = functools.cache(CpuKernels)


def load(folder, draft=None, size=None, kernels=None, dtype=torch.float32, ranks=None, **options):
    target = Checkpoint.open(folder).load_target(kernels or c_kernels(), ranks or Ranks(), dtype, **options)
    return Models(target, Checkpoint.open(draft).load_draft(target, size) if draft else None)


def poisoned_runner(models, size, capture=None, branches=1):
    """Whatever reads a cache entry that it has not written gets NaN."""
    runner = Runner(models, size, capture, branches)
    for cache in runner.caches:
        fill(cache, torch.nan)
    for tensor in runner.copier.checkpoints:
        tensor.fill_(torch.nan)
    return runner


class Stages(InlineExecutor):
    """Runners with pools of an exact size, one for each pipeline stage. It counts what they are asked."""

    def __init__(self, runners):
        super().__init__(None, None)
        *self.earlier, self.runner = runners
        self.prefilled = self.continued = 0

    async def send(self, request):
        self.prefilled += sum(len(row.chunk.tokens) for row in request.rows)
        self.continued += sum(row.continues for row in request.rows)
        for runner in self.earlier:
            runner.launch(request)
        await super().send(request)


class Joined(BlockingEngine):
    def __init__(
        self, models, *, draft_size=0, branches=1, prefill=256, slots=4, pages=64, window_pages=None, capture=None,
        eos=(), policy=None, prefix_cache=False, checkpoints=4, earlier=(), run_ahead=False,
    ):  # fmt: skip
        """`earlier` has the models of pipeline stages before the last."""
        every = [*(replace(each, later_taps=models.taps) for each in earlier), models]
        one_checkpoint = PoolSize(0, 0, 0, 1, checkpoints=1)
        recurrent = any(count_bytes(each.layers, one_checkpoint, each.target.kernels) for each in every)
        checkpoints *= prefix_cache and recurrent
        size = PoolSize(
            slots, pages, pages, draft_size + 1, max(each.window for each in every), window_pages or pages, checkpoints
        )
        self.runners = [poisoned_runner(each, size, capture, branches) for each in every]
        self.stages = Stages(self.runners)
        wanted = pb.WarmupRequest(max_prefill_tokens=prefill, max_draft_size=draft_size)
        capacity = capacity_of(wanted, models.describe(size, prefix_cache), bool(models.drafter), len(every), run_ahead)
        super().__init__(Scheduler(capacity, policy), capacity, self.stages, frozenset(eos))

    prefilled = property(lambda self: self.stages.prefilled)
    continued = property(lambda self: self.stages.continued)

    def generate(self, *requests):
        """Each request's whole output, as one update."""
        sequences = list(map(self.add, requests))
        while self.step():
            pass
        assert_nothing_is_held(self.scheduler)
        return [sequence.take_update() for sequence in sequences]

    def trickle(self, requests):
        """`generate`, with a few steps between the arrivals."""
        sequences, rng = [], random.Random(0)
        for request in requests:
            sequences.append(self.add(request))
            while rng.random() < 0.7:
                self.step()
        self.generate()
        return [sequence.take_update() for sequence in sequences]


def assert_nothing_is_held(scheduler):
    assert scheduler.slots.free == scheduler.slots.size
    for pages in scheduler.cache.pages, scheduler.cache.window_pages:
        assert pages.available == pages.size


def generate(models, requests, **settings):
    return Joined(models, **settings).generate(*requests)


def tokens_of(updates):
    return [list(update.token_ids) for update in updates]


class ErraticRouter:
    """Does at random all that the protocol allows: its own trees, prefixes of the shard's, any depth, early verdicts.

    It knows the answers, so that its trees are often right.
    """

    def __init__(self, models, requests, answers, *, size=16, branches=3, capture=None):
        self.requests, self.answers, self.size = requests, answers, size
        self.runner = poisoned_runner(models, PoolSize(len(requests), 40, 8, size + 1), capture, branches)
        self.random, self.free_pages = random.Random(0), iter(range(40))
        self.texts = [list(request.prompt) for request in requests]
        self.prefilled, self.pages, self.own = Counter(), Counter(), {}
        self.offers = []  # (slot, length of the text that it continues, depth asked, the shard's draft)
        self.moved_paths = Counter()  # accepted paths that were not the row's first nodes, by the kind of draft

    def generate(self):
        step = pb.StepRequest()
        for slot, request in enumerate(self.requests):
            settings = {name: getattr(request, name) for name in ("temperature", "top_k", "top_p", "seed")}
            step.admissions.add(slot=slot, **settings)
        ends = [len(request.prompt) + request.max_tokens for request in self.requests]
        while slots := [slot for slot, end in enumerate(ends) if len(self.texts[slot]) < end]:
            size, depth = self.random.choice([0, 1, 3, self.size, self.size]), self.random.choice([0, 2, 6, 6])
            chosen = self.random.sample(slots, self.random.randint(1, len(slots)))
            drafts = [self._plan(step.rows.add(slot=slot), min(size, self.size), depth) for slot in chosen]
            following = pb.StepRequest(number=step.number + 1)
            for row, draft, result in zip(step.rows, drafts, self.runner.step(step).rows, strict=True):
                if result.sampled:
                    following.verdicts.add(step=step.number, slots=[row.slot], nodes=[self._apply(row, draft, result)])
            step = following
        return [text[end - r.max_tokens : end] for text, end, r in zip(self.texts, ends, self.requests, strict=True)]

    def _plan(self, row, size, depth):
        slot, prompt, draft = row.slot, self.requests[row.slot].prompt, Draft()
        if (done := self.prefilled[slot]) < len(prompt):
            end = self.prefilled[slot] = min(done + self.random.randint(1, 20), len(prompt))
            row.chunk.CopyFrom(pb.Chunk(tokens=prompt[done:end], next_token=prompt[end] if prompt[end:] else None))
        elif self.own[slot].tokens and self.random.random() < 0.6:
            draft = self.own[slot].first(size)
            row.own_draft = len(draft.tokens)
        else:
            draft = self._tree(self.answers[slot][len(self.texts[slot]) - len(prompt) :], self.random.randint(0, size))
            row.draft.CopyFrom(pb.Draft(tokens=draft.tokens, parents=draft.parents))
        row.next_draft_depth = self.random.choice([depth, self.random.randint(0, depth)])
        missing = pages_for(len(self.texts[slot]) + len(draft.tokens) + row.next_draft_depth) - self.pages[slot]
        row.new_pages.extend(itertools.islice(self.free_pages, max(missing, 0)))
        self.pages[slot] += len(row.new_pages)
        return draft

    def _tree(self, answer, size):
        edges, depths = [], [0]
        while len(edges) < size:
            parent = self.random.randrange(len(depths))
            right = depths[parent] < len(answer) and self.random.random() < 0.6
            edge = answer[depths[parent]] if right else self.random.randrange(VOCAB), parent
            if edge not in edges:
                edges.append(edge)
                depths.append(depths[parent] + 1)
        return Draft(*zip(*edges, strict=True))

    def _apply(self, row, draft, result):
        path, text = accepted_path(draft, result.sampled), self.texts[row.slot]
        self.moved_paths[row.WhichOneof("work")] += path[-1] >= len(path)
        self.offers.append((row.slot, len(text) + len(path), row.next_draft_depth, result.next_draft))
        self.own[row.slot] = Draft(tuple(result.next_draft.tokens), tuple(result.next_draft.parents))
        if self.random.random() < 0.15:
            del path[self.random.randint(1, len(path)) :]
        text += [result.sampled[node] for node in path]
        return path[-1]
