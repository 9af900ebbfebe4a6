"""One server's figures, from its samples. Failed requests are counted and give no timings."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from plait_bench.client import Round
from plait_bench.samples import Sample


@dataclass(frozen=True)
class Spread:
    median: float
    mean: float
    p95: float
    min: float
    max: float


@dataclass(frozen=True)
class Summary:
    """Saved whole in the JSON report, so the field names are part of that format. None means not measurable."""

    requests: int
    failed: int
    errors: dict[str, int]
    time_to_first_token_s: Spread | None
    time_per_output_token_s: Spread | None
    longest_gap_s: float | None
    throughput_tokens_per_s: float | None
    tokens_per_step: float | None
    mean_prompt_tokens: float | None
    mean_cached_tokens: float | None
    mean_completion_tokens: float | None
    without_usage: int  # requests whose chunks were counted as tokens
    untimed: int  # requests whose several tokens all came at once


def summarize(rounds: Sequence[Round]) -> Summary:
    errors = Counter(error for round_ in rounds for error in round_.errors)
    good = [sample for round_ in rounds for sample in round_.samples if not sample.error]
    tokens = sum(sample.tokens for sample in good)
    return Summary(
        requests=len(good) + errors.total(),
        failed=errors.total(),
        errors=dict(errors.most_common()),
        time_to_first_token_s=spread(sample.first_token_s for sample in good),
        time_per_output_token_s=spread(sample.time_per_token_s for sample in good),
        longest_gap_s=max((sample.longest_gap_s for sample in good), default=0) or None,
        throughput_tokens_per_s=tokens / sum(round_.duration_s for round_ in rounds) if tokens else None,
        tokens_per_step=tokens_per_step(good),
        mean_prompt_tokens=_mean(sample.prompt_tokens for sample in good),
        mean_cached_tokens=_mean(sample.cached_tokens for sample in good),
        mean_completion_tokens=_mean(sample.tokens for sample in good),
        without_usage=sum(sample.completion_tokens is None for sample in good),
        untimed=sum(sample.tokens > 1 and sample.time_per_token_s is None for sample in good),
    )


def tokens_per_step(samples: Sequence[Sample]) -> float | None:
    """Every step yields one token of the model's own, so the tokens that no draft supplied count the steps.

    The prefill's token counts, as one step of one token. That errs low, and keeps the figure defined for any answer.
    """
    if all(sample.accepted_tokens is None for sample in samples):
        return None
    tokens = sum(sample.tokens for sample in samples)
    steps = tokens - sum(sample.accepted_tokens or 0 for sample in samples)
    return tokens / steps if steps > 0 else None


def spread(values: Iterable[float | None]) -> Spread | None:
    known = sorted(value for value in values if value is not None)
    if not known:
        return None
    p95 = known[math.ceil(0.95 * len(known)) - 1]
    return Spread(statistics.median(known), statistics.fmean(known), p95, known[0], known[-1])


def _mean(values: Iterable[int | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None
