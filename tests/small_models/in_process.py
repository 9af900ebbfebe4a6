"""The real scheduler and the real step runner, joined without processes or gRPC."""

import functools

import torch

from plait_kernels.cpu.backend import CpuKernels
from plait_models.checkpoint import Checkpoint
from plait_models.sharding import Ranks
from plait_router.completion import Completion
from plait_router.scheduler import Capacity, Scheduler
from plait_router.text.output import Output
from plait_server.pools import PoolSize
from plait_server.runner import Models, Runner

c_kernels = functools.cache(CpuKernels)


def load(folder, draft=None, size=None, kernels=None, dtype=torch.float32):
    target = Checkpoint.open(folder).load_target(kernels or c_kernels(), Ranks(), dtype)
    return Models(target, Checkpoint.open(draft).load_draft(target, size) if draft else None)


def poisoned_runner(models, size, capture=None):
    """Whatever reads a cache entry that it has not written gets NaN."""
    runner = Runner(models, size, capture)
    for cache in runner.caches:
        for tensor in vars(cache).values():
            tensor.fill_(torch.nan)
    return runner


def generate(models, requests, *, draft_size=0, prefill=256, slots=4, pages=64, capture=None, eos=()):
    """Each request's whole output, as one update."""
    runner = poisoned_runner(models, PoolSize(slots, pages, pages, draft_size + 1), capture)
    scheduler = Scheduler(Capacity(slots, pages, 16, prefill, draft_size, models.drafter is not None))
    completions = [Completion(request, Output(request, None, frozenset(eos))) for request in requests]
    for completion in completions:
        scheduler.add(completion)
    while (step := scheduler.plan()) is not None:
        scheduler.apply(runner.step(step))
    assert (scheduler.slots.free, scheduler.pages.free) == (slots, pages)
    return [completion.take_update() for completion in completions]


def tokens_of(updates):
    return [list(update.token_ids) for update in updates]
