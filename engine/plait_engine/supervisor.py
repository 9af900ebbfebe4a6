"""Runs an engine, and restarts its shards when they fail, until that is no use."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import NamedTuple, NoReturn, TypeVar

from plait_engine.config import EngineConfig
from plait_engine.settings import router_settings
from plait_router.adapters.registry import Adapters
from plait_router.loop.engine import SHUTTING_DOWN, Engine
from plait_router.loop.executor import Executor, ShardError
from plait_router.loop.session import LimitsError, Session, log_capacity, log_model, start_session
from plait_router.scheduler.scheduler import Scheduler
from plait_router.scheduler.stats import SchedulerStats
from plait_router.speculation.archive import Archive
from plait_router.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)
T = TypeVar("T")
Watch = Callable[[], Awaitable[NoReturn]]  # raises when it sees a failure

_LONGEST_PAUSE = 8  # seconds between restarts


class Shards(NamedTuple):
    executor: Executor
    watches: tuple[Watch, ...] = ()  # of their processes


class Started(NamedTuple):
    """What the first good start has made. It outlasts every restart."""

    engine: Engine
    tokenizer: Tokenizer | None
    first_session: Session


class Supervisor:
    def __init__(
        self,
        config: EngineConfig,
        open_shards: Callable[[], AbstractAsyncContextManager[Shards]],
        load_tokenizer: Callable[[], Tokenizer | None],
    ) -> None:
        self._config = config
        self._settings = router_settings(config)
        self._open_shards = open_shards
        self._load_tokenizer = load_tokenizer
        self._stats = SchedulerStats()
        self._started: Started | None = None
        self._archive: Archive | None = None  # it outlives the shards

    async def run(self, on_start: Callable[[Started], None]) -> NoReturn:
        """A failure of the first start is not retried."""
        try:
            while True:
                try:
                    await self._run_session(on_start)
                except (ShardError, LimitsError) as error:
                    if self._started is None:
                        raise
                    await self._recover(self._started.engine, str(error))
        finally:
            if self._started:
                self._started.engine.fail(SHUTTING_DOWN)

    async def _run_session(self, on_start: Callable[[Started], None]) -> None:
        async with self._open_shards() as shards:
            if self._started is None:
                self._started, scheduler = await self._start(shards)
                on_start(self._started)
            else:
                scheduler = await self._restart(shards, self._started)
            watch_health = partial(shards.executor.watch, self._config.health_timeout, self._config.step_timeout)
            await _unless(self._started.engine.run(shards.executor, scheduler), *shards.watches, watch_health)

    async def _start(self, shards: Shards) -> tuple[Started, Scheduler]:
        tokenizer = self._load_tokenizer()  # while the shards load
        starting = start_session(shards.executor, self._settings, tokenizer, self._stats)
        session, scheduler = await _unless(starting, *shards.watches)
        self._archive = scheduler.archive
        log_model(session, self._settings, tokenizer)
        log_capacity(session, self._settings)
        adapters = Adapters(session.info.adapters, session.info.adapter_slots)
        engine = Engine(session.limits, tokenizer, session.eos_token_ids, self._stats, adapters)
        return Started(engine, tokenizer, session), scheduler

    async def _restart(self, shards: Shards, started: Started) -> Scheduler:
        starting = start_session(
            shards.executor,
            self._settings,
            started.tokenizer,
            self._stats,
            started.first_session,
            archive=self._archive,
        )
        session, scheduler = await _unless(starting, *shards.watches, self._restart_deadline)
        log_capacity(session, self._settings)
        log.info("The shards are back")
        return scheduler

    async def _restart_deadline(self) -> NoReturn:
        seconds = self._config.restart_timeout
        await asyncio.sleep(seconds)
        raise ShardError(f"the shards were not back within {seconds:g} s, which is --restart-timeout")

    async def _recover(self, engine: Engine, cause: str) -> None:
        failures = engine.interrupt()
        most = self._config.max_restarts
        if failures > most:
            message = f"{cause}; gave up after {most} restarts" if most else cause
            engine.fail(message)
            raise ShardError(message)
        log.warning(f"Restarting the shards: {cause}")
        await asyncio.sleep(min(2 ** max(failures - 1, 0) - 1, _LONGEST_PAUSE))


async def _unless(work: Awaitable[T], *watches: Watch) -> T:
    """The work's result, unless a watch raises first. The first watch explains a failure best."""
    watching = [asyncio.ensure_future(watch()) for watch in watches]
    working = asyncio.ensure_future(work)
    tasks = [*watching, working]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if working.done() and not working.exception():
            return working.result()
        working.cancel()
        if watching:
            await asyncio.wait(watching[:1], timeout=0.5)  # a broken connection is seen before the death behind it
        return next(task for task in tasks if task.done() and not task.cancelled()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
