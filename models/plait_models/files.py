"""The files that hold weights. This needs no torch, so that the launcher downloads just what a shard will read."""

from typing import Any

# Each entry is one way to store a checkpoint, as patterns of file names. Only the first that a folder has is read.
SAFETENSORS = [["model.safetensors"], ["model.safetensors.index.json", "model*.safetensors"]]
PICKLES = [["pytorch_model.bin"], ["pytorch_model.bin.index.json", "pytorch_model-*.bin"]]
MEDUSA_HEADS = [["medusa_lm_head.safetensors"], ["medusa_lm_head.pt"]]
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", [["adapter_model.safetensors"], ["adapter_model.bin"]]


def is_medusa(fields: dict[str, Any]) -> bool:
    return "medusa_num_heads" in fields or fields.get("model_type") == "medusa"


def draft_files(fields: dict[str, Any]) -> list[list[str]]:
    """The ways to store a draft with this config.json."""
    return [*(MEDUSA_HEADS if is_medusa(fields) else []), *SAFETENSORS, *PICKLES]
