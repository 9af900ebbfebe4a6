"""--generation-config and --override-generation-config, which choose a server's sampling defaults."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plait.cli.vllm.syntax import json_object
from plait.errors import Fatal

if TYPE_CHECKING:
    from plait_router.validation.sampling_fields import SamplingDefaults

log = logging.getLogger(__name__)

_OVERRIDE = "--override-generation-config"
_NO_FILE = "none", "vllm"
_ONLY_IN_REQUESTS = {"presence_penalty": 0, "frequency_penalty": 0, "skip_special_tokens": True}  # with their defaults


def check_generation_config(source: str, override: str | None) -> None:
    if source not in ("auto", *_NO_FILE) and not (Path(source).expanduser() / "generation_config.json").is_file():
        raise Fatal(f"--generation-config is {source}; give auto, none, or a folder that holds generation_config.json")
    if override is None:
        return
    fields = json_object(_OVERRIDE, override)
    for name, default in _ONLY_IN_REQUESTS.items():
        if fields.get(name) not in (None, default):
            raise Fatal(f"{name} in {_OVERRIDE} is not supported; each request must send it")
    known = _parse(fields).model_dump()
    for name in sorted(fields.keys() - known.keys() - _ONLY_IN_REQUESTS.keys()):
        log.warning(f"{_OVERRIDE}.{name} has no effect: the defaults are {', '.join(known)}")
    if known["max_new_tokens"]:
        log.warning(f"max_new_tokens in {_OVERRIDE} is only a default; the limit of a request is --max-total-tokens")


def chosen_defaults(model: Path, source: str, override: str | None) -> "SamplingDefaults":
    from plait.model_files import sampling_defaults

    folder = model if source == "auto" else Path(source).expanduser()
    fields = {} if source in _NO_FILE else sampling_defaults(folder).model_dump()
    return _parse(fields | json_object(_OVERRIDE, override or "{}"))


def _parse(fields: dict[str, Any]) -> "SamplingDefaults":
    from plait_router.validation.errors import ApiError
    from plait_router.validation.sampling_fields import SamplingDefaults

    try:
        return SamplingDefaults.parse(fields)
    except ApiError as error:
        raise Fatal(f"cannot use {_OVERRIDE}: {error}") from error
