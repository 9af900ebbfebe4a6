"""Compares a back end's last states and samples with the reference's, at a published model's widths."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from plait_kernels.interface import Kernels
from plait_kernels.operands import Sampling
from plait_kernels.reference.backend import ReferenceKernels
from plait_lab.local import LocalRun, ScriptedPolicy, random_requests
from plait_models.checkpoint import Checkpoint
from plait_models.decoder import Decoder
from plait_models.sharding import Ranks
from plait_router.completion import Completion
from plait_router.generation import Request
from plait_server.runner import Models
from plait_trainer.engine import record_states

_LAYERS = 6  # the published shapes have every kind of layer by then
_PROMPTS, _ANSWER = (1, 40, 128, 300, 1100), 48
# Rounding to bf16 moves a state by about 1%, and by more where it tips the choice of an expert. A fault moves it whole.
_TYPICAL_ERROR, _WORST_ERROR, _SAME_SAMPLES = 0.03, 0.3, 0.9


@dataclass(frozen=True)
class Agreement:
    errors: Tensor  # [tokens] of the last states, relative to their length
    same_samples: float  # the share of the tokens that the reference samples too

    @property
    def holds(self) -> bool:
        typical, worst = float(self.errors.median()), float(self.errors.max())
        return typical <= _TYPICAL_ERROR and worst <= _WORST_ERROR and self.same_samples >= _SAME_SAMPLES

    def __str__(self) -> str:
        errors = f"states differ by {self.errors.median():.2%} in the median and {self.errors.max():.2%} at most"
        return f"{errors}, and {self.same_samples:.1%} of the samples are the same"


def check(checkpoint: Checkpoint, kernels: Kernels) -> dict[str, Agreement]:
    """With steps that run ahead, then with drafts that are partly right. Both use graphs where there are any."""
    layers = min(_LAYERS, checkpoint.fields["num_hidden_layers"])
    kinds = {"layer_types": kinds[:layers]} if (kinds := checkpoint.fields.get("layer_types")) else {}
    short = replace(checkpoint, fields=checkpoint.fields | kinds | {"num_hidden_layers": layers})
    target, reference = (load_random(short, each) for each in (kernels, ReferenceKernels(kernels.device)))
    vocab_size = target.config.vocab_size
    requests = [random_requests(1, prompt, _ANSWER, vocab_size)[0] for prompt in _PROMPTS]
    plain = run_recorded(target, requests, prefill=512)
    answers = {each.seed: each.tokens for each in plain[0]}

    def guess(completion: Completion) -> list[int]:
        at = len(completion.tokens)
        return [*answers[completion.seed][at : at + at % 4], 0, 1, 2]

    drafted = run_recorded(target, requests, ScriptedPolicy(3, guess))
    return {"plain": _compare(reference, *plain), "with drafts": _compare(reference, *drafted)}


def load_random(checkpoint: Checkpoint, kernels: Kernels) -> Decoder:
    return checkpoint.load_target(kernels, Ranks(), checkpoint.dtype, random_weights=True)


def run_recorded(
    target: Decoder, requests: Sequence[Request], policy: ScriptedPolicy | None = None, prefill: int = 2048
) -> tuple[list[Completion], list[Tensor]]:
    """Each completion, and the last states at all its tokens but the last."""
    longest = max(len(each.prompt) + each.max_tokens for each in requests)
    states = torch.zeros(len(requests), longest + 1, target.config.hidden_size, device=target.kernels.device)
    done = LocalRun(Models(target, watcher=partial(record_states, states)), requests, policy, prefill=prefill).finish()
    return done, [own[: len(each.tokens) - 1] for each, own in zip(done, states, strict=True)]


def relative_errors(got: Tensor, want: Tensor) -> Tensor:
    return ((got - want).norm(dim=1) / want.norm(dim=1)).nan_to_num(torch.inf)


def _compare(reference: Decoder, done: Sequence[Completion], states: Sequence[Tensor]) -> Agreement:
    _, wanted = run_recorded(reference, [Request(tuple(each.tokens[:-1]), 1) for each in done])
    same = [_resample(reference, each, want) for each, want in zip(done, wanted, strict=True)]
    return Agreement(relative_errors(torch.cat(list(states)), torch.cat(wanted)), float(torch.cat(same).float().mean()))


def _resample(reference: Decoder, completion: Completion, states: Tensor) -> Tensor:
    """For each token of the answer, whether the reference samples it too."""
    start, seed = len(completion.request.prompt), completion.seed
    tokens = torch.tensor(completion.tokens[start:], device=states.device)
    ones, positions = torch.ones(len(tokens), device=states.device), torch.arange(len(tokens), device=states.device)
    off, low, high = (torch.full_like(tokens, bits).int() for bits in (0, seed & 0xFFFFFFFF, seed >> 32))
    sampling = Sampling(ones, off, ones, low, high, (start + positions).int())
    return reference.kernels.sample(reference.logits(states[start - 1 :]), sampling)[1] == tokens
