"""Builds an engine from a config."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from plait_engine.adapter_copies import lasting_adapters
from plait_engine.config import ConfigError, EngineConfig, ModelFiles
from plait_engine.settings import shard_settings
from plait_engine.shards.processes import start_shards
from plait_engine.supervisor import Shards, Started, Supervisor
from plait_proto import shard_pb2 as pb
from plait_router.loop.engine import Engine
from plait_router.loop.executor import ShardError
from plait_router.loop.grpc_executor import GrpcExecutor, Remote
from plait_router.loop.session import LimitsError
from plait_router.text.tokenizer import Tokenizer
from plait_router.text.tokenizer_files import TokenizerError, load_tokenizer

START_ERRORS = ConfigError, LimitsError, ShardError, TokenizerError  # each has a message of one line


@dataclass(frozen=True)
class RunningEngine:
    engine: Engine
    tokenizer: Tokenizer | None
    info: pb.InfoReply
    _supervising: asyncio.Task[NoReturn]

    async def wait_for_failure(self) -> NoReturn:
        """Raise `ShardError` once restarting the shards is no use."""
        await asyncio.shield(self._supervising)


@contextlib.asynccontextmanager
async def start_engine(
    config: EngineConfig, files: ModelFiles, remote: Remote | None = None
) -> AsyncIterator[RunningEngine]:
    """The shards are started here, unless they are `remote`. Leaving fails open requests, and ends those shards."""
    with lasting_adapters(config, files) as files:
        async with _supervised(config, files, remote) as running:
            yield running


@contextlib.asynccontextmanager
async def _supervised(config: EngineConfig, files: ModelFiles, remote: Remote | None) -> AsyncIterator[RunningEngine]:
    supervisor = Supervisor(
        config,
        open_shards=partial(_open_shards, config, files, remote),
        load_tokenizer=partial(
            load_tokenizer, files.tokenizer or files.model, config.tokenizer_config_path, files.chat_template
        ),
    )
    started: asyncio.Future[Started] = asyncio.Future()
    supervising = asyncio.create_task(supervisor.run(started.set_result))
    try:
        either: list[asyncio.Future[Any]] = [started, supervising]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not started.done():
            await supervising
        engine, tokenizer, session = started.result()
        yield RunningEngine(engine, tokenizer, session.info, supervising)
    finally:
        supervising.cancel()
        await asyncio.gather(supervising, return_exceptions=True)


@contextlib.asynccontextmanager
async def _open_shards(config: EngineConfig, files: ModelFiles, remote: Remote | None) -> AsyncIterator[Shards]:
    """Shards of our own are new each time. Remote ones restart themselves when we come back."""
    async with contextlib.AsyncExitStack() as stack:
        if remote:
            shards = Shards(GrpcExecutor(remote.addresses, remote))
        elif config.in_process:
            from plait_engine.in_process import ThreadExecutor  # only this needs torch

            shards = Shards(ThreadExecutor(shard_settings(config, files)))
        else:
            processes = await stack.enter_async_context(start_shards(shard_settings(config, files)))
            shards = Shards(GrpcExecutor(processes.addresses), watches=(processes.watch,))
        stack.push_async_callback(shards.executor.close)
        yield shards
