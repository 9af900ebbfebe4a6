"""Writes files so that a kill leaves the old one or the new one."""

import json
import os
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor

from plait_trainer.errors import TrainError


def write_json(path: Path, fields: dict[str, Any]) -> None:
    _write(path, (json.dumps(fields, indent=2) + "\n").encode())


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    _write(path, save(on_host, {"format": "pt"} | (metadata or {})))


def _write(path: Path, content: bytes) -> None:
    partial = path.with_name(f"{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise TrainError(f"cannot write {path}: {error.strerror}") from error
