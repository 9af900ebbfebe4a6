"""Continuous batching. `plan` returns a step and `apply` takes its outcome; neither does any I/O."""

import math
from collections import deque
from typing import NamedTuple

from plait_proto import shard_pb2 as pb
from plait_router.cache.capacity import Capacity
from plait_router.cache.manager import CacheManager
from plait_router.cache.pool import Pool
from plait_router.cache.prefix_cache import Match
from plait_router.cache.waiters import PrefixWaiters
from plait_router.scheduler.lifecycle import Lifecycle
from plait_router.scheduler.running import RunningSequence, StepInFlight
from plait_router.scheduler.sequence import SequenceState, Status
from plait_router.scheduler.stats import Load, SchedulerStats
from plait_router.speculation.acceptance import Draft
from plait_router.speculation.archive import Archive
from plait_router.speculation.forecast import Continuing
from plait_router.speculation.policy import Choice, FixedPolicy, Policy, SharedPolicy, Situation, for_steps_in_flight

# These are read for every row, and an enum's attributes are slow.
_PREFILLING = Status.PREFILLING
_DECODING = Status.DECODING
_NO_DRAFT = Draft()


class _Batch(NamedTuple):
    """The running sequences that a step is to serve."""

    members: list[RunningSequence]  # oldest first
    decoding: list[RunningSequence]  # those of them that are past their prompts, and in no step
    continuing: list[RunningSequence]  # from the step in flight


class Scheduler:
    """Steps are applied in the order planned, and a sequence is in one at a time unless it runs ahead.

    Every sequence must fit in the pages when alone.
    """

    def __init__(
        self,
        capacity: Capacity,
        policy: Policy | SharedPolicy | None = None,
        turn_ends: frozenset[int] = frozenset(),
        stats: SchedulerStats | None = None,
        archive: Archive | None = None,  # an earlier session's
    ) -> None:
        self._capacity = capacity
        self.runs_ahead = capacity.runs_ahead
        self.stats = stats or SchedulerStats()
        self.slots = Pool(capacity.slots)
        self.cache = CacheManager(capacity, turn_ends)
        self._prefix_waiters = PrefixWaiters[SequenceState](capacity, turn_ends)
        self._sequences = Lifecycle()

        policy = policy or FixedPolicy(capacity.draft_size, capacity.shard_drafts)
        most_in_flight = 2 if capacity.runs_ahead else capacity.stages
        self._free_policies = for_steps_in_flight(policy, most_in_flight)  # one for each step that may still be sent
        self._steps: deque[StepInFlight] = deque()
        shares_text = capacity.prefix_cache and policy.uses_ngrams
        self.archive = (archive or Archive()) if shares_text else None
        self._next = pb.StepRequest()  # gathers verdicts, saves and releases between plans

    def add(self, sequence: SequenceState) -> None:
        if self.archive:
            sequence.ngrams.shelf = self.archive.shelf(sequence.salt)
        self._sequences.enqueue(sequence)

    def remove(self, sequence: SequenceState) -> None:
        """Drop a sequence wherever it is. If a step holds it, that row's result is ignored."""
        if running := self._sequences.running.get(sequence):
            self._release(running)
        self._prefix_waiters.forget(sequence)
        self._sequences.remove(sequence)

    def plan(self) -> pb.StepRequest | None:
        """A row for every decoding sequence, and chunks of prompts up to the budget. None if no step can go now."""
        ahead = self.runs_ahead and bool(self._steps)
        if not self._free_policies:
            return None
        batch = self._choose_batch(ahead)
        if ahead and self._steps[0].decodes and not batch.continuing:
            return None  # or the rows that wait for their verdicts would split into two batches that take turns
        choice = self._choose_drafts(batch, ahead)
        if choice is None:
            return None
        step = StepInFlight(self._next, self._capacity, self._free_policies[-1], choice)
        decoding = self._reserve_pages(batch)
        step.add_continuing(self._reserve_pages_ahead(batch, choice))
        for running in decoding:
            step.add_decode(running)
        self._admit_waiting()
        self._chunk_prompts(step)
        return self._dispatch(step, batch) if step.rows else None

    def apply(self, reply: pb.StepReply, seconds: float | None = None) -> list[SequenceState]:
        """Accept the tokens of a step that took this long. Return the sequences that got some.

        Where steps may run ahead, `seconds` is the time since the reply before.
        """
        step = self._steps.popleft()
        number = reply.number
        verdict = self._next.verdicts.add(step=number)
        advanced = []
        all_running = self._sequences.running
        for index, (running, result) in enumerate(zip(step.rows, reply.rows, strict=True)):
            sequence = running.sequence
            if all_running.get(sequence) is not running:
                continue  # it has ended, or was removed or preempted, since the step was planned
            running.in_flight = running.last_step > number
            sampled = result.sampled[:]
            continued = index < step.continuing
            if not continued and result.prompt_logprobs:
                sequence.set_prompt_logprobs(running.table.length, result.prompt_logprobs)
            if sampled:
                draft = _verified(result, len(sampled)) if continued else running.draft
                self._accept_tokens(running, draft, sampled, result, verdict)
                advanced.append(sequence)
            self._advance_cache(running)
            if sampled:
                self._update_status(sequence)
        step.policy.learn(step.choice, seconds if step.as_chosen else None)
        self._free_policies.append(step.policy)
        return advanced

    def load(self) -> Load:
        pages = self.cache.pages
        checkpoints = self.cache.prefix_cache.checkpoints.pool
        page_size = self._capacity.page_size
        return Load(
            waiting=len(self._sequences.queue) + len(self._prefix_waiters),
            running=len(self._sequences.running),
            tokens=(pages.size - pages.available) * page_size,
            max_tokens=pages.size * page_size,
            cached_tokens=pages.idle * page_size,
            checkpoints=checkpoints.size - checkpoints.free,
            page_size=page_size,
            prefix_cache=self._capacity.prefix_cache,
        )

    @property
    def in_flight(self) -> list[SequenceState]:
        """Those that have a row in a step in flight."""
        return [sequence for sequence, running in self._sequences.running.items() if running.in_flight]

    def occupant(self, slot: int) -> SequenceState:
        newest_first = reversed(self._sequences.running.values())
        return next(running.sequence for running in newest_first if running.slot == slot)

    # The steps of `plan`.

    def _choose_batch(self, ahead: bool) -> _Batch:
        """With pipeline stages a step takes only its share of the sequences, so that others can fill the stages."""
        all_running = self._sequences.running.values()
        members = [each for each in all_running if not each.in_flight]
        continuing = [each for each in all_running if each.in_flight and _can_continue(each)] if ahead else []
        decoding = [each for each in members if each.sequence.status is _DECODING]
        all_decoding = len(all_running) - len(self._sequences.prefilling)
        share = math.ceil(all_decoding / self._capacity.stages)
        if len(decoding) <= share:
            return _Batch(members, decoding, continuing)
        decoding.sort(key=lambda each: each.last_step)
        left_out = set(decoding[share:])
        return _Batch([each for each in members if each not in left_out], decoding[:share], continuing)

    def _choose_drafts(self, batch: _Batch, ahead: bool) -> Choice | None:
        """Give each decoding sequence its draft. None if the policy waits for the step in flight."""
        may_admit = self.slots.free > 0 and self._sequences.next_admissible() is not None
        situation = Situation(
            with_prompts=may_admit or len(batch.decoding) < len(batch.members),
            ahead=ahead,
            continuing=_describe(batch.continuing) if batch.continuing else Continuing(),
            depth_in_flight=self._steps[0].choice.depth if ahead else 0,
            stages=self._capacity.stages,
        )
        offers = [(each.sequence, each.offer) for each in batch.decoding]
        choice = self._free_policies[-1].decide(offers, situation)
        if choice is None:
            return None
        for running, draft in zip(batch.decoding, choice.drafts, strict=True):
            if running.sequence.restrictions:
                running.draft, running.restrictions = running.sequence.restrictions.apply_to(draft)
            else:
                running.draft = draft
                running.restrictions = ()
        return choice

    def _reserve_pages(self, batch: _Batch) -> list[RunningSequence]:
        """Return the decoding sequences that got theirs. The oldest go first, so none of those is preempted."""
        reserved = []
        for running in batch.members:
            table = running.table
            status = running.sequence.status  # WAITING, if an older one has just preempted it
            if status is _PREFILLING:
                chunk_end = table.length + min(table.longest_chunk, self._capacity.prefill_tokens)
                self._grow_or_preempt(running, len(table.tokens), chunk_end)
            elif status is _DECODING:
                end = len(table.tokens) + len(running.draft.tokens)
                if self._grow_or_preempt(running, end, end):
                    reserved.append(running)
        return reserved

    def _reserve_pages_ahead(self, batch: _Batch, choice: Choice) -> list[tuple[int, RunningSequence]]:
        """Return the continuing sequences that got theirs, each with its place among them.

        The row in flight may be accepted whole. It may also be the last, so the next one preempts nobody.
        """
        reserved = []
        for place, (running, budget) in enumerate(zip(batch.continuing, choice.budgets, strict=True)):
            end = len(running.table.tokens) + running.tokens_in_flight + budget
            if running.sequence.status is _DECODING and self.cache.grow(running.table, end, end):
                reserved.append((place, running))
        return reserved

    def _grow_or_preempt(self, running: RunningSequence, tokens: int, row_end: int) -> bool:
        """Preempt the youngest until there are pages. False if that comes to this sequence itself.

        They prefill again later what the cache has lost. The noise is keyed by position, so they go on unchanged.
        """
        while not self.cache.grow(running.table, tokens, row_end):
            youngest = next(reversed(self._sequences.running.values()))
            self._release(youngest)
            self._sequences.preempt(youngest.sequence)
            self.stats.preemptions += 1
            if youngest is running:
                return False
        return True

    def _admit_waiting(self) -> None:
        while sequence := self._sequences.next_admissible():
            # No cache keeps logits, so a prompt whose logprobs are wanted runs in full.
            reuse = not sequence.scores_prompt
            match = self.cache.prefix_cache.find(sequence.tokens, sequence.salt, reuse=reuse)
            if reuse and self._try_wait_for_prefix(sequence, match):
                self._sequences.wait_for_prefix(sequence)
            elif running := self._try_admit(sequence, match):
                self._sequences.start_prefilling(running)
            else:
                self._sequences.wait_for_room(sequence)

    def _try_wait_for_prefix(self, sequence: SequenceState, match: Match) -> bool:
        prefilling = (running.table for running in self._sequences.prefilling.values())
        return self._prefix_waiters.try_wait(
            sequence, sequence.tokens, sequence.salt, cached=match.length, prefilling=prefilling
        )

    def _try_admit(self, sequence: SequenceState, match: Match) -> RunningSequence | None:
        if not self.slots.free:
            return None
        spare = len(self._sequences.running)  # a page for each to grow into
        table = self.cache.allocate(sequence.tokens, sequence.salt, match, self._next, spare=spare)
        if table is None:
            return None
        slot = self.slots.take()
        checkpoint = match.checkpoint.number if match.checkpoint else None
        self._next.admissions.append(sequence.admit(slot, match.length, checkpoint))
        return RunningSequence(sequence, slot, table)

    def _chunk_prompts(self, step: StepInFlight) -> None:
        prompts = [each for each in self._sequences.prefilling.values() if not each.in_flight]
        if not prompts:
            return
        sizes = share_budget([each.table.longest_chunk for each in prompts], self._capacity.prefill_tokens)
        for running, size in zip(prompts, sizes, strict=True):
            if size:
                step.add_chunk(running, size)

    def _dispatch(self, step: StepInFlight, batch: _Batch) -> pb.StepRequest:
        drafts = [running.draft for running in batch.decoding]
        step.as_chosen = step.rows == batch.continuing + batch.decoding and drafts == step.choice.drafts
        self.stats.steps[self.runs_ahead and bool(self._steps)] += 1
        self._free_policies.pop()
        self._steps.append(step)
        request = self._next
        self._next = pb.StepRequest(number=request.number + 1)
        return request

    # The steps of `apply`.

    def _accept_tokens(
        self, running: RunningSequence, draft: Draft, sampled: list[int], result: pb.RowResult, verdict: pb.Verdict
    ) -> None:
        node = running.sequence.accept(draft, sampled, result.output_logprobs)
        if not running.in_flight:  # otherwise the shard has already gone on from this sample
            verdict.slots.append(running.slot)
            verdict.nodes.append(node)
        if self._capacity.stages > 1:
            verdict.tokens.append(sampled[node])
        if draft.tokens:
            self.stats.count_draft(draft, node)
        if self._capacity.shard_drafts:
            running.offer = _offered(result)

    def _advance_cache(self, running: RunningSequence) -> None:
        sequence = running.sequence
        table = running.table
        # The last sample has not run yet.
        length = len(sequence.tokens) - 1 if sequence.status is _DECODING else table.chunk_end
        at_end = sequence.has_ended or length == len(sequence.request.prompt)
        reached_cut = self.cache.advance(table, length, running.slot, self._next, at_end=at_end)
        if reached_cut:
            self._sequences.stop_waiting_for_prefix(self._prefix_waiters.wake(table))

    def _update_status(self, sequence: SequenceState) -> None:
        """Of a sequence that has sampled."""
        if sequence.status is _PREFILLING:
            self._sequences.start_decoding(sequence)
        if sequence.has_ended:
            self.remove(sequence)
            if sequence.ngrams.shelf:
                sequence.ngrams.shelf.add(sequence.new_text)

    def _release(self, running: RunningSequence) -> None:
        self._sequences.stop_waiting_for_prefix(self._prefix_waiters.wake_all(running.table))
        self.cache.free(running.table)
        self.slots.give_back(running.slot)
        self._next.released_slots.append(running.slot)


def _can_continue(running: RunningSequence) -> bool:
    """From its row in flight. The end of a prompt cannot, as its state may have to be saved first."""
    sequence = running.sequence
    return 0 < running.tokens_in_flight < sequence.tokens_left and not sequence.awaits_verdicts


def _describe(continuing: list[RunningSequence]) -> Continuing:
    """A row leaves one token over even if all its guesses are accepted, so that the next can continue too."""
    return Continuing(
        sequences=[each.sequence for each in continuing],
        in_flight=[each.tokens_in_flight for each in continuing],
        limits=[max(each.sequence.tokens_left - each.tokens_in_flight - 2, 0) for each in continuing],
        offers=[each.offer for each in continuing],
    )


def _verified(result: pb.RowResult, samples: int) -> Draft:
    if samples == 1:
        return _NO_DRAFT
    verified = result.verified
    return Draft(tuple(verified.tokens[:]), tuple(verified.parents[:]))


def _offered(result: pb.RowResult) -> Draft:
    if not result.HasField("next_draft"):
        return _NO_DRAFT
    offer = result.next_draft
    return Draft(tuple(offer.tokens), tuple(offer.parents), tuple(offer.chances))


def share_budget(prompts: list[int], budget: int) -> list[int]:
    """Chunk sizes for prompts with this many tokens left, oldest first.

    The oldest gets half the budget, so it cannot starve. The rest goes to the shortest, so they never wait for it.
    """
    sizes = [0] * len(prompts)
    if prompts:
        sizes[0] = min(prompts[0], (budget + 1) // 2)
        budget -= sizes[0]
    shortest_first = sorted(range(len(prompts)), key=prompts.__getitem__)
    for index in shortest_first:
        more = min(prompts[index] - sizes[index], budget)
        sizes[index] += more
        budget -= more
    return sizes
