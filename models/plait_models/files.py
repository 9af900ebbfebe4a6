"""The files that hold weights. This needs no torch, so that the launcher downloads just what a shard will read."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from plait_models.config import read_json
from plait_models.errors import LoadError

# Each entry is one way to store a checkpoint: a file, or an index and the usual names of its parts.
# Only the first that a folder has is read.
SAFETENSORS = [["model.safetensors"], ["model.safetensors.index.json", "model*.safetensors"]]
PICKLES = [["pytorch_model.bin"], ["pytorch_model.bin.index.json", "pytorch_model-*.bin"]]
MEDUSA_HEADS = [["medusa_lm_head.safetensors"], ["medusa_lm_head.pt"]]
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = [["adapter_model.safetensors"], ["adapter_model.bin"]]


def is_medusa(fields: dict[str, Any]) -> bool:
    return "medusa_num_heads" in fields or fields.get("model_type") == "medusa"


def draft_files(fields: dict[str, Any]) -> list[list[str]]:
    """The ways to store a draft with this config.json."""
    return [*(MEDUSA_HEADS if is_medusa(fields) else []), *SAFETENSORS, *PICKLES]


def unindexed_files(names: Iterable[str]) -> list[str]:
    """The weights of a folder that has none of the usual files: all safetensors but those of an adapter or of heads."""
    at_top = [name for name in names if name.endswith(".safetensors") and "/" not in name]
    return sorted(name for name in at_top if [name] not in (*ADAPTER_WEIGHTS, *MEDUSA_HEADS))


def adapter_files(folder: Path) -> list[Path]:
    """Those that an adapter is read from."""
    names = [path.name for path in folder.iterdir() if path.is_file()]
    usual = [main for main, *_ in ADAPTER_WEIGHTS if main in names]
    return [folder / name for name in (ADAPTER_CONFIG, *(usual[:1] or unindexed_files(names)))]


def indexed_files(index: Path) -> list[str]:
    """The files that an index lists, which may have any names."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise LoadError(f"{index} has no weight_map")
    return sorted(set(map(str, weight_map.values())))
