"""Reads config.json, in the spellings of both transformers 4 and 5."""

import json
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from plait_models.errors import LoadError

Share = Annotated[float, Field(gt=0, le=1)]


def read_json(path: Path) -> dict[str, Any]:
    try:
        # transformers 5 writes infinity as {"__float__": "Infinity"}.
        fields = json.loads(path.read_bytes(), object_hook=lambda o: float(o["__float__"]) if "__float__" in o else o)
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise LoadError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise LoadError(f"{path} does not hold a JSON object")
    return fields


class Config(BaseModel):
    """The fields of config.json that matter here, with transformers' defaults."""

    model_config = ConfigDict(frozen=True)

    @classmethod
    def parse(cls, fields: dict[str, Any], path: Path) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            fault = error.errors()[0]
            cause = fault["msg"].removeprefix("Value error, ")
            if fault["loc"]:
                found = "" if fault["type"] == "missing" else f" is {fault['input']!r}"
                cause = f"{'.'.join(map(str, fault['loc']))}{found}: {cause}"
            raise LoadError(f"{path}: {cause}") from error


class RopeScaling(Config):
    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    partial_rotary_factor: Share | None = None
    factor: PositiveFloat = 1
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    original_max_position_embeddings: PositiveInt = 8192
    # YaRN's:
    attention_factor: PositiveFloat | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    beta_fast: PositiveFloat | None = None
    beta_slow: PositiveFloat | None = None
    truncate: bool = True


class TensorNames(NamedTuple):
    """What a checkpoint calls the modules around its layers. The defaults are Llama's."""

    embedding: str = "model.embed_tokens"
    layers: str = "model.layers"
    head: str = "lm_head"
    unused: tuple[str, ...] = ()  # prefixes of tensors that serving text does not read, such as a vision tower's
    aliases: tuple[tuple[str, str], ...] = ()  # a prefix that some files use, and the one of ours that it stands for


class DecoderConfig(Config):
    tensor_names: ClassVar[TensorNames] = TensorNames()
    activations: ClassVar[tuple[str, ...]] = "silu", "swish"  # the values of `hidden_act` that its layers compute
    # Where this is false, vLLM would rotate a part of each head, and transformers ignores the factor or fails.
    rotates_partly: ClassVar[bool] = False

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    attention_bias: bool = False
    hidden_act: str = "silu"
    max_position_embeddings: PositiveInt = 2048
    tie_word_embeddings: bool = False
    rope_theta: PositiveFloat = 10000
    rope_scaling: RopeScaling = RopeScaling()
    partial_rotary_factor: Share | None = 1  # where transformers 4 keeps it

    @model_validator(mode="before")
    @classmethod
    def _one_spelling_of_rope(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):  # as a field of another config, it may be given anything
            return fields
        rope = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
        if not isinstance(rope, dict):
            return fields | {"rope_scaling": rope}
        if layer_types := [key for key, value in rope.items() if isinstance(value, dict)]:
            raise ValueError(f"rope_parameters for each layer type ({', '.join(layer_types)}) are not supported")
        rope = {"rope_type": rope.get("type", "default")} | rope
        longest = fields.get("max_position_embeddings", cls.model_fields["max_position_embeddings"].default)
        if rope["rope_type"] in ("llama3", "yarn"):  # transformers looks in these places, in this order
            key = "original_max_position_embeddings"
            rope = rope | {key: fields.get(key) or rope.get(key) or longest}
        if "rope_theta" in rope:
            fields = fields | {"rope_theta": rope["rope_theta"]}
        elif "rope_theta" not in fields:
            cls._check_no_theta_is_hidden(fields.get("rope_parameters"))
        return fields | {"rope_scaling": rope}

    @classmethod
    def _check_no_theta_is_hidden(cls, parameters: Any) -> None:
        """Guides for transformers 4 say to add `rope_scaling`, which replaces all of a newer `rope_parameters`."""
        theta = parameters.get("rope_theta") if isinstance(parameters, dict) else None
        if theta not in (None, cls.model_fields["rope_theta"].default):
            raise ValueError(
                f"rope_scaling would replace rope_parameters and lose its rope_theta of {theta}; "
                "move the keys of rope_scaling into rope_parameters"
            )

    @field_validator("hidden_act")
    @classmethod
    def _is_computed(cls, activation: str) -> str:
        if activation not in cls.activations:
            raise ValueError(f"Input should be {' or '.join(map(repr, cls.activations))}")
        return activation

    @model_validator(mode="after")
    def _heads_share_kv_heads_evenly(self) -> Self:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError(f"{self.num_attention_heads} attention heads cannot share {self.kv_heads} KV heads")
        return self

    @model_validator(mode="after")
    def _rope_is_built(self) -> Self:
        for factor in self.partial_rotary_factor, self.rope_scaling.partial_rotary_factor:
            if factor not in (None, 1) and not self.rotates_partly:
                raise ValueError(
                    f"partial_rotary_factor is {factor}: RoPE over a part of each head is not supported for this model"
                )
        if self.rope_scaling.rope_type == "yarn" and "factor" not in self.rope_scaling.model_fields_set:
            raise ValueError("rope_type is 'yarn', but its factor is missing")
        return self

    @property
    def rotated_size(self) -> int:
        """How many of a head's first dimensions RoPE turns."""
        return int(self.head_size * (self.rope_scaling.partial_rotary_factor or self.partial_rotary_factor or 1))

    @property
    def max_positions(self) -> int:
        """Users add YaRN to a config and leave its `max_position_embeddings` as it was."""
        scaling = self.rope_scaling
        stretched = scaling.factor * scaling.original_max_position_embeddings if scaling.rope_type == "yarn" else 0
        return max(self.max_position_embeddings, int(stretched))

    @property
    def is_hybrid(self) -> bool:
        """Whether recurrent layers stand in the place of most of its attention."""
        return False

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def check_layer_types(self, layer_types: tuple[str, ...] | None, name: str = "layer_types") -> None:
        if layer_types is not None and len(layer_types) != self.num_hidden_layers:
            raise ValueError(f"{name} lists {len(layer_types)} layers, not {self.num_hidden_layers}")
