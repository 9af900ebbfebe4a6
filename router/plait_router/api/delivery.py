"""Runs one generation for one client, for as long as that client listens."""

import asyncio
from collections.abc import AsyncIterator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from plait_router.api.replies import Reply
from plait_router.api.wire import json_response
from plait_router.generation import EngineFailed, Generation, Generator, Request, Update

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
)


class GenerationResponse(Response):
    """Submits its request only once it is being sent, so that one `finally` covers the generation's whole life."""

    def __init__(self, generator: Generator, request: Request, reply: Reply) -> None:
        super().__init__()
        self._generator = generator
        self._request = request
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # No header is out yet, so a refusal here still gets its own status.
        generation = self._generator.submit(self._request)
        sending = asyncio.create_task(
            self._stream(generation, send) if self._reply.streamed else self._answer(generation, scope, receive, send)
        )
        # Waiting for a failed write instead would miss a client that leaves while it is queued or in prefill.
        leaving = asyncio.create_task(_disconnect(receive))
        try:
            await asyncio.wait((sending, leaving), return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            generation.cancel()
            sending.cancel()
            leaving.cancel()

    async def _answer(self, generation: Generation, scope: Scope, receive: Receive, send: Send) -> None:
        text: list[str] = []
        token_ids: list[int] = []
        async for update in _to_the_end(generation):
            text.append(update.text)
            token_ids.extend(update.token_ids)
        whole = Update("".join(text), tuple(token_ids), update.finish_reason, update.usage)
        await json_response(self._reply.whole(whole))(scope, receive, send)

    async def _stream(self, generation: Generation, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        ending = b""
        try:
            async for update in _to_the_end(generation):
                if update.finish_reason is not None:
                    ending = self._reply.events(update)
                elif update.token_ids or update.text:
                    await send({"type": "http.response.body", "body": self._reply.events(update), "more_body": True})
        except EngineFailed as failure:
            ending = self._reply.failure_events(failure)
        await send({"type": "http.response.body", "body": ending})


async def _to_the_end(generation: Generation) -> AsyncIterator[Update]:
    """The updates, of which the last is sure to have a finish reason."""
    async for update in generation:
        yield update
        if update.finish_reason is not None:
            return
    raise EngineFailed("the engine dropped the request before its end")


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
