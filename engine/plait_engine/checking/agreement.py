"""Compares whole steps with the reference's, on a model's first layers at their real widths.

The real scheduler plans the steps, and the caches start full of NaN.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from plait_engine.blocking import record_states
from plait_engine.checking.scripted import LocalRun, ScriptedLookups, ScriptedPolicy, random_requests
from plait_kernels.interface import Kernels
from plait_kernels.operands import Sampling
from plait_kernels.quantization import Scheme
from plait_kernels.reference.backend import ReferenceKernels
from plait_models.checkpoint import Checkpoint
from plait_models.decoder import Decoder
from plait_models.drafts.head import Head
from plait_models.drafts.medusa import Blocks, MedusaV2
from plait_models.drafts.protocol import DraftModel
from plait_models.loader import Loader
from plait_models.packed import with_packed_weights
from plait_models.sharding import Ranks
from plait_models.weights import RandomWeights
from plait_router.cache.cuts import LEAST_GAIN
from plait_router.cache.tree import common_length
from plait_router.generation import Request
from plait_router.scheduler.sequence import SequenceState
from plait_router.speculation.acceptance import Draft
from plait_server.step.runner import Models

_LAYERS = 6  # or up to the first with attention
_BY_LAYER = "layer_types", "layers_block_type", "hybrid_override_pattern", "mlp_layer_types"
_ATTENTION = "attention", "full_attention", "*"
_DRAFT_SIZE, _DRAFT_HEADS = 3, 2
_BUDGET = 5  # the three first guesses of the heads, and two of a lookup
# Rounding to bf16 moves a state by about 1%, and by more where it tips the choice of an expert.
_TYPICAL_ERRORS = {torch.bfloat16: 0.03, torch.float16: 0.005, torch.float32: 1e-4}
_KV_STEPS = {  # between neighbouring values, relative to a typical entry
    torch.float16: 2**-10,
    torch.bfloat16: 2**-7,
    torch.int8: 2**-5,
    torch.float8_e4m3fn: 2**-3,
    torch.float8_e5m2: 2**-2,
}
_WORST_ERROR, _SAME_SAMPLES = 0.3, 0.9


class Workload(NamedTuple):
    prompts: tuple[int, ...]
    answer: int
    chunk: int  # of a prompt, at most


ON_A_GPU = Workload((1, 40, 128, 300, 1100), 48, 512)
ON_A_CPU = Workload((1, 40, 150), 36, 64)
INTERPRETED = Workload((2, 21), 8, 16)


class _TellingWeights(RandomWeights):
    """With the usual random weights the caches hardly reach the output, so a kernel could lose them unnoticed."""

    def _open(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = super()._open(name, shape)
        if name.endswith("conv1d.weight"):
            return tensor * 0.5 / tensor.std()
        if re.search(r"\.[qkvo]_proj\.weight$", name):
            return tensor * 1.5 / (tensor.std() * shape[-1] ** 0.5)
        if re.search(r"\.(in_proj\w*|out_proj)\.weight$", name):
            return tensor / (tensor.std() * shape[-1] ** 0.5)
        if name.endswith(".A_log"):
            return tensor - 2  # a memory of tens to thousands of tokens
        return tensor / 10 if name.endswith(".D") else tensor


@dataclass(frozen=True)
class Agreement:
    in_prompts: Tensor  # [tokens] the errors of the last states, relative to their length
    in_answers: Tensor
    same_samples: float  # the share of the tokens that the other side samples too
    typical_error: float = _TYPICAL_ERRORS[torch.bfloat16]  # the most that is allowed

    @property
    def holds(self) -> bool:
        parts = self.in_prompts, self.in_answers
        near = all(errors.median() <= self.typical_error and errors.max() <= _WORST_ERROR for errors in parts)
        return near and self.same_samples >= _SAME_SAMPLES

    def __str__(self) -> str:
        prompts, answers = (
            f"{each.median():.2%} ({each.max():.2%} at most)" for each in (self.in_prompts, self.in_answers)
        )
        return f"states differ by {prompts} in prompts and {answers} in answers; {self.same_samples:.1%} same samples"


class Recording(NamedTuple):
    sequences: list[SequenceState]
    states: list[Tensor]  # of each sequence: [tokens but the last, hidden_size]


def check(checkpoint: Checkpoint, kernels: Kernels) -> dict[str, Agreement]:
    return dict(compare_steps(checkpoint, kernels))


def compare_steps(
    checkpoint: Checkpoint,
    kernels: Kernels,
    ranks: Ranks | None = None,
    dtype: torch.dtype | None = None,
    scheme: Scheme | None = None,
) -> Iterator[tuple[str, Agreement]]:
    """Each kind of step in turn. Without a GPU, "graphs" are the same padded steps, run eagerly."""
    short = _first_layers(checkpoint)
    target = load_telling(short, kernels, ranks, dtype, scheme)
    # Unsplit, the reference judges the collectives too. But each shard rounds its own slice to 8 bits.
    plain_kernels = ReferenceKernels(kernels.device)
    plain_kernels.kv_dtype = kernels.kv_dtype
    reference = load_telling(short, plain_kernels, ranks if scheme else None, dtype, scheme)
    rounds_inputs = scheme or target.loader.weights.has_packed
    precisions = kernels.cache_dtype, kernels.state_dtype, torch.float16 if rounds_inputs else torch.float32
    typical = max(_TYPICAL_ERRORS[each] for each in precisions)
    if kernels.kv_dtype:
        # A small error tips the rounding of a few entries, each by a whole step: about their geometric mean.
        typical += 1.5 * (typical * _KV_STEPS[kernels.kv_dtype]) ** 0.5
    compare = partial(_compare, reference, typical)
    on_a_cpu = INTERPRETED if kernels.selector else ON_A_CPU
    workload = ON_A_GPU if kernels.device.type == "cuda" else on_a_cpu
    requests = [random_requests(1, each, workload.answer, target.config.vocab_size)[0] for each in workload.prompts]

    plain = run_recorded(target, requests, prefill=workload.chunk)
    yield "plain", compare(plain)

    script = _Script(plain.sequences, target.config.vocab_size)
    chains = ScriptedPolicy(_DRAFT_SIZE, script.chain)
    in_graphs = run_recorded(target, requests, chains)
    yield "with drafts", compare(in_graphs)
    if kernels.capturable:
        eager = run_recorded(target, requests, chains, graphs=False)
        yield "graphs against eager steps", _compare_runs(in_graphs, eager, typical)

    trees = ScriptedPolicy(_DRAFT_SIZE, script.tree, _DRAFT_HEADS)
    with_trees = run_recorded(target, requests, trees, drafter=_random_heads(target, checkpoint))
    yield "with trees and a draft model", compare(with_trees, script.roots)

    script = _Script(plain.sequences, target.config.vocab_size)
    lookups = ScriptedLookups(_BUDGET, script.lookup, _DRAFT_HEADS)
    ahead = run_recorded(target, requests, lookups, drafter=_random_heads(target, checkpoint))
    yield "running ahead with trees", compare(ahead, script.roots)

    yield "from the prefix cache", _continue_from_the_cache(target, reference, workload, typical)


def _first_layers(checkpoint: Checkpoint) -> Checkpoint:
    by_layer = {key: checkpoint.fields[key] for key in _BY_LAYER if checkpoint.fields.get(key)}
    kinds = next(iter(by_layer.values()), ())
    first_attention = next((index for index, kind in enumerate(kinds) if kind in _ATTENTION), 0)
    layers = min(max(_LAYERS, first_attention + 1), checkpoint.architecture().num_hidden_layers)
    cut = {"num_hidden_layers": layers} | {key: values[:layers] for key, values in by_layer.items()}
    return replace(checkpoint, fields=checkpoint.fields | cut)


def load_telling(
    checkpoint: Checkpoint,
    kernels: Kernels,
    ranks: Ranks | None = None,
    dtype: torch.dtype | None = None,
    scheme: Scheme | None = None,
) -> Decoder:
    """Granite's own softmax scale is so small that random queries would see all keys alike."""
    architecture = replace(checkpoint, fields=checkpoint.fields | {"attention_multiplier": None}).architecture()
    floats = _TellingWeights(checkpoint.folder, kernels.device)
    weights = with_packed_weights(floats, checkpoint.quantization(), architecture.tensor_names)
    return architecture.load(Loader(weights, kernels, ranks or Ranks(), dtype or checkpoint.dtype, scheme=scheme))


def _random_heads(target: Decoder, checkpoint: Checkpoint) -> DraftModel:
    loader = Loader(RandomWeights(checkpoint.folder, target.kernels.device), target.kernels, target.ranks, target.dtype)
    blocks = Blocks(loader, [str(head) for head in range(_DRAFT_HEADS)], target.config.hidden_size)
    return MedusaV2(blocks, Head.whole(target.lm_head, target.logit_scale, None))


class _Script:
    """Drafts that are partly right, from the answers of an earlier run."""

    def __init__(self, earlier: Sequence[SequenceState], vocab_size: int) -> None:
        self._texts = {each.seed: each.tokens for each in earlier}
        self._vocab_size = vocab_size
        self.roots: dict[int, list[int]] = {each.seed: [] for each in earlier}  # the positions of the trees' roots

    def chain(self, sequence: SequenceState) -> list[int]:
        at = len(sequence.tokens)
        return [*self._texts[sequence.seed][at : at + at % 4], 0, 1, 2]

    def lookup(self, sequence: SequenceState) -> list[int]:
        """For the step after the one in flight."""
        at = len(sequence.tokens)
        self.roots[sequence.seed].append(at - 1)
        return self._texts[sequence.seed][at : at + 2 + at % 5]

    def tree(self, sequence: SequenceState) -> Draft:
        """A wrong guess comes first, so the accepted path must move."""
        self.roots[sequence.seed].append(len(sequence.tokens) - 1)
        first, second, *_ = self.chain(sequence)
        return Draft(tokens=((first + 1) % self._vocab_size, first, second), parents=(0, 0, 2))


def _continue_from_the_cache(target: Decoder, reference: Decoder, workload: Workload, typical: float) -> Agreement:
    """A next turn starts from the checkpoint and pages of an answer, after another request has used the slot."""
    vocab_size = target.config.vocab_size
    (first,) = random_requests(1, LEAST_GAIN + 5, LEAST_GAIN + 2, vocab_size)
    (other,) = random_requests(1, 3, 2, vocab_size)
    (answered,) = run_recorded(target, [first], in_turn=True).sequences
    next_turn = replace(first, prompt=(*answered.tokens, *other.prompt), max_tokens=workload.answer)
    sequences, states = run_recorded(target, [first, other, next_turn], in_turn=True)
    cached = sequences[-1].take_update().usage.cached_tokens
    assert cached > len(first.prompt), f"only {cached} tokens came from the cache"
    return _compare(reference, typical, Recording(sequences[-1:], states[-1:]), first=cached)


def run_recorded(
    target: Decoder,
    requests: Sequence[Request],
    policy: ScriptedPolicy | ScriptedLookups | None = None,
    prefill: int = 2048,
    *,
    graphs: bool = True,
    drafter: DraftModel | None = None,
    in_turn: bool = False,
) -> Recording:
    """`in_turn`, only the last request's states are right, as all share a slot."""
    longest = max(len(each.prompt) + each.max_tokens for each in requests)
    device = target.kernels.device
    states = torch.zeros(len(requests), longest + 1, target.config.hidden_size, device=device)
    models = Models(target, drafter, watcher=partial(record_states, states))
    capture = None if device.type == "cuda" else lambda work: work
    done = LocalRun(models, requests, policy, prefill=prefill, graphs=graphs, capture=capture, in_turn=in_turn).finish()
    return Recording(done, [states[0 if in_turn else slot, : len(each.tokens) - 1] for slot, each in enumerate(done)])


def relative_errors(got: Tensor, want: Tensor) -> Tensor:
    return ((got - want).norm(dim=1) / want.norm(dim=1)).nan_to_num(torch.inf)


def _compare(
    reference: Decoder, typical: float, run: Recording, roots: dict[int, list[int]] | None = None, first: int = 0
) -> Agreement:
    """Prompts count from position `first`. With trees, only the states at the `roots` were recorded in their place."""
    wanted = run_recorded(reference, [Request(tuple(each.tokens[:-1]), 1) for each in run.sequences]).states
    in_prompts, in_answers, same = [], [], []
    for sequence, got, want in zip(*run, wanted, strict=True):
        errors, prompt = relative_errors(got, want), len(sequence.request.prompt)
        in_prompts.append(errors[first:prompt])
        in_answers.append(errors[roots[sequence.seed]] if roots else errors[prompt:])
        same.append(_resample(reference, sequence, want))
    return Agreement(torch.cat(in_prompts), torch.cat(in_answers), float(torch.cat(same).float().mean()), typical)


def _compare_runs(run: Recording, other: Recording, typical: float) -> Agreement:
    """Up to the first token that differs. Rounding may tip a near tie, after which the texts part for good."""
    in_prompts, in_answers, partings = [], [], 0
    for sequence, got, theirs, want in zip(*run, *other, strict=True):
        prompt, common = len(sequence.request.prompt), common_length(sequence.tokens, theirs.tokens)
        errors = relative_errors(got, want)
        in_prompts.append(errors[:prompt])
        in_answers.append(errors[prompt:common])
        partings += common < len(sequence.tokens)
    compared = sum(map(len, in_answers))
    return Agreement(torch.cat(in_prompts), torch.cat(in_answers), compared / (compared + partings), typical)


def _resample(reference: Decoder, sequence: SequenceState, states: Tensor) -> Tensor:
    """For each token of the answer, whether the reference samples it too."""
    start, seed = len(sequence.request.prompt), sequence.seed
    tokens = torch.tensor(sequence.tokens[start:], device=states.device)
    ones, positions = torch.ones(len(tokens), device=states.device), torch.arange(len(tokens), device=states.device)
    off, low, high = (torch.full_like(tokens, bits).int() for bits in (0, seed & 0xFFFFFFFF, seed >> 32))
    sampling = Sampling(ones, off, ones, low, high, (start + positions).int())
    return reference.kernels.sample(reference.whole_logits(states[start - 1 :]), sampling)[1] == tokens
