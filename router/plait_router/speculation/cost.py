"""Learns from the clock what drafts add to a step, for batches of about one size."""

import math

import numpy as np

_BAND = math.log(2) / 2
_BANDS = 9  # they reach 17 tokens a row
_NOISE = 0.06  # of a step's log time
_DRIFT = 0.02  # of the level, from step to step
_OPTIMISM = 0.3  # in standard deviations: a size that may be cheap gets tried


class StepCost:
    """A Kalman filter for log(seconds) = level + drafting + depth * per_level + curve(log(tokens / rows)).

    The level follows the machine's load and the sequences' lengths. The curve is linear in each band, with a slope of
    0 while memory sets the pace and of 1 once arithmetic does.
    """

    def __init__(self, fullness: float) -> None:
        """`fullness` is a first guess at a plain step's arithmetic time over its memory time."""
        tokens = fullness * np.exp(_BAND * (np.arange(_BANDS) + 0.5))
        slopes = tokens / (1 + tokens)
        apart = np.abs(np.subtract.outer(range(_BANDS), range(_BANDS)))
        self._prior = np.diag([0, 0.08**2, 0.02**2, *[0] * _BANDS])
        self._prior[3:, 3:] = 0.25**2 * 0.6**apart  # neighbouring bands have similar slopes
        self._state, self._covariance = np.array([0, 0.03, 0.05 * slopes[0], *slopes]), self._prior.copy()
        self._rows = 0
        self._update_estimates()

    def relative(self, rows: int, draft_tokens: int, depth: int) -> float:
        """In plain steps, for one that verifies `draft_tokens` and then drafts to `depth`."""
        band, rest = divmod(math.log1p(draft_tokens / rows), _BAND)
        drafting = self._drafting + depth * self._per_level if depth else 0
        return math.exp(drafting + self._heights[int(band)] + rest * self._slopes[int(band)])

    def observe(self, rows: int, draft_tokens: int, depth: int, seconds: float, *, in_a_row: bool) -> None:
        """`in_a_row` says that the last step observed came just before, so that the level still holds."""
        bands = np.clip(math.log1p(draft_tokens / rows) - _BAND * np.arange(_BANDS), 0, _BAND)
        features, state, covariance = np.array([1, depth > 0, depth, *bands]), self._state, self._covariance
        covariance += 2e-4 * self._prior  # what is not measured for long grows doubtful, and is tried again
        covariance[0, 0] += _DRIFT**2
        surprise = math.log(max(seconds, 1e-9)) - features @ state
        if rows != self._rows or not in_a_row:
            state[0] += surprise
            covariance[0, 0] += 1
            surprise, self._rows = 0, rows
        spread = covariance @ features
        variance = features @ spread + _NOISE**2
        limit = 2 * math.sqrt(variance)  # a stall says nothing about drafts
        state += spread / variance * min(max(surprise, -limit), limit)
        covariance -= np.outer(spread, spread) / variance
        if abs(surprise) > limit:
            covariance[0, 0] += (abs(surprise) - limit) ** 2
        doubt = np.diag(covariance)[1:] / np.diag(self._prior)[1:]
        shrink = np.concatenate([[1], np.maximum(doubt, 1) ** -0.5])  # never more doubt than at the start
        covariance *= np.outer(shrink, shrink)
        self._update_estimates()

    def _update_estimates(self) -> None:
        hopeful = np.maximum(self._state - _OPTIMISM * np.sqrt(np.diag(self._covariance)), 0)
        self._drafting, self._per_level = np.maximum(self._state[1:3], 0).tolist()
        self._slopes: list[float] = (hopeful[3:] + 0.02).tolist()  # no token is free
        self._heights: list[float] = [0, *np.cumsum(_BAND * np.array(self._slopes)).tolist()]
