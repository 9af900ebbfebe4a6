"""Two servers against each other, from rounds that had the same requests."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from plait_bench.client import Round
from plait_bench.figures import Spread, Summary, summarize
from plait_bench.samples import Sample


@dataclass(frozen=True)
class Speedup:
    """How many times better the first server did than the second, with a 95% confidence interval."""

    ratio: float
    low: float | None  # one pair gives no interval
    high: float | None
    pairs: int


@dataclass(frozen=True)
class Outputs:
    compared: int
    same: int


@dataclass(frozen=True)
class Comparison:
    """Saved whole in the JSON report, so the field names are part of that format."""

    time_to_first_token: Speedup | None
    time_per_output_token: Speedup | None
    throughput: Speedup | None
    tokens_per_step: Speedup | None
    outputs: Outputs | None


def compare(first: Sequence[Round], second: Sequence[Round], repeatable: bool) -> Comparison:
    # A failure lightens the load for the rest of its round, so that round says nothing about speed.
    pairs = [(summarize([a]), summarize([b])) for a, b in zip(first, second, strict=True) if not a.errors + b.errors]

    def of(rate: Callable[[Summary], float | None]) -> Speedup | None:
        return speedup([(rate(a), rate(b)) for a, b in pairs])

    return Comparison(
        time_to_first_token=of(lambda summary: _rate(summary.time_to_first_token_s)),
        time_per_output_token=of(lambda summary: _rate(summary.time_per_output_token_s)),
        throughput=of(lambda summary: summary.throughput_tokens_per_s),
        tokens_per_step=of(lambda summary: summary.tokens_per_step),
        outputs=_compare_outputs(first, second) if repeatable else None,
    )


def speedup(rates: Sequence[tuple[float | None, float | None]]) -> Speedup | None:
    """The geometric mean of the pairs' ratios, with Student's t interval on their logarithms."""
    logs = [math.log(a / b) for a, b in rates if a and b]
    if not logs:
        return None
    mean = statistics.fmean(logs)
    if len(logs) == 1:
        return Speedup(math.exp(mean), None, None, 1)
    margin = t_975(len(logs) - 1) * statistics.stdev(logs) / math.sqrt(len(logs))
    return Speedup(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin), len(logs))


def t_975(degrees: int) -> float:
    """The 97.5th percentile of Student's t, within 0.1%."""
    if degrees <= 6:
        return (12.706, 4.303, 3.182, 2.776, 2.571, 2.447)[degrees - 1]
    # Fisher's expansion about the normal percentile, which is too coarse for the few cases above.
    z = statistics.NormalDist().inv_cdf(0.975)
    return (
        z
        + (z**3 + z) / (4 * degrees)
        + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * degrees**2)
        + (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / (384 * degrees**3)
    )


def _rate(seconds: Spread | None) -> float | None:
    return 1 / seconds.median if seconds else None


def _compare_outputs(first: Sequence[Round], second: Sequence[Round]) -> Outputs:
    verdicts = [
        _same_output(a, b)
        for round_a, round_b in zip(first, second, strict=True)
        for a, b in zip(round_a.samples, round_b.samples, strict=True)
    ]
    return Outputs(compared=len(verdicts) - verdicts.count(None), same=verdicts.count(True))


def _same_output(a: Sample, b: Sample) -> bool | None:
    """None when there is nothing to compare: a failure, no output at all, or only ids against only text."""
    if a.error or b.error:
        return None
    if a.token_ids and b.token_ids:
        return a.token_ids == b.token_ids
    if not (a.text or b.text) or any(sample.token_ids and not sample.text for sample in (a, b)):
        return None
    return a.text == b.text
