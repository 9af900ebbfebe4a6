"""What the scheduler reports: its load at a moment, and its counts over time."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from plait_router.speculation.acceptance import Draft


class Load(NamedTuple):
    waiting: int = 0
    running: int = 0
    tokens: int = 0  # that the pages of running sequences hold
    max_tokens: int = 0
    cached_tokens: int = 0  # in pages that only the prefix cache keeps
    checkpoints: int = 0
    page_size: int = 16
    prefix_cache: bool = False


@dataclass
class SchedulerStats:
    """It outlasts a scheduler, as a restart of the shards brings a new one."""

    preemptions: int = 0
    drafted: Counter[int] = field(default_factory=Counter)  # verified drafts, by their depth
    accepted: Counter[int] = field(default_factory=Counter)  # the same, by how many of their tokens were accepted
    steps: Counter[bool] = field(default_factory=Counter)  # by whether they were sent ahead
    draft_tokens: int = 0  # of the verified drafts

    def count_draft(self, draft: Draft, last_accepted: int) -> None:
        depths = draft.depths()
        self.drafted[max(depths)] += 1
        self.accepted[depths[last_accepted]] += 1
        self.draft_tokens += len(draft.tokens)


def reaching(by_depth: Mapping[int, int], position: int) -> int:
    """A draft counts at every position up to its depth."""
    return sum(drafts for depth, drafts in by_depth.items() if depth >= position)
