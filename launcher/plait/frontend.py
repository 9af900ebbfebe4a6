"""An engine behind the server's own checks, without HTTP. The Python API and `plait batch` stand on it."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import replace
from typing import Any

from plait.errors import Fatal
from plait_engine.builder import RunningEngine, start_engine
from plait_engine.config import EngineConfig, ModelFiles
from plait_router.api.body import Body
from plait_router.api.preparation import Preparation
from plait_router.api.reply import Job
from plait_router.generation import Update
from plait_router.validation.fields import Fields
from plait_router.validation.served_model import PLACEHOLDER_NAMES, ServedModel, blaming
from plait_router.validation.settings import ApiSettings

MakeJob = Callable[[ServedModel, Fields], Job]


class Frontend:
    """Where the server would refuse a request as one too many, this lets it wait."""

    def __init__(self, running: RunningEngine, settings: ApiSettings) -> None:
        self.running = running
        self.model = ServedModel(running.engine, running.tokenizer, with_model_info(settings, running))
        self.preparation = Preparation(self.model)
        self._checking = asyncio.Semaphore(max(settings.validation_workers, 1))
        self._places = asyncio.Semaphore(running.engine.limits.assured_requests)

    async def prepare(self, make_job: MakeJob, fields: Fields) -> Job:
        """The fields pass through JSON, so they meet the very checks that a body does. Raises `ApiError`."""
        body = Body(bytearray(json.dumps(fields, default=_plain).encode()))
        async with self._checking:
            return await self.preparation.check(body, make_job)

    async def updates(self, job: Job) -> AsyncGenerator[Update, None]:
        """Close this iterator to give the request up."""
        async with self._places:
            generation = self.running.engine.submit(*job.requests)
            try:
                with blaming(job.wanted.field if job.wanted else ""):
                    async for update in generation:
                        yield update
            finally:
                generation.cancel()


@contextlib.asynccontextmanager
async def open_frontend(config: EngineConfig, files: ModelFiles, settings: ApiSettings) -> AsyncIterator[Frontend]:
    config = config.model_copy(update={"allow_runtime_lora_updating": False})  # only HTTP can load adapters
    async with start_engine(config, files) as running:
        frontend = Frontend(running, settings)
        async with frontend.preparation.lifespan(None):
            yield frontend


def with_model_info(settings: ApiSettings, running: RunningEngine) -> ApiSettings:
    info = running.info
    if taken := {*settings.names, *PLACEHOLDER_NAMES} & {*info.adapters}:
        raise Fatal(f"{min(taken)} names both the model and an adapter; rename the adapter")
    return replace(
        settings,
        adapters=tuple(info.adapters),
        adapter_slots=info.adapter_slots,
        compute_type=f"{info.ranks}-{info.device}",
    )


def _plain(value: Any) -> Any:
    """Arrays and their numbers, and the messages that OpenAI's client returns."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "model_dump"):
        return value.model_dump()
    raise TypeError(f"a request cannot hold a {type(value).__name__}; use what JSON can hold")
