"""Failures as a client sees them: a status, and a body in OpenAI's shape."""

from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from plait_router.api.wire import json_response
from plait_router.generation import EngineFailed, Overloaded


class ApiError(Exception):
    """A request that is not served. `param` is the field at fault."""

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

    def body(self) -> dict[str, Any]:
        kind = {429: "rate_limit_error", 503: "server_error"}.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


EXPECTED_ERRORS = (ApiError, Overloaded, EngineFailed, HTTPException, ClientDisconnect)


def unavailable(failure: EngineFailed) -> ApiError:
    return ApiError(str(failure) or "the engine has stopped", status=503, code="engine_failed")


async def answer_error(request: Request, error: Exception) -> Response:
    """The exception handler for `EXPECTED_ERRORS`."""
    match error:
        case ApiError():
            answer = error
        case Overloaded():
            message = str(error) or "too many requests are in flight; try again"
            answer = ApiError(message, status=429, code="overloaded", headers={"Retry-After": "1"})
        case EngineFailed():
            answer = unavailable(error)
        case HTTPException():
            message = f"{error.detail}: {request.method} {request.scope['path']}"
            answer = ApiError(message, status=error.status_code, headers=error.headers)
        case ClientDisconnect():
            answer = ApiError("the connection closed before the body was complete")
        case _:
            raise error
    return json_response(answer.body(), answer.status, answer.headers)
