"""Tells whether two runs answer with the same model, so that one output never mixes two."""

import hashlib
import json
import os
from pathlib import Path

from plait.errors import Fatal
from plait.hub import SMALL_FILES
from plait_engine.config import KV_DTYPES, SCHEMES, EngineConfig, ModelFiles

_FILES = ["config.json", *SMALL_FILES, "*.safetensors", "adapter_config.json", "adapter_model.bin"]
_SAMPLES = 256  # of a large file; to read all of a model would take minutes
_SAMPLE_BYTES = 4096


def fingerprint(config: EngineConfig, files: ModelFiles, *, allow_control_tokens: bool) -> str:
    """It follows what the files hold, since a branch can move and a folder can be written again."""
    tokenizer_config = config.tokenizer_config_path
    try:
        described = {
            "model_id": config.model_id,
            "model": _of_folder(files.model),
            "adapters": {name: _of_folder(folder) for name, folder in files.adapters},
            "tokenizer_config": _of_file(tokenizer_config) if tokenizer_config else None,
            "chat_template": files.chat_template,
            "allow_control_tokens": allow_control_tokens,
            "quantize": SCHEMES[config.quantize],
            "dtype": config.dtype,
            "state_dtype": config.state_dtype,
            "random_weights": config.random_weights,
        }
        if files.tokenizer:
            described["tokenizer"] = _of_folder(files.tokenizer, SMALL_FILES)
    except OSError as error:
        raise Fatal(f"cannot read {error.filename}: {error.strerror}") from error
    if kv_dtype := KV_DTYPES[config.kv_cache_dtype]:  # left out by default, so that older outputs can be resumed
        described["kv_cache_dtype"] = kv_dtype
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()


def _of_folder(folder: Path, patterns: list[str] = _FILES) -> dict[str, str]:
    paths = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return {str(path.relative_to(folder)): _of_file(path) for path in paths}


def _of_file(path: Path) -> str:
    """A hash of its size and of evenly spaced samples, which cover all of a file of up to 1 MiB."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
    return digest.hexdigest()
