"""Reads what the router needs from a model's folder, and from the flags that replace parts of it."""

import os
from pathlib import Path

from plait.errors import Fatal
from plait_router.api.body import parse_object
from plait_router.api.errors import ApiError
from plait_router.api.sampling_fields import SamplingDefaults


def sampling_defaults(folder: Path) -> SamplingDefaults:
    if not (path := folder / "generation_config.json").exists():
        return SamplingDefaults()
    try:
        return SamplingDefaults.parse(parse_object(path.read_text(encoding="utf-8-sig")))
    except (ApiError, OSError, UnicodeError) as error:
        raise Fatal(f"cannot load {path}: {error}") from error


def template_source(flag: str | None) -> str | None:
    """--chat-template is a file, or the template itself."""
    if flag is None or (not os.path.exists(flag) and ("{{" in flag or "{%" in flag)):
        return flag
    try:
        source = Path(flag).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise Fatal(f"cannot read --chat-template {flag}: {getattr(error, 'strerror', error)}") from error
    if "messages" not in source:
        raise Fatal(f"--chat-template {flag} is no chat template, as it never uses the messages")
    return source
