"""Serves an engine over HTTP, until a signal comes or its shards cannot be restarted."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

import uvloop

from plait.frontend import with_model_info
from plait.serving.adapters import adapter_updates
from plait.serving.http_server import connections_for, serving
from plait.serving.signals import handle_signals
from plait_engine.builder import RunningEngine, start_engine
from plait_engine.config import EngineConfig, ModelFiles
from plait_engine.garbage import settle_memory
from plait_router.api.app import create_app
from plait_router.loop.engine import SHUTTING_DOWN
from plait_router.loop.grpc_executor import Remote
from plait_router.validation.settings import ApiSettings

log = logging.getLogger(__name__)

Stop = Callable[[], None]


def run(server: "Server", listener: socket.socket) -> None:
    with contextlib.suppress(asyncio.CancelledError):  # by a signal
        uvloop.run(server.run(listener))


@dataclass(frozen=True)
class Serving:
    running: RunningEngine
    url: str
    port: int


class Server:
    def __init__(
        self, config: EngineConfig, files: ModelFiles, remote: Remote | None, api: ApiSettings, drain_seconds: float
    ) -> None:
        self._config = config
        self._files = files
        self._remote = remote
        self._api = api
        self._drain_seconds = drain_seconds
        self._connections = connections_for(api)
        self._serving: Serving | None = None  # from the first good start on
        self._draining: asyncio.Task[None] | None = None  # from the first SIGTERM on

    async def run(self, listener: socket.socket) -> None:
        handle_signals(self._on_sigterm)
        async with self.serving(listener) as self._serving:
            settle_memory()
            log.info(f"Serving {self._api.model_id} at {self._serving.url}")
            await self._serving.running.wait_for_failure()

    @contextlib.asynccontextmanager
    async def serving(self, listener: socket.socket) -> AsyncIterator[Serving]:
        async with start_engine(self._config, self._files, self._remote) as running:
            engine = running.engine
            api = with_model_info(self._api, running)
            updates = adapter_updates(self._config, api, running) if self._config.allow_runtime_lora_updating else None
            app = create_app(engine, running.tokenizer, api, engine.metrics, updates)
            async with serving(listener, app, self._connections) as url:
                try:
                    yield Serving(running, url, listener.getsockname()[1])
                finally:
                    engine.fail(SHUTTING_DOWN)  # while the clients can still be told

    def _on_sigterm(self, stop: Stop) -> None:
        if self._serving is None or self._draining:
            stop()
            return
        log.info(f"Stopping once the open requests have ended, or in {self._drain_seconds} s")
        self._serving.running.engine.refuse_new_requests()
        self._draining = asyncio.create_task(self._drain(self._serving, stop))
        asyncio.get_running_loop().call_later(self._drain_seconds, stop)

    async def _drain(self, serving: Serving, stop: Stop) -> None:
        """The engine knows neither of a request that is being prepared nor of an answer that is being sent."""
        await self._connections.wait_for_answers(serving.port)
        serving.running.engine.drain(stop)
