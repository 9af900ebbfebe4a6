"""Turns what a source claims for a guess into the chance that it is right, by how such claims have held up."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

Source = Literal["model", "ngram", "both"]

_SURE = 0.99
_BAD_LUCK = 3  # expected hits; so many fail to come one time in twenty


@dataclass
class Record:
    """Hits against expected hits. It starts out even, and forgets."""

    memory: int  # in guesses
    hits: float = 0
    expected: float = 0

    def add(self, expected: float, hit: bool) -> None:
        kept = 1 - 1 / self.memory
        self.hits, self.expected = kept * self.hits + hit, kept * self.expected + expected

    def correct(self, chance: float) -> float:
        return min(_SURE, chance * (self.hits + 4) / (self.expected + 4))


@dataclass
class Drought:
    """The hits that were expected since the last one came. It tells of unpredictable text long before a record does."""

    expected: float = 0

    @property
    def is_long(self) -> bool:
        return self.expected > 2 * _BAD_LUCK

    def add(self, expected: float, hit: bool) -> None:
        self.expected = 0 if hit else self.expected + expected

    def correct(self, chance: float) -> float:
        return chance * math.exp(min(0, _BAD_LUCK - self.expected))


def new_trust() -> defaultdict[Source, Record]:
    """One request's recent record for each source."""
    return defaultdict(lambda: Record(memory=48))


class Calibration:
    """The record of all requests, for each kind of claim."""

    def __init__(self) -> None:
        self._records: defaultdict[tuple[Source, bool, int], Record] = defaultdict(lambda: Record(memory=500))
        self.droughts: defaultdict[Source, Drought] = defaultdict(Drought)

    def record(self, source: Source, depth: int, claimed: float) -> Record:
        return self._records[source, depth == 1, int(5 * claimed)]
