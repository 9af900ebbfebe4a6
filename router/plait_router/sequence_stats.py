"""Counts and times of the sequences that the routes deliver. They are plain numbers, as each update adds to them."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from plait_router.generation import Update

# The bounds are vLLM's, so that a fleet of both servers can add its histograms up.
_REQUEST_SECONDS = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_FIRST_TOKEN_SECONDS = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560,
)  # fmt: skip
_TOKEN_SECONDS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))


class Distribution:
    """A histogram without a lock. Only the event loop touches it."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # the last is of values above every bound
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


@dataclass
class Traffic:
    """Of the model itself, or of one adapter."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    finished: Counter[str] = field(default_factory=Counter)  # by "stop" or "length"


class SequenceStats:
    def __init__(self) -> None:
        self.traffic: defaultdict[str, Traffic] = defaultdict(Traffic)  # by the adapter's name; "" is the model's

        self.first_token = Distribution(_FIRST_TOKEN_SECONDS)
        self.between_updates = Distribution(_TOKEN_SECONDS)
        self.per_token = Distribution(_TOKEN_SECONDS)
        self.end_to_end = Distribution(_REQUEST_SECONDS)
        self.queue = Distribution(_REQUEST_SECONDS)
        self.prefill = Distribution(_REQUEST_SECONDS)
        self.decode = Distribution(_REQUEST_SECONDS)
        self.inference = Distribution(_REQUEST_SECONDS)

        self.prompt_length = Distribution(_TOKENS)
        self.answer_length = Distribution(_TOKENS)
        self.longest_answer = Distribution(_TOKENS)  # of a request's choices


class RequestObserver:
    """Adds the updates of one client's request to the stats. Times are seconds after its arrival."""

    def __init__(self, stats: SequenceStats, adapter: str, sequences: int, submitted: float) -> None:
        self._stats = stats
        self._traffic = stats.traffic[adapter]
        self._unfinished = sequences
        self._submitted = submitted
        self._first_at: dict[int, float] = {}  # by the sequence's index
        self._last_at: dict[int, float] = {}
        self._longest_answer = 0

    def observe(self, update: Update, now: float) -> None:
        last_at = self._last_at.get(update.index)
        if last_at is None:
            self._begin(update, now)
        else:
            self._stats.between_updates.observe(now - last_at)
        self._last_at[update.index] = now
        self._traffic.generated_tokens += len(update.tokens)
        if update.finish_reason:
            self._finish(update, now)

    def _begin(self, update: Update, now: float) -> None:
        self._first_at[update.index] = now
        self._stats.first_token.observe(now)
        self._traffic.prompt_tokens += update.usage.prompt_tokens
        self._traffic.cached_tokens += update.usage.cached_tokens

    def _finish(self, update: Update, now: float) -> None:
        stats = self._stats
        tokens = update.usage.completion_tokens
        started_at = self._submitted + update.queue_seconds
        first_at = self._first_at[update.index]

        self._traffic.finished["length" if update.finish_reason == "length" else "stop"] += 1
        stats.end_to_end.observe(now)
        stats.queue.observe(update.queue_seconds)
        stats.prefill.observe(first_at - started_at)
        stats.decode.observe(now - first_at)
        stats.inference.observe(now - started_at)
        stats.per_token.observe((now - first_at) / max(tokens - 1, 1))
        stats.prompt_length.observe(update.usage.prompt_tokens)
        stats.answer_length.observe(tokens)

        self._longest_answer = max(self._longest_answer, tokens)
        self._unfinished -= 1
        if not self._unfinished:
            stats.longest_answer.observe(self._longest_answer)
