"""The engine: it takes requests, runs the step loop for them, and outlasts the shards' failures."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from plait_router.adapters.registry import Adapters, Version
from plait_router.generation import EngineFailed, Generation, Limits, Overloaded, Request, RequestFailed
from plait_router.loop.executor import Executor, ShardError
from plait_router.loop.pacing import Pacer
from plait_router.loop.recovery import Recovery
from plait_router.loop.steps import SentStep, StepLoop
from plait_router.loop.stream import UpdateStream
from plait_router.metrics import Metrics
from plait_router.scheduler.lifecycle import unschedule
from plait_router.scheduler.scheduler import Scheduler
from plait_router.scheduler.sequence import SequenceState
from plait_router.scheduler.stats import Load, SchedulerStats
from plait_router.text.output import Output
from plait_router.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

SHUTTING_DOWN = "the server is shutting down"
QUEUE_BYTES = 512 * 2**20


class Engine:
    """Sequences hold all their tokens, so new shards go on where the old ones stopped."""

    def __init__(
        self,
        limits: Limits,
        tokenizer: Tokenizer | None,
        eos_token_ids: frozenset[int],
        stats: SchedulerStats,
        adapters: Adapters | None = None,
    ) -> None:
        self.adapters = adapters or Adapters()
        self.limits = limits
        self.eos_token_ids = eos_token_ids
        self.metrics = Metrics(self._load, stats)
        self._tokenizer = tokenizer
        self._recovery = Recovery()
        self._pacer = Pacer(self._wake)
        self._work = asyncio.Event()

        self._loop: StepLoop | None = None  # while the shards are up
        self._up_since = 0.0
        self._failure: str | None = None
        self._refusing = False
        self._on_drained: Callable[[], None] | None = None

        self._open: dict[UpdateStream, int] = {}  # each has an unfinished sequence, and holds so many bytes
        self._open_bytes = 0
        self._streams: dict[SequenceState, UpdateStream] = {}  # of every unfinished sequence, oldest first
        self._unscheduled: dict[SequenceState, None] = {}  # those that the scheduler does not have yet
        self._adapter_of: dict[UpdateStream, Version] = {}  # of the open ones that name one

    @property
    def draining(self) -> bool:
        return self._refusing

    @property
    def executor(self) -> Executor | None:
        """While the shards are up."""
        return self._loop.executor if self._loop else None

    def check_room(self) -> None:
        """Raise if a new request should not even be prepared."""
        self._check_room(stopping=self._refusing)

    def submit(self, *requests: Request) -> Generation:
        """The requests are one client's, and have the same adapter."""
        self._check_room(stopping=self._on_drained is not None)
        adapter = self.adapters.current(requests[0].adapter_name) if requests[0].adapter_name else None
        if adapter and adapter.number != requests[0].adapter:
            requests = tuple(replace(each, adapter=adapter.number) for each in requests)
        sequences = [SequenceState(each, Output(each, self._tokenizer, self.eos_token_ids)) for each in requests]
        stream = UpdateStream(sequences, self._close)
        self._open[stream] = _estimate_bytes(requests)
        self._open_bytes += self._open[stream]
        self._streams |= dict.fromkeys(sequences, stream)
        self._unscheduled |= dict.fromkeys(sequences)
        if adapter:
            self.adapters.acquire(adapter)
            self._adapter_of[stream] = adapter
        self._work.set()
        return stream

    async def healthy(self) -> bool:
        if self._failure or self.draining or not self._loop:
            return False
        return await self._loop.executor.healthy()

    async def run(self, executor: Executor, scheduler: Scheduler) -> None:
        """Runs until it is cancelled or a shard fails. Readers wake only after the next step is sent."""
        await self._restore_adapters(executor)
        loop = StepLoop(scheduler, executor)
        self._loop = loop
        self._up_since = time.monotonic()
        if self._recovery.failed_alone:
            await self._probe_shards(loop, self._recovery.failed_alone)
        while True:
            self._feed(scheduler)
            if step := await loop.send_next():
                self._note_admissions(step)
            elif loop.in_flight:
                await self._pacer.release()
                await self._finish_step(loop)
            else:
                self._work.clear()
                await self._work.wait()
                loop.end_pause()

    def interrupt(self) -> int:
        """The shards have failed, or did not start. Return how often they have in a row."""
        loop = self._loop
        self._loop = None
        self._pacer.wake_all()
        unschedule(self._streams)
        self._unscheduled = dict.fromkeys(self._streams)
        failed_step = loop.in_flight[0].request if loop and loop.in_flight else None
        self.metrics.count_failure(failed_step)
        if loop:
            suspects = [each for each in loop.scheduler.in_flight if each in self._streams]
            self._recovery.record_failure(suspects, served_seconds=time.monotonic() - self._up_since)
        else:
            self._recovery.record_failure([], served_seconds=0)
        return self._recovery.failures

    def refuse_new_requests(self) -> None:
        """One that has passed `check_room` may still be submitted."""
        self._refusing = True

    def drain(self, then: Callable[[], None]) -> None:
        """Refuse every submission, and call `then` once the open requests have ended."""
        self.refuse_new_requests()
        self._on_drained = then
        if not self._open:
            then()

    def fail(self, reason: str) -> None:
        """End every request, now and from now on, with this error, unless there was an earlier one."""
        self._failure = self._failure or reason
        self._pacer.wake_all()
        for stream in self._open:
            stream.fail(EngineFailed(self._failure))

    def _check_room(self, *, stopping: bool) -> None:
        if self._failure or stopping:
            raise EngineFailed(self._failure or SHUTTING_DOWN)
        if len(self._open) >= self.limits.max_concurrent_requests:
            raise Overloaded(len(self._open))
        if len(self._open) >= self.limits.assured_requests and self._open_bytes >= QUEUE_BYTES:
            raise Overloaded(len(self._open), f"and hold the {QUEUE_BYTES // 2**20} MiB that the queue may take")

    async def _restore_adapters(self, executor: Executor) -> None:
        """New shards have only the adapters that they start with."""
        for version in self.adapters.versions:
            if version.snapshot and (refusal := await executor.load_adapter(version.parts)):
                raise ShardError(f"the new shards refuse the adapter {version.name!r}: {refusal!r}")

    def _feed(self, scheduler: Scheduler) -> None:
        isolated = self._recovery.isolated
        if isolated is None:
            self._schedule_fairly(scheduler)
        elif isolated in self._unscheduled:
            self._schedule_alone(scheduler, isolated)

    def _schedule_fairly(self, scheduler: Scheduler) -> None:
        """A request with many sequences leaves an eighth of the slots, so that others can start."""
        most = scheduler.slots.size - scheduler.slots.size // 8
        held_back = Counter(self._streams[sequence] for sequence in self._unscheduled)
        for sequence in list(self._unscheduled):
            stream = self._streams[sequence]
            scheduled = len(stream.unfinished) - held_back[stream]
            if scheduled < most and self._has_its_adapter(stream):
                held_back[stream] -= 1
                del self._unscheduled[sequence]
                scheduler.add(sequence)

    def _has_its_adapter(self, stream: UpdateStream) -> bool:
        return stream not in self._adapter_of or self.adapters.may_run(self._adapter_of[stream])

    def _schedule_alone(self, scheduler: Scheduler, sequence: SequenceState) -> None:
        for other in self._streams.keys() - self._unscheduled.keys():
            scheduler.remove(other)
        scheduler.add(sequence)
        self._unscheduled = {other: None for other in self._streams if other is not sequence}

    def _note_admissions(self, step: SentStep) -> None:
        for sequence in step.admitted:
            if stream := self._streams.get(sequence):  # its client may have left while the step was sent
                stream.note_admission(sequence, step.sent_at)

    async def _finish_step(self, loop: StepLoop) -> None:
        step = await loop.finish_oldest()
        self._pacer.waited = step.waited_seconds
        self._recovery.record_progress(step.advanced)
        for sequence in step.advanced:
            self._report(sequence)
        applying_seconds = time.perf_counter() - step.answered_at
        self.metrics.count_step(step.request, step.planning_seconds, step.running_seconds, applying_seconds)

    def _report(self, sequence: SequenceState) -> None:
        """First and last tokens are never held."""
        if sequence.has_ended or sequence.generated == 1:
            self._pacer.discard(sequence)
            self._wake(sequence)
        else:
            self._pacer.hold(sequence)
        if sequence.has_ended:
            stream = self._streams.pop(sequence)
            stream.unfinished.remove(sequence)
            if not stream.unfinished:
                self._close(stream)

    def _wake(self, sequence: SequenceState) -> None:
        self._streams[sequence].wake(sequence)

    def _close(self, stream: UpdateStream) -> None:
        self._open_bytes -= self._open.pop(stream, 0)
        while stream.unfinished:
            sequence = stream.unfinished.pop()
            del self._streams[sequence]
            self._unscheduled.pop(sequence, None)
            self._recovery.forget(sequence)
            self._pacer.discard(sequence)
            if self._loop:
                self._loop.scheduler.remove(sequence)
        if adapter := self._adapter_of.pop(stream, None):
            self.adapters.release(adapter)
            self._work.set()  # others may have waited for its slot
        if self._on_drained and not self._open:
            self._on_drained()

    async def _probe_shards(self, loop: StepLoop, suspect: SequenceState) -> None:
        """Blame a request only if the shards can run a trivial one."""
        probe = Request((0,), min(2, self.limits.max_total_tokens - 1))
        loop.scheduler.add(SequenceState(probe, Output(probe, None, frozenset())))
        loop.end_pause()
        while await loop.step():
            pass
        self._recovery.reset_failures()
        if stream := self._streams.get(suspect):  # its client may have left
            log.warning("Failing a request that has brought the shards down three times")
            stream.fail(RequestFailed("this request made the shards fail three times, the last time alone"))
            self._close(stream)

    def _load(self) -> Load:
        load = self._loop.scheduler.load() if self._loop else Load()
        return load._replace(waiting=load.waiting + len(self._unscheduled))


def _estimate_bytes(requests: Sequence[Request]) -> int:
    """What the router holds for one client's request while it waits. Its choices share their settings."""
    first = requests[0]
    listed_tokens = len(first.logit_bias) + len(first.stop_token_ids) + sum(map(len, first.bad_words))
    listed_tokens += len(first.logprob_token_ids)
    settings = 100 * listed_tokens + 4 * sum(map(len, first.stop)) + len(first.allowed) + len(first.cache_salt)
    grammar = first.grammar.estimated_bytes if first.grammar else 0
    prompts = sum(4096 + 48 * len(request.prompt) for request in requests)  # an int, in a tuple and in a list
    embeddings = {id(request.embeddings): len(request.embeddings) for request in requests}  # choices share theirs
    return settings + grammar + prompts + sum(embeddings.values()) + first.reply_bytes
