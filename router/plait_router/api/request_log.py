"""One line in the log, and a trace, for each request that an API key would guard. Any 404 gets a line too."""

import logging
import re
from collections.abc import Callable
from dataclasses import asdict
from urllib.parse import quote

from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from plait_router.api.access import is_guarded
from plait_router.api.record import Record, record_of

log = logging.getLogger(__name__)

Trace = Callable[[str, Record, Scope], None]

_LONGEST_PATH = 100
_RESPONSE_ID = re.compile(r"(?<=resp_)\w+")  # whoever knows one can read the stored response


class LogRequests:
    def __init__(self, app: ASGIApp, paths: frozenset[str], trace: Trace | None) -> None:
        """`paths` are the routes, with their placeholders."""
        self._app = app
        self._routes = {path: compile_path(path)[0] for path in paths}
        self._trace = trace

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        record = record_of(scope)

        async def noting(message: Message) -> None:
            record.status = message.get("status", record.status)
            await send(message)

        try:
            await self._app(scope, receive, noting)
        except Exception:
            record.status = 500
            raise
        finally:
            if is_guarded(scope) or record.status == 404:
                self._report(scope, record)
        return None

    def _report(self, scope: Scope, record: Record) -> None:
        name = f"{scope['method']} {self._route_of(scope['path'])}"
        known = {key: value for key, value in asdict(record).items() if value is not None and key != "arrived"}
        fields = {key: round(value, 4) if isinstance(value, float) else value for key, value in known.items()}
        if record.status == 404:
            fields["path"] = _fit_for_the_log(scope["path"])
        log.info(name, extra={"fields": fields | {"ended": round(record.elapsed(), 4)}})
        if self._trace and is_guarded(scope):
            self._trace(name, record, scope)

    def _route_of(self, path: str) -> str:
        """The path itself may hold a secret, such as the id of a stored response."""
        return next((route for route, pattern in self._routes.items() if pattern.match(path)), "unknown")


def _fit_for_the_log(path: str) -> str:
    escaped = quote(_RESPONSE_ID.sub("...", path), errors="backslashreplace")
    return escaped if len(escaped) <= _LONGEST_PATH else f"{escaped[:_LONGEST_PATH]}..."
