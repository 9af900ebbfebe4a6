"""The OpenAPI document. The routes parse their own bodies, off the event loop, so FastAPI must be told their types."""

from collections.abc import Sequence
from typing import Any, Literal

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from plait_router.api.access import is_guarded
from plait_router.api.examples import Examples

_REFERENCE = "#/components/schemas/{model}"


class _Detail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAiError(BaseModel):
    error: _Detail


class _AnthropicDetail(BaseModel):
    type: str
    message: str
    details: dict[str, str] | None = None


class AnthropicError(BaseModel):
    type: Literal["error"]
    error: _AnthropicDetail


class TgiError(BaseModel):
    error: str
    error_type: str


class Version(BaseModel):
    version: str


def described(
    tag: str,
    *bodies: type[BaseModel],
    errors: Any,
    streams: bool = False,
    reply: Any = None,
    event: type[BaseModel] | None = None,
    examples: Examples | None = None,
) -> dict[str, Any]:
    """The arguments of a POST route that takes one of these bodies, and answers with a `reply` or streams `event`s."""
    references = [_reference_to(body) for body in bodies]
    request: dict[str, Any] = {"schema": references[0] if len(bodies) == 1 else {"anyOf": references}}
    if examples:
        request["examples"] = {title: {"summary": title, "value": body} for title, body in examples.items()}
    arguments = replying(tag, reply, errors=errors)
    if streams or event:
        stream = {"schema": _reference_to(event)} if event else {}
        arguments["responses"][200]["content"] = {"text/event-stream": stream}
    return arguments | {"openapi_extra": {"requestBody": {"required": True, "content": {"application/json": request}}}}


def replying(tag: str, reply: Any, *, errors: Any = None) -> dict[str, Any]:
    """The arguments of a route whose JSON has this type. With None, it sends no JSON."""
    responses: dict[int | str, Any] = {200: {"model": reply} if reply else {}}
    if errors:
        responses["default"] = {"model": errors, "description": "An error that names its cause"}
    return {"tags": [tag], "responses": responses, "response_class": JSONResponse if reply else Response}


def add_schemas(app: FastAPI, bodies: Sequence[type[BaseModel]]) -> None:
    """Put the bodies and events that `described` refers to into the document, once all routes are there."""
    _, schemas = models_json_schema([(body, "validation") for body in bodies], ref_template=_REFERENCE)
    app.openapi()["components"]["schemas"] |= schemas["$defs"]


def add_key_scheme(document: dict[str, Any], *, is_required: bool) -> None:
    """It gives /docs its Authorize button. A server without a key may still stand behind a proxy that wants one."""
    scheme = {"type": "http", "scheme": "bearer", "description": "The server's --api-key"}
    document["components"]["securitySchemes"] = {"ApiKey": scheme}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            if is_guarded({"type": "http", "method": method.upper(), "path": path}):
                operation["security"] = [{"ApiKey": []}] if is_required else [{"ApiKey": []}, {}]


def _reference_to(model: type[BaseModel]) -> dict[str, str]:
    return {"$ref": _REFERENCE.format(model=model.__name__)}
