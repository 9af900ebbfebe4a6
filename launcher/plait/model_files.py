"""Finds on this machine what a config names: the model's files, its sampling defaults and its chat template."""

import os
from pathlib import Path

from plait.errors import Fatal
from plait_engine.config import EngineConfig, ModelFiles
from plait_router.validation.errors import ApiError
from plait_router.validation.fields import parse_object
from plait_router.validation.sampling_fields import SamplingDefaults


def fetch_files(config: EngineConfig, *, weights: bool = True) -> ModelFiles:
    """Downloads what is on the hub. A router of remote shards needs no `weights`, adapters or draft."""
    template = template_source(config.chat_template)
    from plait import hub

    tokenizer = None
    if config.tokenizer_revision or config.tokenizer_id not in (None, config.model_id):
        tokenizer = hub.fetch_tokenizer(config.tokenizer_id or config.model_id, config.tokenizer_revision)
    if not weights:
        model, _ = hub.fetch_models(config.model_id, config.revision, None, want_draft=False, random_weights=True)
        return ModelFiles(model, chat_template=template, tokenizer=tokenizer)
    adapters = hub.fetch_adapters(config.lora_adapters or "", config.model_id)
    model, draft = hub.fetch_models(
        config.model_id,
        config.revision,
        config.draft_model_id,
        want_draft=config.speculate != 0,
        random_weights=config.random_weights,
        quantize=config.quantize,
    )
    return ModelFiles(model, draft, adapters, template, tokenizer)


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
