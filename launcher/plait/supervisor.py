"""Runs the router in this process and the shards as its children, until a signal comes or a part fails."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Awaitable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import uvicorn
import uvloop
from fastapi import FastAPI

from plait.errors import Fatal
from plait.processes import start_shards
from plait_router.api.app import create_app
from plait_router.api.settings import ApiSettings
from plait_router.engine import Engine
from plait_router.shards import ShardError, Shards
from plait_router.startup import LimitsError, RouterSettings, start_engine
from plait_router.text.tokenizer_files import TokenizerError, load_tokenizer
from plait_server.settings import ShardSettings

log = logging.getLogger(__name__)
T = TypeVar("T")


def bind(hostname: str, port: int) -> socket.socket:
    """Take the port before the slow work. Connections are refused until the server is ready."""
    with _listening(hostname, port):
        family, kind, protocol, _, address = socket.getaddrinfo(hostname, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        return listener


@contextlib.contextmanager
def _listening(hostname: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise Fatal(
            f"cannot listen on {hostname}, port {port}: {cause}; choose another --port or --hostname"
        ) from error


@dataclass(frozen=True)
class Plan:
    shards: ShardSettings
    router: RouterSettings
    api: ApiSettings
    threads: int | None
    tokenizer_config: Path | None
    chat_template: str | None
    drain_seconds: float


def run(listener: socket.socket, plan: Plan) -> None:
    try:
        with contextlib.suppress(asyncio.CancelledError):  # by a signal
            uvloop.run(_supervise(listener, plan))
    except (LimitsError, ShardError, TokenizerError) as error:
        raise Fatal(error) from error


async def _supervise(listener: socket.socket, plan: Plan) -> None:
    task, loop = asyncio.current_task(), asyncio.get_running_loop()
    assert task is not None

    def stop() -> None:
        if not task.cancelling():
            task.cancel()

    def drain() -> None:
        log.info(f"Stopping once the open requests have ended, or in {plan.drain_seconds} s")
        engine.drain()
        loop.call_later(plan.drain_seconds, stop)
        loop.add_signal_handler(signal.SIGTERM, stop)

    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            loop.add_signal_handler(number, stop)
    async with start_shards(plan.shards, plan.threads) as processes, contextlib.AsyncExitStack() as cleanup:
        death = asyncio.ensure_future(processes.watch())
        cleanup.callback(death.cancel)
        tokenizer = load_tokenizer(plan.shards.model, plan.tokenizer_config, plan.chat_template)
        shards = Shards(processes.addresses)
        cleanup.push_async_callback(shards.close)
        engine = await _unless(death, start_engine(shards, plan.router, tokenizer))
        api = replace(plan.api, compute_type=f"{plan.shards.shards}-{(await _unless(death, shards.info())).device}")
        app = create_app(engine, tokenizer, api, engine.metrics)
        loop.add_signal_handler(signal.SIGTERM, drain)
        await _serve_http(listener, api.model_id, engine, app, death)


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are the supervisor's


async def _serve_http(
    listener: socket.socket, model_id: str, engine: Engine, app: FastAPI, death: asyncio.Future[Any]
) -> None:
    hostname, port = listener.getsockname()[:2]
    with _listening(hostname, port):
        listener.listen()
    server = _HttpServer(uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=2))
    serving = asyncio.ensure_future(server.serve([listener]))
    log.info(f"Serving {model_id} at http://{f'[{hostname}]' if ':' in hostname else hostname}:{port}")
    try:
        await _unless(death, engine.run())
    except Exception as error:
        engine.fail(str(error))
        raise
    finally:
        engine.fail(engine.failure or "the server is shutting down")
        server.should_exit = True
        await serving


async def _unless(death: asyncio.Future[Any], work: Awaitable[T]) -> T:
    """The work's result, unless a shard dies first."""
    working = asyncio.ensure_future(work)
    try:
        await asyncio.wait([death, working], return_when=asyncio.FIRST_COMPLETED)
        if working.done() and working.exception():
            await asyncio.wait([death], timeout=0.5)  # a broken connection is seen before the death that explains it
        if death.done():
            death.result()
        return working.result()
    finally:
        working.cancel()
