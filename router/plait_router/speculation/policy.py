"""What a speculation policy does, and the fixed one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from plait_router.acceptance import Draft
from plait_router.completion import Completion

Offers = Sequence[tuple[Completion, Draft]]  # each decoding sequence, and the shard's draft for it


class Policy(Protocol):
    @property
    def uses_ngrams(self) -> bool: ...

    def choose(self, offers: Offers, *, with_prompts: bool) -> tuple[list[Draft], int]:
        """The drafts that the next step verifies, and how deep the draft model then guesses."""

    def observe(self, seconds: float | None) -> None:
        """That step's tokens have been accepted. It has no `seconds` if it did not run as chosen, or had prompts."""


def room_for(completion: Completion, size: int) -> int:
    return min(size, completion.tokens_left - 1)  # a step gives one token more than it accepts


@dataclass(frozen=True)
class FixedPolicy:
    """Always `size` tokens: the draft model's if there is one, or else an n-gram chain."""

    size: int
    shard_drafts: bool

    @property
    def uses_ngrams(self) -> bool:
        return self.size > 0 and not self.shard_drafts

    def choose(self, offers: Offers, *, with_prompts: bool) -> tuple[list[Draft], int]:
        if not self.size:
            return [Draft()] * len(offers), 0
        if self.uses_ngrams:
            return [Draft.chain(each.ngrams.guess(each.tokens, room_for(each, self.size))[0]) for each, _ in offers], 0
        return [offer.first(room_for(each, self.size)) for each, offer in offers], self.size

    def observe(self, seconds: float | None) -> None:
        pass
