"""Runs of random requests with scripted drafts, for checks and timings."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import numpy as np
import torch

from plait_engine.blocking import BlockingEngine
from plait_engine.in_process import InlineExecutor
from plait_proto import shard_pb2 as pb
from plait_router.generation import Request
from plait_router.loop.session import RouterSettings
from plait_router.scheduler.sequence import SequenceState, draft_limit
from plait_router.speculation.acceptance import Draft
from plait_router.speculation.forecast import Lookups
from plait_router.speculation.policy import Choice, Offers, Situation
from plait_server.cache.kinds import fill
from plait_server.step.graphs import Capture
from plait_server.step.runner import Models


def random_requests(count: int, prompt: int, answer: int, vocab_size: int) -> list[Request]:
    """Sampled at temperature 1, so that experts are routed as by varied text."""
    rng = random.Random(prompt)
    prompts = (tuple(rng.choices(range(vocab_size), k=prompt)) for _ in range(count))
    return [Request(each, answer, temperature=1, seed=rng.getrandbits(64)) for each in prompts]


class ScriptedPolicy:
    """Verifies the chain or tree that `guess` gives for each sequence. A draft model guesses to `depth`, unheeded."""

    uses_ngrams = False

    def __init__(self, size: int, guess: Callable[[SequenceState], Sequence[int] | Draft], depth: int = 0) -> None:
        self.size = size
        self._guess = guess
        self._depth = depth

    def __deepcopy__(self, memo: object) -> Self:
        """It remembers nothing of a step, so the steps in flight need no copies."""
        return self

    def choose(self, offers: Offers, *, with_prompts: bool) -> tuple[list[Draft], int]:
        return [self._draft(sequence) for sequence, _ in offers], self._depth

    def _draft(self, sequence: SequenceState) -> Draft:
        guess = self._guess(sequence)
        draft = guess if isinstance(guess, Draft) else Draft.chain(guess)
        return draft.first(draft_limit(sequence, self.size))

    def observe(self, seconds: float | None) -> None:
        pass


class ScriptedLookups:
    """Every step runs ahead with full budgets. The shard chooses between a draft model and what `guess` gives."""

    uses_ngrams = False

    def __init__(self, size: int, guess: Callable[[SequenceState], Sequence[int]], depth: int) -> None:
        self.size = size
        self._guess = guess
        self._depth = depth

    def decide(self, offers: Offers, situation: Situation) -> Choice:
        continuing = situation.continuing
        tokens = np.zeros((len(continuing.sequences), 2 * self.size + 1), np.int32)
        for row, sequence in zip(tokens, continuing.sequences, strict=True):
            guesses = self._guess(sequence)[: len(row)]
            row[: len(guesses)] = guesses
        lookups = Lookups(tokens, np.full(tokens.shape, 0.5, np.float32), found=[], matched=[])
        budgets = [min(self.size, limit) for limit in continuing.limits]
        # Random heads claim little. With so much trust their guesses get in between the lookup's, so paths must move.
        return Choice([Draft()] * len(offers), self._depth, budgets, lookups, trust=1e6)

    def learn(self, choice: Choice, seconds: float | None) -> None:
        pass


class LocalRun:
    def __init__(
        self,
        models: Models,
        requests: Sequence[Request],
        policy: ScriptedPolicy | ScriptedLookups | None = None,
        *,
        prefill: int = 2048,
        graphs: bool = True,
        capture: Capture | None = None,
        in_turn: bool = False,
    ) -> None:
        """The caches start full of NaN. `in_turn` runs one request at a time, with the prefix cache."""
        longest = max(len(each.prompt) + each.max_tokens for each in requests)
        settings = RouterSettings(
            speculate=policy.size if policy else 0,
            max_total_tokens=longest,
            max_batch_prefill_tokens=prefill,
            max_batch_total_tokens=len(requests) * (longest + 64),
            max_batch_size=1 if in_turn else len(requests),
            graphs=graphs,
            run_ahead=graphs,
            prefix_cache=in_turn,
            checkpoints=4 * len(requests),
        )
        executor = InlineExecutor(models, _info_without_end_tokens(models), capture)
        self._engine = BlockingEngine.start(executor, settings, policy=policy)
        for cache in executor.runner.caches:
            fill(cache, torch.nan)
        self.sequences = [self._engine.add(each) for each in requests]

    def steps(self) -> Iterator[pb.StepRequest]:
        """Each once it has run, until all requests have ended. The i-th request has slot i."""
        while step := self._engine.step():
            yield step.request

    def finish(self) -> list[SequenceState]:
        while self._engine.step():
            pass
        return self.sequences


def _info_without_end_tokens(models: Models) -> pb.InfoReply:
    return pb.InfoReply(
        vocab_size=models.target.config.vocab_size,
        device=models.target.kernels.device.type,
        drafter=type(models.drafter).__name__ if models.drafter else "",
        stages=1,
    )
