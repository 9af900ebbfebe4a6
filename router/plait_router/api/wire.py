"""JSON as it is sent. It is always ASCII, since some clients split a stream's lines at a raw U+2028."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

DONE_EVENT = b"data: [DONE]\n\n"
_ENCODER = json.JSONEncoder(ensure_ascii=True, check_circular=False, separators=(",", ":"))


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_ENCODER.encode(body), status, headers, media_type="application/json")


def event(body: Mapping[str, Any]) -> bytes:
    """One server-sent event."""
    return f"data: {_ENCODER.encode(body)}\n\n".encode()
