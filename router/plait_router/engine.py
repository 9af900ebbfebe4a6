"""The loop of plan, run, apply, and the hand-over of tokens to the HTTP routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence

from plait_router.completion import Completion
from plait_router.generation import EngineFailed, Generation, Limits, Overloaded, Request, Update
from plait_router.metrics import Metrics
from plait_router.scheduler import Scheduler
from plait_router.shards import Shards
from plait_router.text.output import Output
from plait_router.text.tokenizer import Tokenizer


class Engine:
    def __init__(
        self,
        shards: Shards,
        scheduler: Scheduler,
        limits: Limits,
        tokenizer: Tokenizer | None,
        eos_token_ids: frozenset[int],
    ) -> None:
        self.limits, self.eos_token_ids = limits, eos_token_ids
        self.failure: str | None = None
        self.metrics = Metrics(scheduler.load)
        self._shards, self._scheduler, self._tokenizer = shards, scheduler, tokenizer
        self._draining = False
        self._open: set[_Generation] = set()  # each has an unfinished completion
        self._owners: dict[Completion, _Generation] = {}  # of every unfinished one
        self._work = asyncio.Event()

    def submit(self, *requests: Request) -> Generation:
        if self.failure or self._draining:
            raise EngineFailed(self.failure or "the server is shutting down")
        if len(self._open) >= self.limits.max_concurrent_requests:
            raise Overloaded(
                f"{len(self._open)} requests are in flight, which is the limit; "
                "retry, or raise --max-concurrent-requests"
            )
        completions = [Completion(each, Output(each, self._tokenizer, self.eos_token_ids)) for each in requests]
        generation = _Generation(completions, self._close)
        self._open.add(generation)
        for completion in completions:
            self._owners[completion] = generation
            self._scheduler.add(completion)
        self._work.set()
        return generation

    async def healthy(self) -> bool:
        return self.failure is None and not self._draining and await self._shards.healthy()

    async def run(self) -> None:
        """Runs until it is cancelled, is drained or a shard fails. Routes wake only after the next step is sent."""
        while self._open or not self._draining:
            step = self._scheduler.plan()
            if step is None:
                self._work.clear()
                await self._work.wait()
                continue
            sent = time.perf_counter()
            for admission in step.admissions:
                completion = self._scheduler.occupant(admission.slot)
                self._owners[completion].started.setdefault(completion, sent)
            reply = await self._shards.step(step)
            answered = time.perf_counter()
            for completion in self._scheduler.apply(reply, answered - sent):
                self._report(completion)
            self.metrics.count_step(step, answered - sent, time.perf_counter() - answered)

    def drain(self) -> None:
        """Refuse new requests, and let `run` return once the open ones have ended."""
        self._draining = True
        self._work.set()

    def fail(self, reason: str) -> None:
        """End every request, now and from now on, with this error."""
        self.failure = reason
        for generation in self._open:
            generation.fail(EngineFailed(reason))

    def _report(self, completion: Completion) -> None:
        generation = self._owners[completion]
        generation.wake(completion)
        if completion.has_ended:
            del self._owners[completion]
            generation.unfinished.remove(completion)
            if not generation.unfinished:
                self._open.remove(generation)

    def _close(self, generation: "_Generation") -> None:
        self._open.discard(generation)
        while generation.unfinished:
            completion = generation.unfinished.pop()
            del self._owners[completion]
            self._scheduler.remove(completion)


class _Generation:
    """Tokens wait in a completion until the route asks, so a slow client gets larger updates, not a longer queue."""

    def __init__(self, completions: Sequence[Completion], close: Callable[["_Generation"], None]) -> None:
        self.unfinished = set(completions)
        self.started: dict[Completion, float] = {}
        self._indices = {completion: index for index, completion in enumerate(completions)}
        self._close, self._submitted = close, time.perf_counter()
        self._advanced: dict[Completion, None] = {}  # in order
        self._news = asyncio.Event()
        self._failure: EngineFailed | None = None

    def wake(self, completion: Completion) -> None:
        self._advanced[completion] = None
        self._news.set()

    def fail(self, failure: EngineFailed) -> None:
        self._failure = failure
        self._news.set()

    async def __aiter__(self) -> AsyncIterator[Update]:
        while self._advanced or self.unfinished:
            if self._failure:
                raise self._failure
            if not self._advanced:
                self._news.clear()
                await self._news.wait()
                continue
            del self._advanced[completion := next(iter(self._advanced))]
            if completion.error:
                raise completion.error
            yield completion.take_update(self._indices[completion], self.started[completion] - self._submitted)

    def cancel(self) -> None:
        self._close(self)
