"""Continuous batching. `plan` returns a step and `apply` takes its outcome; neither does any I/O."""

import bisect
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from plait_proto import shard_pb2 as pb
from plait_router.acceptance import Draft
from plait_router.completion import Completion
from plait_router.pool import Pool
from plait_router.speculation.policy import FixedPolicy, Policy


@dataclass(frozen=True)
class Capacity:
    slots: int
    pages: int
    page_size: int
    prefill_tokens: int  # in a step
    draft_size: int = 0  # at most
    shard_drafts: bool = False  # with a draft model


class Load(NamedTuple):
    waiting: int
    running: int
    tokens: int  # that the taken pages hold
    max_tokens: int


@dataclass(eq=False)
class _Seat:
    """What a completion holds on the shards."""

    completion: Completion
    slot: int
    pages: list[int]
    pages_sent: int = 0
    prefilled: int = 0
    scored: int = 0
    decoding: bool = False
    offer: Draft = field(default_factory=Draft)  # the shard's draft
    draft: Draft = field(default_factory=Draft)  # the one in flight

    @property
    def prompt_left(self) -> int:
        return len(self.completion.tokens) - self.prefilled


class Scheduler:
    """One step is in flight at a time. Every completion must fit in the pages when alone."""

    def __init__(self, capacity: Capacity, policy: Policy | None = None) -> None:
        self._capacity = capacity
        self._policy = policy or FixedPolicy(capacity.draft_size, capacity.shard_drafts)
        self.slots, self.pages = Pool(capacity.slots), Pool(capacity.pages)
        self._waiting: deque[Completion] = deque()
        self._seats: dict[Completion, _Seat] = {}  # oldest first
        self._next = pb.StepRequest()  # gathers verdicts and releases between plans
        self._in_flight: list[_Seat] = []
        self._depth = 0  # to which the step in flight drafts
        self._as_chosen = False  # it has the rows and drafts that the policy saw, and no prompt

    def add(self, completion: Completion) -> None:
        bisect.insort(self._waiting, completion, key=lambda each: each.request.priority)

    def load(self) -> Load:
        taken, page_size = self.pages.size - self.pages.free, self._capacity.page_size
        return Load(len(self._waiting), len(self._seats), taken * page_size, self.pages.size * page_size)

    def occupant(self, slot: int) -> Completion:
        return next(seat.completion for seat in reversed(self._seats.values()) if seat.slot == slot)

    def remove(self, completion: Completion) -> None:
        """Drop a completion wherever it is. If a step holds it, that row's result is ignored."""
        if (seat := self._seats.pop(completion, None)) is not None:
            self.slots.give_back([seat.slot])
            self.pages.give_back(seat.pages)
            self._next.released_slots.append(seat.slot)
        elif completion in self._waiting:
            self._waiting.remove(completion)

    def plan(self) -> pb.StepRequest | None:
        """A row for every decoding sequence, and chunks of prompts up to the budget. None when there is no work."""
        self._in_flight = []
        decoding = [seat for seat in self._seats.values() if seat.decoding]
        with_prompts = len(decoding) < len(self._seats) or self._can_admit()
        offers = [(seat.completion, seat.offer) for seat in decoding]
        drafts, self._depth = self._policy.choose(offers, with_prompts=with_prompts)
        for seat, draft in zip(decoding, drafts, strict=True):
            if seat.completion in self._seats:
                self._plan_decode(seat, draft)
        self._admit()
        prefilling = [seat for seat in self._seats.values() if not seat.decoding]
        sizes = share_budget([seat.prompt_left for seat in prefilling], self._capacity.prefill_tokens)
        for seat, size in zip(prefilling, sizes, strict=True):
            if size:
                self._plan_chunk(seat, size)
        if not self._in_flight:
            return None
        self._as_chosen = self._in_flight == decoding and [seat.draft for seat in decoding] == drafts
        step, self._next = self._next, pb.StepRequest(number=self._next.number + 1)
        return step

    def apply(self, reply: pb.StepReply, seconds: float | None = None) -> list[Completion]:
        """Accept the tokens of a step that took this long. Return the completions that got some."""
        verdict = self._next.verdicts.add(step=reply.number)
        advanced = []
        for seat, result in zip(self._in_flight, reply.rows, strict=True):
            completion = seat.completion
            if result.prompt_logprobs:  # a prompt that was preempted midway is scored again from its start
                completion.prompt_logprobs[seat.scored :] = result.prompt_logprobs
                seat.scored = len(completion.prompt_logprobs)
            if not result.sampled or completion not in self._seats:
                continue
            node = completion.accept(seat.draft, list(result.sampled), result.output_logprobs)
            advanced.append(completion)
            if completion.has_ended:
                self.remove(completion)
            else:
                offer, seat.decoding = result.next_draft, True
                seat.offer = Draft(tuple(offer.tokens), tuple(offer.parents), tuple(offer.chances))
                verdict.slots.append(seat.slot)
                verdict.nodes.append(node)
        self._policy.observe(seconds if self._as_chosen else None)
        return advanced

    def _plan_decode(self, seat: _Seat, draft: Draft) -> None:
        completion = seat.completion
        seat.draft, restrictions = completion.restrictions.apply_to(draft) if completion.restrictions else (draft, [])
        missing = self._pages_for(len(completion.tokens) + len(seat.draft.tokens)) - len(seat.pages)
        while missing > self.pages.free:
            if self._preempt_youngest() is completion:
                return
        seat.pages += self.pages.take(max(missing, 0))
        row = self._add_row(seat)
        row.restrictions.extend(restrictions)
        if seat.draft == seat.offer.first(len(seat.draft.tokens)):
            row.own_draft = len(seat.draft.tokens)
        else:
            row.draft.CopyFrom(pb.Draft(tokens=seat.draft.tokens, parents=seat.draft.parents))

    def _preempt_youngest(self) -> Completion:
        """It prefills its tokens again later. The noise is keyed by position, so it goes on as it would have."""
        youngest = next(reversed(self._seats))
        self.remove(youngest)
        self._waiting.appendleft(youngest)
        return youngest

    def _can_admit(self) -> bool:
        if not self._waiting or not self.slots.free:
            return False
        # Those who are running keep a page each to grow into.
        return self._pages_for(len(self._waiting[0].tokens)) + len(self._seats) <= self.pages.free

    def _admit(self) -> None:
        while self._can_admit():
            completion = self._waiting.popleft()
            seat = _Seat(completion, self.slots.take(1)[0], self.pages.take(self._pages_for(len(completion.tokens))))
            self._seats[completion] = seat
            self._next.admissions.append(completion.admission(seat.slot))

    def _plan_chunk(self, seat: _Seat, size: int) -> None:
        completion, tokens, row = seat.completion, seat.completion.tokens, self._add_row(seat)
        row.chunk.tokens.extend(tokens[seat.prefilled : seat.prefilled + size])
        seat.prefilled += size
        if seat.prompt_left:
            row.chunk.next_token = tokens[seat.prefilled]
        elif completion.restrictions:
            row.restrictions.extend(completion.restrictions.apply_to(Draft())[1])
        if completion.request.prompt_logprobs is not None and not completion.generated:
            row.chunk.scoring.CopyFrom(pb.Scoring(top=completion.request.prompt_logprobs))
        if self._policy.uses_ngrams:  # a long prompt at once would stall the router
            completion.ngrams.extend(tokens, seat.prefilled)

    def _add_row(self, seat: _Seat) -> pb.Row:
        row: pb.Row = self._next.rows.add(slot=seat.slot, new_pages=seat.pages[seat.pages_sent :])
        if self._capacity.shard_drafts and seat.completion.tokens_left > 2:
            row.next_draft_depth = self._depth
        seat.pages_sent = len(seat.pages)
        self._in_flight.append(seat)
        return row

    def _pages_for(self, tokens: int) -> int:
        ahead = self._capacity.draft_size if self._capacity.shard_drafts else 0  # EAGLE caches what it drafts
        return -(-(tokens + ahead) // self._capacity.page_size)


def share_budget(prompts: list[int], budget: int) -> list[int]:
    """Chunk sizes for prompts with this many tokens left, oldest first.

    The oldest gets half the budget, so it cannot starve. The rest goes to the shortest, so they never wait for it.
    """
    sizes = [0] * len(prompts)
    if prompts:
        sizes[0] = min(prompts[0], (budget + 1) // 2)
        budget -= sizes[0]
    for index in sorted(range(len(prompts)), key=prompts.__getitem__):
        more = min(prompts[index] - sizes[index], budget)
        sizes[index] += more
        budget -= more
    return sizes
