"""Finds the folders of a model and its draft, and downloads them if they are on the hub."""

import logging
import os
from pathlib import Path

from plait.errors import Fatal
from plait.source import NoConfig, Source
from plait_engine.config import NAMED_METHODS
from plait_models.architectures.registry import ARCHITECTURES, find_architecture
from plait_models.compressed import CONFIGS_APART, Quantization, read_quantization
from plait_models.errors import LoadError
from plait_models.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, MEDUSA_HEADS, SAFETENSORS, draft_files, is_medusa

log = logging.getLogger(__name__)

SMALL_FILES = [
    "generation_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
]


def fetch_models(
    model_id: str,
    revision: str | None,
    draft_id: str | None,
    want_draft: bool,
    random_weights: bool,
    quantize: str | None = None,
) -> tuple[Path, Path | None]:
    """The target's folder and the draft's. Weights are downloaded only for a model that can be served."""
    if draft_id == "none":
        draft_id, want_draft = None, False
    try:
        target = _open_model(model_id, revision)
        draft = _open_draft(draft_id) if draft_id and want_draft else None
        if _is_draft(target):
            if draft_id:
                raise Fatal(f"{model_id} holds a draft model, so --draft-model-id cannot be given as well")
            target, draft = _target_of(target), target if want_draft else None
        elif is_medusa(target.config) and want_draft:  # a whole model, saved together with its heads
            draft = draft or target
        if not random_weights and not target.weight_files(SAFETENSORS):
            _refuse_other_formats(target.name, target.revision, target.files)
        find_architecture(target.config, target.name)
        quantization = read_quantization(target.config, Path(target.name), apart=False)

        target.download(target.matching(SMALL_FILES))
        if not random_weights:
            target.download(CONFIGS_APART)
            quantization = read_quantization(target.config, target.folder)
        _check_named_method(quantize, quantization, target.name)
        if not random_weights:
            target.download(target.weight_files(SAFETENSORS))
        if draft and not random_weights:
            draft.download(draft.weight_files(draft_files(draft.config)))
    except LoadError as error:
        raise Fatal(error) from error
    return target.folder, draft.folder if draft else None


def fetch_adapters(listed: str, model_id: str) -> tuple[tuple[str, Path], ...]:
    """The names and folders in --lora-adapters. As in TGI, an entry is ID, ID@REVISION or NAME=either of them."""
    found: dict[str, Path] = {}
    for entry in filter(None, map(str.strip, listed.split(","))):
        name, _, place = (part.strip() for part in entry.rpartition("="))
        place, revision = _split_revision(place)
        if not place or (name := name or place) in found:
            raise Fatal(f"--lora-adapters has {entry!r}; each entry needs a folder or a hub id, and a name of its own")
        found[name] = _fetch_adapter(name, place, revision, model_id)
    return tuple(found.items())


def fetch_adapter(name: str, place: str, model_id: str) -> Path:
    """The folder of one adapter. Its place may end in @REVISION."""
    return _fetch_adapter(name, *_split_revision(place), model_id)


def _fetch_adapter(name: str, place: str, revision: str | None, model_id: str) -> Path:
    try:
        source = Source(place, revision, ADAPTER_CONFIG, may_name_subfolder=True)
    except LoadError as error:
        raise Fatal(f"the adapter {name} cannot be loaded: {error}{_name_subfolders(place, error)}") from error
    _warn_of_other_base(name, str(source.config.get("base_model_name_or_path") or model_id), model_id)
    source.download(source.weight_files(ADAPTER_WEIGHTS))
    return source.folder


def fetch_tokenizer(name: str, revision: str | None) -> Path:
    try:
        source = Source(name, revision, "tokenizer.json")
        source.download(source.matching(SMALL_FILES))
    except LoadError as error:
        raise Fatal(f"cannot use --tokenizer: {error}") from error
    return source.folder


def _check_named_method(flag: str | None, found: Quantization, model: str) -> None:
    """Some values of --quantize only say how the checkpoint is stored. Its config has the last word."""
    if flag is None or flag not in NAMED_METHODS:
        return
    if found.method is None:
        problem = f"--quantize {flag} names the format of a quantized checkpoint, but {model} is not quantized"
        way_out = "pass a quantized checkpoint, or --quantize int8 or int4 to round this one as it loads"
        if flag != "compressed-tensors":
            raise Fatal(f"{problem}; {way_out}")
        log.warning("%s, and is served as it is; %s", problem, way_out)  # earlier releases start with this value
    elif found.method not in NAMED_METHODS[flag]:
        log.warning("--quantize is %s, but the config of %s says %s, which is used", flag, model, found.method)


def _split_revision(place: str) -> tuple[str, str | None]:
    if os.path.exists(os.path.expanduser(place)):
        return place, None
    name, _, revision = place.partition("@")
    return name, revision or None


def _open_model(name: str, revision: str | None = None) -> Source:
    if name.endswith(".gguf") and os.path.isfile(os.path.expanduser(name)):
        _refuse_other_formats(name, revision, [name])
    try:
        return Source(name, revision)
    except NoConfig as error:
        _refuse_other_formats(name, revision, error.files)
        raise


def _open_draft(draft_id: str) -> Source:
    place, revision = _split_revision(draft_id)
    return Source(place, revision, may_name_subfolder=True)


def _refuse_other_formats(name: str, revision: str | None, files: list[str]) -> None:
    if ADAPTER_CONFIG in files:
        base = Source(name, revision, ADAPTER_CONFIG).config.get("base_model_name_or_path") or "BASE_MODEL"
        raise Fatal(
            f"{name} is a PEFT adapter, not a whole model; serve it with --model-id {base} --lora-adapters {name}"
        )
    holds_other_models = any(file.endswith("/config.json") for file in files)
    if any(file.endswith(".gguf") for file in files) and not holds_other_models:
        raise Fatal(
            f"{name} holds a model in GGUF, which Plait does not read; "
            "pass the safetensors model that it was made from, with --quantize int8 or int4 to save memory"
        )


def _name_subfolders(place: str, error: LoadError) -> str:
    files = error.files if isinstance(error, NoConfig) else []
    folders = [f"{place}/{os.path.dirname(file)}" for file in files if os.path.basename(file) == ADAPTER_CONFIG]
    return f"; name one of its subfolders, such as {', '.join(folders[:5])}" if folders else ""


def _warn_of_other_base(adapter: str, base: str, model_id: str) -> None:
    """Mirrors, renamed models and quantized copies have other names, so a name is too little to refuse on."""
    if Path(base).name.lower() != Path(model_id).name.lower():
        log.warning(
            "the adapter %s was trained for %s, not %s; unless they are the same model, its answers will be poor",
            adapter,
            base[:300] if base.isprintable() else repr(base[:300]),
            model_id,
        )


def _is_draft(source: Source) -> bool:
    """Whether the model to serve lies elsewhere."""
    if is_medusa(source.config) and str(source.config.get("model_type")) in ARCHITECTURES:
        # Heads may come with a copy of their model's config. Then they have a file to themselves.
        return _target_name(source) is not None and any(way[0] in source.files for way in MEDUSA_HEADS)
    return is_medusa(source.config) or "speculators_model_type" in source.config


def _target_name(draft: Source) -> str | None:
    match draft.config:
        case {"speculators_config": {"verifier": {"name_or_path": str(name)}}} | {"base_model_name_or_path": str(name)}:
            return name or None
    return None


def _target_of(draft: Source) -> Source:
    if (name := _target_name(draft)) is None:
        raise Fatal(
            f"{draft.name} holds a draft model but does not name its target; "
            "pass the target as --model-id and the draft as --draft-model-id"
        )
    return _open_model(str(draft.folder / name) if (draft.folder / name).is_dir() else name)
