"""Finds the folders of a model and its draft, and downloads them if they are on the hub."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import HFValidationError

from plait.errors import Fatal
from plait_models.architectures.registry import ARCHITECTURES, find_architecture
from plait_models.compressed import scale_block
from plait_models.config import read_json
from plait_models.errors import LoadError
from plait_models.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, MEDUSA_HEADS, SAFETENSORS, draft_files, is_medusa

log = logging.getLogger(__name__)

_SMALL_FILES = [
    "generation_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
]


class _Source:
    """A folder, or one commit of a hub repository, of which only the config is fetched at first."""

    def __init__(self, name: str, revision: str | None = None, config: str = "config.json") -> None:
        self.name, self.folder = name, Path(os.path.expanduser(name)).absolute()
        self._on_hub = not os.path.isdir(self.folder)
        if os.path.isfile(self.folder):
            raise Fatal(f"{name} is a file; name the folder that holds {config}")
        if self._on_hub:
            with self._downloading(), _hint_if_slow(name):
                self.folder = Path(hf_hub_download(name, config, revision=revision)).parent
        self.config = read_json(self.folder / config)

    def download(self, patterns: list[str]) -> Path:
        if self._on_hub:
            with self._downloading():  # a snapshot's folder is named after its commit
                snapshot_download(self.name, revision=self.folder.name, allow_patterns=patterns)
        return self.folder

    def download_first(self, ways: list[list[str]]) -> bool:
        """Fetch the first of these ways to store weights that the source has, and say if there is one."""
        return any((self.download(way) / way[0]).exists() for way in ways)

    @contextlib.contextmanager
    def _downloading(self) -> Iterator[None]:
        try:
            yield
        except HFValidationError as error:
            raise Fatal(f"{self.name} is neither a folder nor a hub id") from error
        except Exception as error:  # the hub's client raises the errors of whichever HTTP library it is built on
            cause = str(error.__cause__ or error).strip()[:300]
            raise Fatal(f"{self.name} is not a folder, and it cannot be downloaded from the hub: {cause}") from error


@contextlib.contextmanager
def _hint_if_slow(name: str) -> Iterator[None]:
    hint = f"Waiting for the hub to answer for {name}; with HF_HUB_OFFLINE=1, a cached model starts without it"
    timer = threading.Timer(10, lambda: print(hint, file=sys.stderr))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def fetch_models(
    model_id: str, revision: str | None, draft_id: str | None, want_draft: bool, random_weights: bool
) -> tuple[Path, Path | None]:
    """The target's folder and the draft's. Weights are downloaded only for a model that can be served."""
    if draft_id == "none":
        draft_id, want_draft = None, False
    try:
        target, draft = _Source(model_id, revision), _Source(draft_id) if draft_id and want_draft else None
        if _is_draft(target):
            if draft_id:
                raise Fatal(f"{model_id} holds a draft model, so --draft-model-id cannot be given as well")
            target, draft = _target_of(target), target if want_draft else None
        elif is_medusa(target.config) and want_draft:  # a whole model, saved together with its heads
            draft = draft or target
        find_architecture(target.config, target.name)
        scale_block(target.config, Path(target.name) / "config.json")
    except LoadError as error:
        raise Fatal(error) from error

    if draft and not random_weights:
        draft.download_first(draft_files(draft.config))
    weights = [] if random_weights else [pattern for way in SAFETENSORS for pattern in way]
    return target.download([*_SMALL_FILES, *weights]), draft.folder if draft else None


def fetch_adapters(listed: str, model_id: str) -> tuple[tuple[str, Path], ...]:
    """The names and folders in --lora-adapters. As in TGI, an entry is ID, ID@REVISION or NAME=either of them."""
    found: dict[str, Path] = {}
    for entry in filter(None, map(str.strip, listed.split(","))):
        name, _, place = (part.strip() for part in entry.rpartition("="))
        place, _, revision = (place, "", "") if os.path.isdir(place) else place.partition("@")
        if not place or (name := name or place) in found:
            raise Fatal(f"--lora-adapters has {entry!r}; each entry needs a folder or a hub id, and a name of its own")
        try:
            source = _Source(place, revision or None, ADAPTER_CONFIG)
        except LoadError as error:
            raise Fatal(f"the adapter {name} cannot be loaded: {error}") from error
        _check_base(name, str(source.config.get("base_model_name_or_path") or model_id), model_id)
        source.download_first(ADAPTER_WEIGHTS)
        found[name] = source.folder
    return tuple(found.items())


def _check_base(adapter: str, base: str, model_id: str) -> None:
    """Models of one shape differ only by name. A folder's name says too little to refuse on."""
    if Path(base).name.lower() != Path(model_id).name.lower():
        problem = f"the adapter {adapter} was trained for {base}, not {model_id}"
        if not (os.path.isdir(model_id) or os.path.isabs(base) or base.count("/") != 1 or base.startswith(".")):
            raise Fatal(f"{problem}; to serve it anyway, change base_model_name_or_path in its {ADAPTER_CONFIG}")
        log.warning(problem)


def _is_draft(source: _Source) -> bool:
    """Whether the model to serve lies elsewhere."""
    if is_medusa(source.config) and str(source.config.get("model_type")) in ARCHITECTURES:
        # Heads may come with a copy of their model's config. Then they have a file to themselves.
        return _target_name(source) is not None and source.download_first(MEDUSA_HEADS)
    return is_medusa(source.config) or "speculators_model_type" in source.config


def _target_name(draft: _Source) -> str | None:
    match draft.config:
        case {"speculators_config": {"verifier": {"name_or_path": str(name)}}} | {"base_model_name_or_path": str(name)}:
            return name or None
    return None


def _target_of(draft: _Source) -> _Source:
    if (name := _target_name(draft)) is None:
        raise Fatal(
            f"{draft.name} holds a draft model but does not name its target; "
            "pass the target as --model-id and the draft as --draft-model-id"
        )
    return _Source(str(draft.folder / name) if (draft.folder / name).is_dir() else name)
