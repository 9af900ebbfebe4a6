"""Keeps the files of --lora-adapters as they were at the start, for the shards that start later."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from plait_engine.config import ConfigError, EngineConfig, ModelFiles
from plait_models.files import adapter_files


@contextlib.contextmanager
def lasting_adapters(config: EngineConfig, files: ModelFiles) -> Iterator[ModelFiles]:
    """Where adapters come and go, operators overwrite and delete their files. Elsewhere nothing is copied."""
    if not (config.allow_runtime_lora_updating and files.adapters):
        yield files
        return
    with tempfile.TemporaryDirectory(prefix="plait-adapters-") as root:
        copies = [(name, _copy(name, folder, Path(root, str(at)))) for at, (name, folder) in enumerate(files.adapters)]
        yield replace(files, adapters=tuple(copies))


def _copy(name: str, folder: Path, parent: Path) -> Path:
    copy = parent / folder.resolve().name  # so that an error about its files shows which they are
    try:
        copy.mkdir(parents=True)
        for path in adapter_files(folder):
            shutil.copyfile(path, copy / path.name)
    except OSError as error:
        raise ConfigError(f"the files of the adapter {name} cannot be copied: {error}") from error
    return copy
