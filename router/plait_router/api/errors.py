"""Failures as a client sees them: a status, and a body in OpenAI's shape or in TGI's."""

from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from plait_router.api.record import record_of
from plait_router.api.wire import json_response
from plait_router.generation import EngineFailed, Overloaded, RequestFailed

TGI_PATHS = frozenset({"/", "/generate", "/generate_stream", "/info", "/tokenize", "/chat_tokenize"})

_OPENAI_TYPES = {401: "authentication_error", 424: "server_error", 429: "rate_limit_error", 503: "server_error"}
_TGI_STATUSES = {400: 422, 503: 424}
_TGI_TYPES = {401: "unauthorized", 424: "generation", 429: "overloaded", 503: "generation"}


class ApiError(Exception):
    """A request that is not served. `param` is the field at fault, and the status is that of OpenAI's routes."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.param = param
        self.status = status
        self.code = code
        self.headers = headers

    def openai_body(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def tgi_body(self) -> dict[str, Any]:
        kind = self.code if self.code in ("template_error", "tool_error") else _TGI_TYPES.get(self.status, "validation")
        return {"error": f"Input validation error: {self}" if kind == "validation" else str(self), "error_type": kind}

    def response(self, *, tgi: bool) -> Response:
        if tgi:
            return json_response(self.tgi_body(), _TGI_STATUSES.get(self.status, self.status), self.headers)
        return json_response(self.openai_body(), self.status, self.headers)


EXPECTED_ERRORS = (ApiError, Overloaded, EngineFailed, HTTPException, ClientDisconnect)


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case Overloaded():
            return ApiError(str(error), status=429, code="overloaded", headers={"Retry-After": "1"})
        case RequestFailed():  # clients would retry a 5xx
            return ApiError(str(error), status=424, code="request_failed")
        case EngineFailed():
            return ApiError(str(error) or "the engine has stopped", status=503, code="engine_failed")
        case ClientDisconnect():
            return ApiError("the connection closed before the body was complete")
    raise error


async def answer_error(request: Request, error: Exception) -> Response:
    """The exception handler for `EXPECTED_ERRORS`."""
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        error = ApiError(f"{error.detail}: {request.method} {path}", status=error.status_code, headers=error.headers)
    record_of(request.scope).error = (refusal := as_api_error(error)).code
    return refusal.response(tgi=path in TGI_PATHS)
