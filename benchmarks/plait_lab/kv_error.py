"""How far each `--kv-cache-dtype` moves a model's next-token distributions, in a long context."""

from collections.abc import Iterator, Sequence
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor

from plait_engine.checking.agreement import run_recorded
from plait_engine.config import KV_DTYPES
from plait_kernels.cpu.backend import CpuKernels
from plait_models.checkpoint import Checkpoint
from plait_models.sharding import Ranks
from plait_router.generation import Request
from plait_router.text.tokenizer import Tokenizer

_VALUES = "float16", "bfloat16", "int8", "fp8", "fp8_e5m2"
_SCORED_AT_ONCE = 64


class Error(NamedTuple):
    value: str
    divergences: Tensor  # [tokens] KL(default || this), in nats
    same_top_token: float


def manual(tokenizer: Tokenizer, tokens: int) -> list[int]:
    """The beginning of Python's manual."""
    return list(tokenizer.encode(" ".join(" ".join(topics.values()).split()), add_special_tokens=False)[:tokens])


def kv_errors(checkpoint: Checkpoint, text: Sequence[int]) -> Iterator[Error]:
    """Over the second half of the text, on the C kernels."""
    kernels = CpuKernels()
    target = checkpoint.load_target(kernels, Ranks(), checkpoint.dtype)

    def last_states() -> tuple[Tensor, ...]:
        (states,) = run_recorded(target, [Request(tuple(text), 1)], prefill=256).states
        return states[len(text) // 2 :].split(_SCORED_AT_ONCE)

    exact = last_states()
    for value in _VALUES:
        kernels.kv_dtype = getattr(torch, str(KV_DTYPES[value]))
        divergences, same = [], []
        for pair in zip(exact, last_states(), strict=True):
            want, got = (target.logits(states).double().log_softmax(1) for states in pair)
            divergences.append((want.exp() * (want - got)).sum(1))
            same.append(want.argmax(1) == got.argmax(1))
        yield Error(value, torch.cat(divergences), float(torch.cat(same).float().mean()))
