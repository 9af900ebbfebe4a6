"""Shards as threads of one process."""

import threading
from dataclasses import dataclass

import torch

from plait_models.sharding import Ranks


@dataclass(kw_only=True)
class ThreadRanks(Ranks):
    barrier: threading.Barrier
    parts: dict

    def stack(self, part):
        self.parts[self.rank] = part
        self.barrier.wait()
        stacked = torch.stack([self.parts[rank] for rank in range(self.size)])
        self.barrier.wait()
        return stacked

    def sum(self, part):
        return self.stack(part).sum(0)


def thread_ranks(count):
    shared = dict(barrier=threading.Barrier(count, timeout=60), parts={})
    return [ThreadRanks(rank, count, **shared) for rank in range(count)]
