"""Turns the arguments of `LLM`, which may be vLLM's, into a config."""

import difflib
import os
from collections.abc import Mapping
from typing import Any

from pydantic import AliasChoices, ValidationError

from plait.environment import kernel_settings
from plait_engine.config import ConfigError, EngineConfig

_DTYPES = {"half": "float16", "float": "float32"}
_RENAMED = {"quantization": "quantize", "download_dir": "huggingface_hub_cache"}
_WITHOUT_EFFECT = {
    "disable_log_stats",  # none are logged
    "distributed_executor_backend",  # shards are always child processes
    "enable_chunked_prefill",  # it is always on
    "reasoning_parser",  # the chat template tells the format
    "swap_space",  # nothing is swapped to the host
    "trust_remote_code",  # no code of a model's is run
}


def engine_config(model: str | os.PathLike[str], arguments: dict[str, Any]) -> EngineConfig:
    settings = {_RENAMED.get(name, name): value for name, value in arguments.items() if name not in _WITHOUT_EFFECT}
    if (mode := settings.pop("tokenizer_mode", None)) not in (None, "auto"):
        raise ConfigError(f"tokenizer_mode is {mode!r}, but only 'auto' is supported")
    if isinstance(settings.get("tokenizer"), os.PathLike):
        settings["tokenizer"] = os.fspath(settings["tokenizer"])
    if "dtype" in settings:
        dtype = str(settings["dtype"]).removeprefix("torch.")
        settings["dtype"] = _DTYPES.get(dtype, dtype)
    if settings.get("kv_cache_dtype") is None:
        settings.pop("kv_cache_dtype", None)
    if settings.pop("enforce_eager", False):
        settings["cuda_graphs"] = "0"
    if isinstance(adapters := settings.get("lora_adapters"), Mapping):
        settings["lora_adapters"] = ",".join(f"{name}={place}" for name, place in adapters.items())
    try:
        return EngineConfig(model_id=os.fspath(model), **kernel_settings() | settings)
    except ValidationError as error:
        raise ConfigError(_explain(error)) from None


def _explain(error: ValidationError) -> str:
    first = error.errors()[0]
    name = str(first["loc"][0])
    if first["type"] != "extra_forbidden":
        return f"{name} is {first['input']!r}: {first['msg'].lower()}"
    if name in EngineConfig.model_fields:
        return f"{name} is given under two names"
    aliases = [field.validation_alias for field in EngineConfig.model_fields.values()]
    vllm_names = [str(alias.choices[0]) for alias in aliases if isinstance(alias, AliasChoices)]
    similar = difflib.get_close_matches(name, [*EngineConfig.model_fields, *vllm_names], n=1)
    return f"LLM has no argument {name}" + (f"; did you mean {similar[0]}?" if similar else "")
