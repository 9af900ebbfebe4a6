"""From a request's body to what its route needs, under one deadline and for only as long as the client waits."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from typing import TypeVar

from starlette.requests import Request
from starlette.types import Receive

from plait_router.api.body import INLINE_BYTES, Body, read_body
from plait_router.api.reply import Job
from plait_router.api.workers.pool import Pool
from plait_router.api.workers.tasks import Outcome, Task
from plait_router.generation import Overloaded
from plait_router.validation.errors import ApiError
from plait_router.validation.fields import Fields
from plait_router.validation.served_model import ServedModel

T = TypeVar("T")

_PREPARING_A_PLACE = 2  # requests whose bodies are being read or checked, for each that may run
PREPARING_BYTES = 256 * 2**20  # of their bodies, once there are more than the assured number
# A few bytes in these fields can cost any time, since they are programs or steer one.
_OPEN_ENDED_FIELDS = (
    "chat_template_kwargs",
    "documents",
    "grammar",
    "guided_choice",
    "guided_grammar",
    "guided_json",
    "guided_regex",
    "output_config",
    "output_format",
    "prompt_embeds",
    "response_format",
    "structured_outputs",
    "text",
    "tools",
)


class Preparation:
    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._pool = Pool(model) if model.settings.validation_workers else None
        self._count = 0
        self._bytes = 0

    @contextlib.asynccontextmanager
    async def lifespan(self, app: object) -> AsyncIterator[None]:
        if self._pool and self._model.tokenizer:  # requests of token ids seldom need a worker
            self._pool.start()
        try:
            yield
        finally:
            if self._pool:
                await self._pool.close()

    async def run(self, http: Request, work: Callable[[ServedModel, Fields], T]) -> T:
        """The result of `work` on the body's fields. If that is a job, its requests have their grammar."""
        settings = self._model.settings
        size = min(int(http.headers.get("content-length", settings.payload_limit)), settings.payload_limit)
        self._check_room(size)
        self._count += 1
        self._bytes += size
        try:
            body = await read_body(http, settings.payload_limit, settings.client_seconds)
            self._bytes += len(body.raw) - size
            size = len(body.raw)
            return await self.check(body, work, http.receive)
        finally:
            self._count -= 1
            self._bytes -= size

    async def run_again(self, http: Request, body: Body, work: Callable[[ServedModel, Fields], T]) -> T:
        """Like `run`, for a body that the router has made from the request's own."""
        self._check_room(len(body.raw))
        self._count += 1
        self._bytes += len(body.raw)
        try:
            return await self.check(body, work, http.receive)
        finally:
            self._count -= 1
            self._bytes -= len(body.raw)

    def _check_room(self, size: int) -> None:
        limits = self._model.limits
        if self._count >= _PREPARING_A_PLACE * limits.max_concurrent_requests:
            raise Overloaded(self._count)
        if self._count >= _PREPARING_A_PLACE * limits.assured_requests and self._bytes + size > PREPARING_BYTES:
            raise Overloaded(self._count, f"and their bodies hold the {PREPARING_BYTES // 2**20} MiB that they may")

    async def check(self, body: Body, work: Callable[[ServedModel, Fields], T], receive: Receive | None = None) -> T:
        """Like `run`, for a body that is at hand. `receive` tells when its client leaves."""
        if (fields := _plain_fields(body)) is not None:
            return await self._with_grammar(Outcome(work(self._model, fields)))
        checking = self._in_time(Task(work, body, dict(self._model.adapters)))
        return await (_unless_client_leaves(checking, receive) if receive else checking)

    async def _in_time(self, task: Task[T]) -> T:
        """The time runs from when the task has its turn."""
        seconds = self._model.settings.validation_seconds
        deadline = asyncio.timeout(None)

        def start_clock() -> None:
            deadline.reschedule(asyncio.get_running_loop().time() + seconds)

        try:
            async with deadline:
                if self._pool:
                    return await self._with_grammar(await self._pool.run(task, start_clock))
                start_clock()
                return await self._with_grammar(Outcome(await asyncio.to_thread(task.run, self._model)))
        except TimeoutError:
            message = f"checking the request took over {seconds:g} s; make it simpler or raise --validation-timeout"
            raise ApiError(message, code="request_too_costly") from None

    async def _with_grammar(self, outcome: Outcome[T]) -> T:
        """A compiled grammar cannot leave its process, so the router repeats what the worker has shown to be cheap."""
        job = outcome.result
        if not isinstance(job, Job) or not job.wanted:
            return job
        matcher = await self._model.compile(job.wanted, outcome.compile_seconds)
        grammar = matcher.shared_by(len(job.requests))
        return replace(job, requests=[replace(request, grammar=grammar) for request in job.requests])


def _plain_fields(body: Body) -> Fields | None:
    """The fields of a body that is sure to cost less than the trip to a worker."""
    if body.gzipped or len(body.raw) > INLINE_BYTES:
        return None
    fields = body.fields(INLINE_BYTES)
    levels = [each for each in (fields, fields.get("parameters")) if isinstance(each, dict)]
    is_open_ended = any(level.get(name) is not None for level in levels for name in _OPEN_ENDED_FIELDS)
    return None if is_open_ended else fields


async def _unless_client_leaves(work: Awaitable[T], receive: Receive) -> T:
    working = asyncio.ensure_future(work)
    leaving = asyncio.create_task(disconnect(receive))
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ApiError("the client left while its request was being checked", code="disconnected")
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


async def disconnect(receive: Receive) -> None:
    """Returns when the client has left."""
    while (await receive())["type"] != "http.disconnect":
        pass
