"""What only the shard's own process can measure: the hardware's limits, steps without the router, and routing."""

import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from plait_kernels.operands import MLP, Experts
from plait_lab.local import LocalRun, ScriptedPolicy, random_requests
from plait_lab.over_http import PROMPT, SHORT
from plait_models.decoder import Decoder
from plait_server.runner import Models


def hardware_limits(device: torch.device) -> tuple[float, float]:
    """Bytes read in a second, and floating-point operations in a second of large matrix products."""
    side, dtype = (8192, torch.bfloat16) if device.type == "cuda" else (1024, torch.float32)
    vector, square = torch.ones(1 << 28, device=device), torch.randn(side, side, dtype=dtype, device=device)

    def seconds(work: Callable[[], Tensor], repeats: int = 10) -> float:
        began = time.perf_counter()
        for _ in range(repeats):
            result = work()
        result.flatten()[0].item()
        return (time.perf_counter() - began) / repeats

    reading, multiplying = (min(seconds(work) for _ in range(3)) for work in (vector.sum, lambda: square @ square))
    return vector.nbytes / reading, 2 * side**3 / multiplying


def step_seconds(target: Decoder, guesses: int) -> float:
    """At batch 1. With guesses it includes the wait for the host, since such steps do not run ahead."""
    policy = ScriptedPolicy(guesses, lambda _: range(guesses)) if guesses else None
    run = LocalRun(Models(target), random_requests(1, PROMPT, 4 * SHORT, target.config.vocab_size), policy)
    return statistics.median(later - earlier for earlier, later in pairwise(time.perf_counter() for _ in run.steps()))


def distinct_experts(target: Decoder, batch: int) -> float | None:
    """In a layer of a decode step, on average. Routing that has collapsed would flatter every figure."""
    kernels, counts, found = target.kernels, list[int](), list[int]()
    feed_forward = kernels.feed_forward

    def counting(x: Tensor, mlp: MLP | None, experts: Experts | None, **options: Any) -> Tensor:
        if experts:
            chosen = kernels.linear(x, experts.router, norm=options["norm"]).topk(experts.top_k).indices
            counts.append(len(chosen.unique()))
        return feed_forward(x, mlp, experts, **options)

    run = LocalRun(Models(target), random_requests(batch, PROMPT, SHORT, target.config.vocab_size), graphs=False)
    with mock.patch.object(kernels, "feed_forward", counting):
        for step in run.steps():
            if not counts:
                return None
            if len(step.rows) == batch and not step.rows[-1].HasField("chunk"):
                found += counts
            counts.clear()
    return statistics.fmean(found)
