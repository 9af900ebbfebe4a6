"""Continuous batching. `plan` returns a step and `apply` takes its outcome; neither does any I/O."""

from collections import deque
from dataclasses import dataclass, field

from plait_proto import shard_pb2 as pb
from plait_router.acceptance import Draft
from plait_router.completion import Completion
from plait_router.pool import Pool


@dataclass(frozen=True)
class Capacity:
    slots: int
    pages: int
    page_size: int
    prefill_tokens: int  # in a step
    draft_size: int = 0
    shard_drafts: bool = False  # with a draft model; otherwise drafts are n-grams


@dataclass(eq=False)
class _Seat:
    """What a completion holds on the shards."""

    completion: Completion
    slot: int
    pages: list[int]
    pages_sent: int = 0
    prefilled: int = 0
    decoding: bool = False
    draft: Draft = field(default_factory=Draft)  # the one to verify next

    @property
    def prompt_left(self) -> int:
        return len(self.completion.tokens) - self.prefilled


class Scheduler:
    """One step is in flight at a time. Every completion must fit in the pages when alone."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self.slots, self.pages = Pool(capacity.slots), Pool(capacity.pages)
        self._waiting: deque[Completion] = deque()
        self._seats: dict[Completion, _Seat] = {}  # oldest first
        self._next = pb.StepRequest()  # gathers verdicts and releases between plans
        self._in_flight: list[_Seat] = []

    def add(self, completion: Completion) -> None:
        self._waiting.append(completion)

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
        for seat in list(self._seats.values()):
            if seat.decoding and seat.completion in self._seats:
                self._plan_decode(seat)
        self._admit()
        prefilling = [seat for seat in self._seats.values() if not seat.decoding]
        sizes = share_budget([seat.prompt_left for seat in prefilling], self._capacity.prefill_tokens)
        for seat, size in zip(prefilling, sizes, strict=True):
            if size:
                self._plan_chunk(seat, size)
        if not self._in_flight:
            return None
        step, self._next = self._next, pb.StepRequest(number=self._next.number + 1)
        return step

    def apply(self, reply: pb.StepReply) -> list[Completion]:
        """Accept the step's tokens. Return the completions that got some."""
        verdict = self._next.verdicts.add(step=reply.number)
        advanced = []
        for seat, result in zip(self._in_flight, reply.rows, strict=True):
            completion = seat.completion
            if not result.sampled or completion not in self._seats:
                continue
            node = completion.accept(seat.draft, list(result.sampled))
            advanced.append(completion)
            if completion.finish_reason:
                self.remove(completion)
            else:
                seat.decoding, seat.draft = (
                    True,
                    Draft(tuple(result.next_draft.tokens), tuple(result.next_draft.parents)),
                )
                verdict.slots.append(seat.slot)
                verdict.nodes.append(node)
        return advanced

    def _plan_decode(self, seat: _Seat) -> None:
        completion, capacity = seat.completion, self._capacity
        size = min(capacity.draft_size, completion.tokens_left - 1)  # a step gives one token more than it accepts
        if capacity.shard_drafts:
            seat.draft = seat.draft.first(size)
        elif size:
            seat.draft = Draft.chain(completion.ngrams.guess(completion.tokens, size))
        missing = self._pages_for(len(completion.tokens) + len(seat.draft.tokens)) - len(seat.pages)
        while missing > self.pages.free:
            if self._preempt_youngest() is completion:
                return
        seat.pages += self.pages.take(max(missing, 0))
        row = self._add_row(seat)
        if capacity.shard_drafts or not seat.draft.tokens:
            row.own_draft = len(seat.draft.tokens)
        else:
            row.draft.CopyFrom(pb.Draft(tokens=seat.draft.tokens, parents=seat.draft.parents))

    def _preempt_youngest(self) -> Completion:
        """It prefills its tokens again later. The noise is keyed by position, so it goes on as it would have."""
        youngest = next(reversed(self._seats))
        self.remove(youngest)
        self._waiting.appendleft(youngest)
        return youngest

    def _admit(self) -> None:
        while self._waiting and self.slots.free:
            completion = self._waiting[0]
            needed = self._pages_for(len(completion.tokens))
            if needed + len(self._seats) > self.pages.free:  # those who are running keep a page each to grow into
                return
            seat = _Seat(self._waiting.popleft(), self.slots.take(1)[0], self.pages.take(needed))
            self._seats[completion], request = seat, completion.request
            self._next.admissions.add(
                slot=seat.slot,
                temperature=request.temperature,
                top_k=request.top_k,
                top_p=request.top_p,
                seed=completion.seed,
            )

    def _plan_chunk(self, seat: _Seat, size: int) -> None:
        tokens, chunk = seat.completion.tokens, self._add_row(seat).chunk
        chunk.tokens.extend(tokens[seat.prefilled : seat.prefilled + size])
        seat.prefilled += size
        if seat.prompt_left:
            chunk.next_token = tokens[seat.prefilled]
        if (
            self._capacity.draft_size and not self._capacity.shard_drafts
        ):  # a long prompt at once would stall the router
            seat.completion.ngrams.extend(tokens, seat.prefilled)

    def _add_row(self, seat: _Seat) -> pb.Row:
        row: pb.Row = self._next.rows.add(slot=seat.slot, new_pages=seat.pages[seat.pages_sent :])
        if self._capacity.shard_drafts and seat.completion.tokens_left > 2:
            row.next_draft_depth = self._capacity.draft_size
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
