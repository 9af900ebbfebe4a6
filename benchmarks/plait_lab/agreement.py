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
from plait_models.loader import Loader
from plait_models.sharding import Ranks
from plait_models.weights import RandomWeights
from plait_router.completion import Completion
from plait_router.generation import Request
from plait_server.runner import Models
from plait_trainer.engine import record_states

_LAYERS = 6  # or up to the first with attention
_PROMPTS, _ANSWER = (1, 40, 128, 300, 1100), 48
# Rounding to bf16 moves a state by about 1%, and by more where it tips the choice of an expert.
_TYPICAL_ERROR, _WORST_ERROR, _SAME_SAMPLES = 0.03, 0.3, 0.9


class _TellingWeights(RandomWeights):
    """With the usual random weights the caches hardly reach the output, so a kernel could lose them unnoticed."""

    def _open(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = super()._open(name, shape)
        if name.endswith("conv1d.weight"):
            return tensor * 0.5 / tensor.std()
        if ".self_attn." in name and name.endswith("_proj.weight"):
            return tensor * 1.5 / (tensor.std() * shape[-1] ** 0.5)
        if ".mamba." in name and name.endswith("_proj.weight"):
            return tensor / (tensor.std() * shape[-1] ** 0.5)
        if name.endswith(".A_log"):
            return tensor - 2  # a memory of tens to thousands of tokens
        return tensor / 10 if name.endswith(".D") else tensor


@dataclass(frozen=True)
class Agreement:
    in_prompts: Tensor  # [tokens] the errors of the last states, relative to their length
    in_answers: Tensor
    same_samples: float  # the share of the tokens that the reference samples too

    @property
    def holds(self) -> bool:
        parts = self.in_prompts, self.in_answers
        near = all(errors.median() <= _TYPICAL_ERROR and errors.max() <= _WORST_ERROR for errors in parts)
        return near and self.same_samples >= _SAME_SAMPLES

    def __str__(self) -> str:
        prompts, answers = (
            f"{each.median():.2%} ({each.max():.2%} at most)" for each in (self.in_prompts, self.in_answers)
        )
        return f"states differ by {prompts} in prompts and {answers} in answers; {self.same_samples:.1%} same samples"


def check(checkpoint: Checkpoint, kernels: Kernels) -> dict[str, Agreement]:
    """With steps that run ahead, then with drafts that are partly right. Both use graphs where there are any."""
    kinds = checkpoint.fields.get("layer_types") or []
    layers = max(_LAYERS, kinds.index("attention") + 1 if "attention" in kinds else 0)
    layers = min(layers, checkpoint.fields["num_hidden_layers"])
    cut = {"num_hidden_layers": layers} | ({"layer_types": kinds[:layers]} if kinds else {})
    short = replace(checkpoint, fields=checkpoint.fields | cut)
    target, reference = (load_telling(short, each) for each in (kernels, ReferenceKernels(kernels.device)))
    vocab_size = target.config.vocab_size
    requests = [random_requests(1, prompt, _ANSWER, vocab_size)[0] for prompt in _PROMPTS]
    plain = run_recorded(target, requests, prefill=512)
    answers = {each.seed: each.tokens for each in plain[0]}

    def guess(completion: Completion) -> list[int]:
        at = len(completion.tokens)
        return [*answers[completion.seed][at : at + at % 4], 0, 1, 2]

    drafted = run_recorded(target, requests, ScriptedPolicy(3, guess))
    return {"plain": _compare(reference, *plain), "with drafts": _compare(reference, *drafted)}


def load_telling(checkpoint: Checkpoint, kernels: Kernels) -> Decoder:
    """Granite's own softmax scale is so small that random queries would see all keys alike."""
    architecture = replace(checkpoint, fields=checkpoint.fields | {"attention_multiplier": None}).architecture()
    return architecture.load(
        Loader(_TellingWeights(checkpoint.folder, kernels.device), kernels, Ranks(), checkpoint.dtype)
    )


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
    by_request = zip(done, map(relative_errors, states, wanted), strict=True)
    parts = zip(*(errors.tensor_split([len(each.request.prompt)]) for each, errors in by_request), strict=True)
    in_prompts, in_answers = map(torch.cat, parts)
    return Agreement(in_prompts, in_answers, float(torch.cat(same).float().mean()))


def _resample(reference: Decoder, completion: Completion, states: Tensor) -> Tensor:
    """For each token of the answer, whether the reference samples it too."""
    start, seed = len(completion.request.prompt), completion.seed
    tokens = torch.tensor(completion.tokens[start:], device=states.device)
    ones, positions = torch.ones(len(tokens), device=states.device), torch.arange(len(tokens), device=states.device)
    off, low, high = (torch.full_like(tokens, bits).int() for bits in (0, seed & 0xFFFFFFFF, seed >> 32))
    sampling = Sampling(ones, off, ones, low, high, (start + positions).int())
    return reference.kernels.sample(reference.logits(states[start - 1 :]), sampling)[1] == tokens
