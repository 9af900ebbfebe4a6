"""Verifies the guesses that are worth their time, and runs the draft model only as deep as pays."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from plait_router.acceptance import Draft
from plait_router.speculation.calibration import Calibration
from plait_router.speculation.cost import StepCost
from plait_router.speculation.guesses import Guesses
from plait_router.speculation.policy import Offers, room_for

_MEMORY = 48  # in steps
_STEPS_BETWEEN_REVIEWS, _STEPS_BETWEEN_PROBES = 4, 48
_LEAST_GAIN = 0.005  # in tokens a row: less may be the clock's noise
_WORTH_IN_A_BATCH = 0.75  # of one row's extra token: it delays every row, and the batch lasts as long as its slowest
_CHEAP_TOKENS = {"cpu": 4, "cuda": 128}  # about where arithmetic takes as long as reading the weights
_MOST_ROWS = 128  # more keep any device's arithmetic busy, and guessing for them would hold the router up


class _BatchSize:
    """What is known of batches of about one size."""

    def __init__(self, cost: StepCost, max_depth: int) -> None:
        self.cost, self.steps = cost, 0
        self._tokens = self._time = 1.0  # recent means of a step: tokens a row, and relative cost
        self._judged = [-_STEPS_BETWEEN_REVIEWS] * max_depth  # at which step, for each level of the draft model
        self.hope()

    def hope(self) -> None:
        """Assume, on little evidence, that the draft model pays."""
        levels = range(1, len(self._judged) + 1)
        self._gains = [0.1 / level**2 for level in levels]  # the surplus that each has added lately
        self._evidence = [8.0 for _ in levels]  # in rows

    def best(self, guesses: Sequence[Guesses], depth: int) -> tuple[list[int], float]:
        """How many of each row's guesses to verify, and the surplus: tokens, less what their time usually gives."""
        rows, rate = len(guesses), self._tokens / self._time
        ranked = sorted(((chance, row) for row in range(rows) for chance in guesses[row].chances), reverse=True)
        worth = _WORTH_IN_A_BATCH + (1 - _WORTH_IN_A_BATCH) / rows
        tokens = accumulate((worth * chance / rows for chance, _ in ranked), initial=1.0)
        surpluses = [gain - rate * self.cost.relative(rows, count, depth) for count, gain in enumerate(tokens)]
        sizes = Counter(row for _, row in ranked[: surpluses.index(max(surpluses))])
        return [sizes[row] for row in range(rows)], max(surpluses)

    def expect(self, tokens: float, time: float) -> None:
        self._tokens += (tokens - self._tokens) / _MEMORY
        self._time += (time - self._time) / _MEMORY

    def is_due(self, depth: int) -> bool:
        return depth > 0 and self.steps - self._judged[depth - 1] >= _STEPS_BETWEEN_REVIEWS

    def review(self, surpluses: Sequence[float], rows: int) -> None:
        """Take in what this step would have given with each depth from 0."""
        for level, (without, with_it) in enumerate(pairwise(surpluses)):
            evidence = rows + self._evidence[level] * math.exp((self._judged[level] - self.steps) / _MEMORY)
            self._gains[level] += rows / evidence * (with_it - without - _LEAST_GAIN - self._gains[level])
            self._evidence[level], self._judged[level] = evidence, self.steps

    def depth(self) -> int:
        """The one that has paid best. Now and then it is the full one, to see its gain, or 0, to see its cost."""
        if self.steps % _STEPS_BETWEEN_PROBES == 0:
            return len(self._gains)
        if self.steps in (6, 12, 24) or self.steps % (3 * _STEPS_BETWEEN_PROBES) == 60:
            return 0
        totals = list(accumulate(self._gains, initial=0.0))
        return totals.index(max(totals))


@dataclass(frozen=True)
class _Step:
    batch: _BatchSize
    guesses: list[Guesses]
    draft_tokens: int


class AdaptivePolicy:
    uses_ngrams = True

    def __init__(self, max_size: int, max_depth: int, device: str) -> None:
        """`max_depth` is the draft model's, or 0."""
        self._max_size, self._max_depth, self._cheap_tokens = max_size, max_depth, _CHEAP_TOKENS[device]
        self._calibration = Calibration()
        self._batches: dict[int, _BatchSize] = {}
        self._depth = 0  # of the step last chosen
        self._step: _Step | None = None
        self._last_timed: _BatchSize | None = None

    def choose(self, offers: Offers, *, with_prompts: bool) -> tuple[list[Draft], int]:
        rows, offered = len(offers), self._depth
        batch = self._batch_of(rows or 1)
        if rows > _MOST_ROWS:
            self._step, self._depth = None, 0
            return [Draft()] * rows, 0
        if with_prompts or not offers:  # a prompt keeps the arithmetic busy, so no draft token comes cheap
            self._step, self._depth = None, batch.depth()
            return [Draft()] * rows, self._depth
        guesses = self._guess(offers, offered)
        sizes, surplus = batch.best(guesses, offered)
        batch.steps += 1
        if batch.is_due(offered):
            shallower = [batch.best(self._guess(offers, depth), depth)[1] for depth in range(offered)]
            batch.review([*shallower, surplus], rows)
        tokens = 1 + sum(sum(each.chances[:size]) for each, size in zip(guesses, sizes, strict=True)) / rows
        batch.expect(tokens, batch.cost.relative(rows, sum(sizes), offered))
        self._step, self._depth = _Step(batch, guesses, sum(sizes)), batch.depth()
        return [each.draft(size) for each, size in zip(guesses, sizes, strict=True)], self._depth

    def observe(self, seconds: float | None) -> None:
        step, last_timed, self._last_timed = self._step, self._last_timed, None
        if step is None:
            return
        drought = self._calibration.droughts["model"]
        was_long = drought.is_long
        for each in step.guesses:
            each.learn()
        if was_long and not drought.is_long:
            step.batch.hope()
        if seconds is not None:
            self._last_timed, rows = step.batch, len(step.guesses)
            step.batch.cost.observe(rows, step.draft_tokens, self._depth, seconds, in_a_row=last_timed is step.batch)

    def _batch_of(self, rows: int) -> _BatchSize:
        if (size := round(2 * math.log2(rows))) not in self._batches:
            self._batches[size] = _BatchSize(StepCost(rows / self._cheap_tokens), self._max_depth)
        return self._batches[size]

    def _guess(self, offers: Offers, depth: int) -> list[Guesses]:
        size, calibration = self._max_size, self._calibration
        return [Guesses(each, offer, depth, room_for(each, size), calibration) for each, offer in offers]
