"""vLLM's routes that load and unload LoRA adapters."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Annotated, Any

from fastapi import FastAPI, Request
from fastapi.responses import PlainTextResponse
from pydantic import AfterValidator, ConfigDict, Field

from plait_router.adapters.updates import AdapterUpdates
from plait_router.api.description import OpenAiError, described
from plait_router.api.preparation import Preparation
from plait_router.generation import EngineFailed
from plait_router.loop.engine import SHUTTING_DOWN
from plait_router.validation.errors import ApiError
from plait_router.validation.fields import Fields, Object
from plait_router.validation.served_model import PLACEHOLDER_NAMES, ServedModel


def _printable(text: str) -> str:
    """It goes into logs and errors."""
    if not text.isprintable():
        raise ValueError("it must have only printable characters")
    return text


def _listable(name: str) -> str:
    """A label of the metrics lists the names with commas between, and its readers strip each."""
    if "," in name or name != name.strip():
        raise ValueError("it must have no comma, and no space at either end")
    return name


class LoadAdapterBody(Object):
    model_config = ConfigDict(json_schema_extra={"examples": [{"lora_name": "legal", "lora_path": "/adapters/legal"}]})

    lora_name: Annotated[
        str, Field(min_length=1, max_length=256), AfterValidator(_printable), AfterValidator(_listable)
    ]
    lora_path: Annotated[str, Field(min_length=1, max_length=4096), AfterValidator(_printable)]
    load_inplace: bool = False


class UnloadAdapterBody(Object):
    model_config = ConfigDict(json_schema_extra={"examples": [{"lora_name": "legal"}]})

    lora_name: Annotated[str, Field(min_length=1, max_length=4096)]  # one from --lora-adapters may be a path


BODIES = LoadAdapterBody, UnloadAdapterBody


def add_routes(app: FastAPI, preparation: Preparation, updates: AdapterUpdates) -> None:
    """A change that has begun goes on if its client leaves."""

    @app.post("/v1/load_lora_adapter", **_described(LoadAdapterBody))
    async def load_lora_adapter(http: Request) -> PlainTextResponse:
        """Load a PEFT adapter from a folder of the router's machine, or from the hub."""
        with _until_shutdown():
            body = await preparation.run(http, _load_body)
            await updates.load(body.lora_name, body.lora_path, in_place=body.load_inplace)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    @app.post("/v1/unload_lora_adapter", **_described(UnloadAdapterBody))
    async def unload_lora_adapter(http: Request) -> PlainTextResponse:
        """Refuse new requests for an adapter, and answer once its open ones have ended."""
        with _until_shutdown():
            body = await preparation.run(http, _unload_body)
            await updates.unload(body.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


def _described(body: type[Object]) -> dict[str, Any]:
    arguments = described("Adapters", body, errors=OpenAiError)
    arguments["responses"][200] = {"content": {"text/plain": {"schema": {"type": "string"}}}}
    return arguments


def _load_body(model: ServedModel, fields: Fields) -> LoadAdapterBody:
    body = LoadAdapterBody.parse(fields)
    if body.lora_name in (*model.settings.names, *PLACEHOLDER_NAMES):
        raise ApiError(f"{body.lora_name!r} names the model; give the adapter another name", "lora_name")
    return body


def _unload_body(model: ServedModel, fields: Fields) -> UnloadAdapterBody:
    return UnloadAdapterBody.parse(fields)


@contextlib.contextmanager
def _until_shutdown() -> Iterator[None]:
    try:
        yield
    except asyncio.CancelledError:  # only a shutdown cancels a request
        raise EngineFailed(SHUTTING_DOWN) from None
