"""The loop of plan, run, apply, and the hand-over of tokens to the HTTP routes."""

import asyncio
import time
from collections.abc import AsyncIterator

from plait_router.completion import Completion
from plait_router.generation import EngineFailed, Generation, Limits, Overloaded, Request, Update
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
        max_concurrent_requests: int,
    ) -> None:
        self.limits = limits
        self.failure: str | None = None
        self._shards, self._scheduler = shards, scheduler
        self._tokenizer, self._eos_token_ids = tokenizer, eos_token_ids
        self._max_concurrent_requests = max_concurrent_requests
        self._news: dict[Completion, asyncio.Event] = {}  # of every unfinished request
        self._work = asyncio.Event()

    def submit(self, request: Request) -> Generation:
        if self.failure:
            raise EngineFailed(self.failure)
        if len(self._news) >= self._max_concurrent_requests:
            raise Overloaded(
                f"{len(self._news)} requests are in flight, which is the limit; "
                "retry, or raise --max-concurrent-requests"
            )
        completion = Completion(request, Output(request, self._tokenizer, self._eos_token_ids))
        self._news[completion] = asyncio.Event()
        self._scheduler.add(completion)
        self._work.set()
        return _Generation(self, completion, self._news[completion])

    def cancel(self, completion: Completion) -> None:
        if self._news.pop(completion, None):
            self._scheduler.remove(completion)

    async def healthy(self) -> bool:
        return self.failure is None and await self._shards.healthy()

    async def run(self) -> None:
        """Runs until it is cancelled or a shard fails. Routes wake only after the next step has been sent."""
        while True:
            step = self._scheduler.plan()
            if step is None:
                self._work.clear()
                await self._work.wait()
                continue
            sent = time.perf_counter()
            reply = await self._shards.step(step)
            for completion in self._scheduler.apply(reply, time.perf_counter() - sent):
                self._news[completion].set()
                if completion.finish_reason:
                    del self._news[completion]

    def fail(self, reason: str) -> None:
        """End every request, now and from now on, with this error."""
        self.failure = reason
        for news in self._news.values():
            news.set()


class _Generation:
    """Tokens wait in the completion until the route asks, so a slow client gets larger updates, not a longer queue."""

    def __init__(self, engine: Engine, completion: Completion, news: asyncio.Event) -> None:
        self._engine, self._completion, self._news = engine, completion, news

    async def __aiter__(self) -> AsyncIterator[Update]:
        while True:
            await self._news.wait()
            self._news.clear()
            if self._engine.failure and not self._completion.finish_reason:
                raise EngineFailed(self._engine.failure)
            update = self._completion.take_update()
            yield update
            if update.finish_reason:
                return

    def cancel(self) -> None:
        self._engine.cancel(self._completion)
