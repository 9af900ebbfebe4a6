"""FP8 checkpoints in the layout of compressed-tensors: beside each FP8 `weight` lies a `weight_scale`."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveInt

from plait_models.config import Config

# For activations and the KV cache, which Plait does not quantize.
UNUSED_SCALES = (".input_scale", ".k_scale", ".v_scale")


class _Weights(Config):
    type: Literal["float"]
    num_bits: Literal[8]
    symmetric: Literal[True] = True
    strategy: Literal["tensor", "channel", "block"]
    block_structure: tuple[PositiveInt, PositiveInt] | None = None


class _Group(Config):
    weights: _Weights


class _Quantization(Config):
    quant_method: Literal["compressed-tensors"]
    format: Literal["float-quantized", "naive-quantized"]
    config_groups: dict[str, _Group] = Field(min_length=1)
    transform_config: dict[str, Any] | None = Field(None, max_length=0)


class _Model(Config):
    quantization_config: _Quantization | None = None


def scale_block(fields: dict[str, Any], path: Path) -> tuple[int, int] | None:
    """The outputs and inputs that share a scale, if they come in blocks. Any other scheme is refused by name."""
    found = _Model.parse(fields, path).quantization_config
    return (
        next(
            (group.weights.block_structure for group in found.config_groups.values() if group.weights.block_structure),
            None,
        )
        if found
        else None
    )
