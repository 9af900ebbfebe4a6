"""Loads and unloads adapters while requests run."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path

from plait_router.adapters.registry import Version
from plait_router.adapters.snapshot import Snapshot
from plait_router.generation import EngineFailed
from plait_router.loop.engine import SHUTTING_DOWN, Engine
from plait_router.loop.executor import Executor, ShardError
from plait_router.validation.errors import ApiError

log = logging.getLogger(__name__)

Fetch = Callable[[str, str], Sequence[Path]]  # the files of a name at a place. It may block, and raises `BadAdapter`.

_RESTARTING = "the shards are restarting, so the adapter is not loaded; retry"


class BadAdapter(ApiError):
    def __init__(self, cause: str) -> None:
        super().__init__(cause, "lora_path", code="invalid_adapter")


class AdapterUpdates:
    def __init__(self, engine: Engine, fetch: Fetch) -> None:
        self.loaded: Mapping[str, int] = engine.adapters.numbers
        self._engine = engine
        self._adapters = engine.adapters
        self._fetch = fetch
        self._busy: dict[str, asyncio.Event] = {}  # names that are being changed
        self._sending = asyncio.Lock()  # a shard has few threads, and one must be left for its health checks
        self._retiring: set[asyncio.Task[None]] = set()

    async def load(self, name: str, place: str, *, in_place: bool = False) -> None:
        """`in_place` replaces an adapter of that name. Its open requests end on the old weights."""
        async with self._alone_with(name):
            if self._engine.draining:
                raise EngineFailed(SHUTTING_DOWN)
            if name in self._adapters.numbers and not in_place:
                message = f"the adapter {name!r} has already been loaded; to replace it, set load_inplace to true"
                raise ApiError(message, "lora_name", code="adapter_exists")
            await self._wait_for_borrowed_slots(name)
            version = self._adapters.reserve(name)
            try:
                version.snapshot = await self._take_snapshot(name, place)
                await self._send(version)
            except BaseException:
                self._adapters.abandon(version)
                raise
            if replaced := self._adapters.publish(version):
                self._forget_when_gone(replaced)
        log.info(f"Loaded the adapter {name!r} from {place!r}")

    async def unload(self, name: str) -> None:
        """New requests are refused at once. This returns when the queued and running ones have ended."""
        async with self._alone_with(name):
            if name not in self._adapters.numbers:
                raise ApiError(f"the adapter {name!r} cannot be found", "lora_name", status=404, code="model_not_found")
            version = self._adapters.retire(name)
        await asyncio.shield(self._forget_when_gone(version))
        log.info(f"Unloaded the adapter {name!r}")

    @contextlib.asynccontextmanager
    async def _alone_with(self, name: str) -> AsyncIterator[None]:
        while other := self._busy.get(name):
            await other.wait()
        self._busy[name] = asyncio.Event()
        try:
            yield
        finally:
            self._busy.pop(name).set()

    async def _wait_for_borrowed_slots(self, name: str) -> None:
        """A name that is being replaced may hold two slots until that load ends."""
        while not self._adapters.has_slot_for(name) and (replaced := self._busy.keys() & self.loaded.keys()):
            await self._busy[replaced.pop()].wait()

    async def _take_snapshot(self, name: str, place: str) -> Snapshot:
        """A download would hold a thread of the loop's pool, which replies need and for which an exit waits."""
        snapshot: Future[Snapshot] = Future()
        snapshot.set_running_or_notify_cancel()

        def take() -> None:
            try:
                snapshot.set_result(Snapshot(place, self._fetch(name, place)))
            except OSError as error:
                snapshot.set_exception(BadAdapter(f"its files cannot be copied: {error}"))
            except Exception as error:
                snapshot.set_exception(error)

        threading.Thread(target=take, name="adapter", daemon=True).start()
        return await asyncio.wrap_future(snapshot)

    async def _send(self, version: Version) -> None:
        """When this returns, every running shard has it. If one refuses it, none keeps it."""
        async with self._sending:
            shards = self._engine.executor
            if shards is None:
                raise EngineFailed(_RESTARTING)
            try:
                refusal = await shards.load_adapter(version.parts)
            except ShardError as error:
                await _forget(shards, version)
                raise EngineFailed(f"the adapter is not loaded: {error}; retry") from error
            if refusal:
                await _forget(shards, version)
                raise BadAdapter(refusal)
            if self._engine.executor is not shards:
                raise EngineFailed(_RESTARTING)

    def _forget_when_gone(self, version: Version) -> asyncio.Task[None]:
        async def forget() -> None:
            await version.gone.wait()
            if shards := self._engine.executor:
                await _forget(shards, version)

        task = asyncio.create_task(forget())
        self._retiring.add(task)
        task.add_done_callback(self._retiring.discard)
        return task


async def _forget(shards: Executor, version: Version) -> None:
    with contextlib.suppress(ShardError):  # new shards never get it
        await shards.unload_adapter(version.number)
