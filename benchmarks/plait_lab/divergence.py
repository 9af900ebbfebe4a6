"""How far `--quantize` moves a model's next-token distributions, on texts that llama-perplexity can be given too."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor

from plait_bench.prompts import Prompt
from plait_bench.settings import BenchError
from plait_engine.checking.agreement import run_recorded
from plait_engine.checking.scripted import LocalRun
from plait_kernels.cpu.backend import CpuKernels
from plait_kernels.operands import Matrix
from plait_kernels.quantization import Quantized, Scheme
from plait_models.checkpoint import Checkpoint
from plait_models.sharding import Ranks
from plait_router.generation import Request
from plait_router.text.tokenizer import Tokenizer
from plait_server.step.runner import Models

LENGTH = 256  # of a text. As in llama-perplexity, only the second half is scored.
PYTHON_MANUAL = " ".join(topics.values())
_LOGIT_RANGE = 16  # llama-perplexity's file holds no logit that is further below the largest

Text = tuple[int, ...]


class Divergence(NamedTuple):
    by_token: Tensor  # KL(exact || rounded), in nats
    same_top_token: float


class _WeighingKernels(CpuKernels):
    weight_bytes = 0

    def pack(self, weight: Tensor | Quantized, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        self.weight_bytes += sum(part.nbytes for part in (weight if isinstance(weight, Quantized) else [weight]))
        return super().pack(weight, bias, gated=gated)


class Subject:
    """A model as a server loads it on a CPU."""

    def __init__(self, checkpoint: Checkpoint, scheme: Scheme | None) -> None:
        kernels = _WeighingKernels()
        self.target = checkpoint.load_target(kernels, Ranks(), checkpoint.dtype, scheme=scheme)
        self.weight_bytes = kernels.weight_bytes
        self._eos_token_ids = set(checkpoint.eos_token_ids())
        self._states: dict[Text, Tensor] = {}

    def answers(self, prompts: Sequence[Prompt], tokenizer: Tokenizer) -> list[Text]:
        """Prompts with their greedy answers, of those where the answer fills the scored half."""
        encoded = [_encode(prompt, tokenizer) for prompt in prompts]
        requests = [Request(each, LENGTH - len(each)) for each in encoded if len(each) <= LENGTH // 2]
        sequences = LocalRun(Models(self.target, None), requests).finish() if requests else []
        unended = [
            each for each in sequences if self._eos_token_ids.isdisjoint(each.tokens[len(each.request.prompt) :])
        ]
        if not unended:
            raise BenchError(f"no prompt has at most {LENGTH // 2} tokens and an answer that reaches token {LENGTH}")
        return [tuple(each.tokens) for each in unended]

    def log_probabilities(self, texts: Iterable[Text]) -> Iterator[Tensor]:
        """For each text, [scored tokens, vocabulary]"""
        for text in texts:
            if text not in self._states:
                self._states[text] = run_recorded(self.target, [Request(text[:-1], 1)]).states[0][LENGTH // 2 :]
            yield self.target.logits(self._states[text]).log_softmax(1)


def passages(tokenizer: Tokenizer, count: int, source: str = PYTHON_MANUAL) -> list[Text]:
    """Spread evenly over `source`, whose runs of white space become one space."""
    tokens = tokenizer.encode(" ".join(source.split()), add_special_tokens=False)
    if len(tokens) < LENGTH:
        raise BenchError(f"the text has {len(tokens)} tokens, but a passage needs {LENGTH}")
    starts = range(0, len(tokens) - LENGTH + 1, max(LENGTH, len(tokens) // count))[:count]
    return [tuple(tokens[start : start + LENGTH]) for start in starts]


def compare(exact: Subject, rounded: Subject, texts: Sequence[Text]) -> Divergence:
    divergences, same = [], []
    for want, got in zip(exact.log_probabilities(texts), rounded.log_probabilities(texts), strict=True):
        divergences.append((want.exp() * (want - got)).sum(1))
        same.append(want.argmax(1) == got.argmax(1))
    return Divergence(torch.cat(divergences), float(torch.cat(same).float().mean()))


def save_base(exact: Subject, texts: Sequence[Text], path: Path) -> None:
    """For llama-perplexity's --kl-divergence-base: the texts, then each token's log-probabilities in 16 bits."""
    vocab_size = exact.target.config.vocab_size
    with path.open("wb") as file:
        file.write(b"_logits_" + struct.pack("=3i", LENGTH, vocab_size, len(texts)))
        file.write(torch.tensor(texts, dtype=torch.int32).numpy().tobytes())
        for log_probabilities in exact.log_probabilities(texts):
            for row in log_probabilities:
                offset = float(row.max()) - _LOGIT_RANGE
                step = _LOGIT_RANGE / 0xFFFF
                steps = ((row - offset) / step).round().clamp(0, 0xFFFF).to(torch.uint16)
                file.write(struct.pack("=2f", step, offset) + steps.numpy().tobytes() + bytes(vocab_size % 2 * 2))


def _encode(prompt: Prompt, tokenizer: Tokenizer) -> Text:
    if "prompt" in prompt:
        return tuple(prompt["prompt"])
    if tokenizer.template is None:
        raise BenchError("the model has no chat template; leave out --prompts, or give token ids")
    return tuple(tokenizer.encode(tokenizer.template.render(prompt["messages"]), add_special_tokens=False))
