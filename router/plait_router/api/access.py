"""The API key."""

import hmac
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from plait_router.api.errors import error_response
from plait_router.validation.errors import ApiError

_STORED_RESPONSES = "/v1/responses/"


class RequireKey:
    """Guards every POST, and what clients have stored. Starlette's `BaseHTTPMiddleware` would hide disconnects."""

    def __init__(self, app: ASGIApp, key: str, extra_keys: Sequence[str] = ()) -> None:
        self._app = app
        self._keys = [each.encode() for each in (key, *extra_keys)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if is_guarded(scope) and not self._has_key(Headers(scope=scope)):
            message = "the API key is missing or wrong; send it as Authorization: Bearer KEY, or as x-api-key"
            error = ApiError(message, status=401, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
            app = error_response(error, scope["path"])
        await app(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        sent = [headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""]
        return any(hmac.compare_digest(key.strip().encode("latin-1"), ours) for key in sent for ours in self._keys)


def is_guarded(scope: Scope) -> bool:
    return scope["type"] == "http" and (scope["method"] == "POST" or scope["path"].startswith(_STORED_RESPONSES))
