"""Reads LoRA adapters as PEFT saves them."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import Field
from pydantic_core import SchemaError, SchemaValidator, core_schema
from torch import Tensor

from plait_models.config import Config, read_json
from plait_models.errors import LoadError
from plait_models.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from plait_models.weights import find_weights

_PREFIX = "base_model.model."
_DOWN_ENDS = ".lora_A.weight", ".lora_embedding_A"
# Settings that make an adapter more than scaling * B A on unchanged weights.
_VARIANTS = (
    "use_dora", "lora_bias", "fan_in_fan_out", "modules_to_save", "layer_replication", "target_parameters",
    "trainable_token_indices", "use_qalora", "arrow_config", "use_bdlora", "kasa_config",
)  # fmt: skip
# The marks of activated LoRA: PEFT's, and that of IBM's own library.
_ACTIVATED = ("alora_invocation_tokens", "invocation_string")
# The values of init_lora_weights that leave the model's weights as they are. PEFT keeps adding ones that do not.
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")


class _Settings(Config):
    peft_type: Literal["LORA"]
    bias: Literal["none"] = "none"
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] = Field(default_factory=dict)
    use_rslora: bool = False


class Adapter:
    def __init__(self, name: str, folder: Path, *, linear_patterns: bool = False) -> None:
        """With `linear_patterns`, no key of alpha_pattern can take long to match, and none may look around."""
        self.name = name
        self._matches = self._matches_in_linear_time if linear_patterns else re.match
        fields = read_json(folder / ADAPTER_CONFIG)
        self._settings = _Settings.parse(fields, folder / ADAPTER_CONFIG)
        self._refuse_variants(fields)
        if (weights := find_weights(folder, ADAPTER_WEIGHTS)) is None or not weights.shapes:
            raise self._error(f"has no weights in {folder / ADAPTER_WEIGHTS[0][0]}")
        self._weights = weights
        self._used = set[str]()
        self._stored_prefixes: Sequence[tuple[str, str]] = ()

    @property
    def rank(self) -> int:
        """The highest among its modules."""
        downs = [shape for name, shape in self._weights.shapes.items() if name.endswith(_DOWN_ENDS)]
        return max((shape[0] for shape in downs if shape), default=0)

    def check_rank(self, highest: int) -> None:
        if self.rank > highest:
            raise self._error(f"has rank {self.rank}, but the limit is {highest}; raise --max-lora-rank")

    def rename(self, prefixes: Sequence[tuple[str, str]]) -> None:
        """As `Weights.rename`, for the modules that it changes."""
        self._weights.rename((_PREFIX + old, _PREFIX + new) for old, new in prefixes)
        self._stored_prefixes = prefixes

    def factors(
        self, module: str, outputs: int, inputs: int, *, embedding: bool = False, dtype: torch.dtype = torch.float32
    ) -> tuple[Tensor, Tensor] | None:
        """A [rank, inputs] and B [outputs, rank] in fp32, with the scaling in B, if the adapter changes this module.

        They must be finite in `dtype`, as other requests multiply B by zeros.
        """
        names = [f"{_PREFIX}{module}.lora_" + (f"embedding_{part}" if embedding else f"{part}.weight") for part in "AB"]
        if not all(shapes := [self._weights.shapes.get(name, ()) for name in names]):
            return None
        rank = shapes[0][0]
        if not rank or shapes != [(rank, inputs), (outputs, rank)]:
            raise self._error(
                f"is for another model: its {module} has the factors {shapes}, but ours is {outputs} by {inputs}"
            )
        self._used.update(names)
        down, up = (self._weights.read(name, shape).float() for name, shape in zip(names, shapes, strict=True))
        alpha = self._alpha(module)
        up = up * (alpha / (math.sqrt(rank) if self._settings.use_rslora else rank))
        if not all(factor.to(dtype).isfinite().all() for factor in (down, up)):
            raise self._error(f"has values in {module} that are not finite in {str(dtype).removeprefix('torch.')}")
        return down, up

    def copies_of(self, module: str) -> set[str]:
        """The tensors that hold the module's whole weight."""
        return {f"{_PREFIX}{module}.{end}" for end in ("base_layer.weight", "weight")} & self._weights.shapes.keys()

    def check_copy(self, module: str, rows: range, ours: Tensor) -> None:
        """PEFT saves a copy of the embedding and the head beside their factors. It must be the model's own."""
        for name in self.copies_of(module):
            self._used.add(name)
            shape = self._weights.shapes[name]
            theirs = self._weights.read(name, shape, 0, [rows])
            if theirs.shape != ours.shape or not theirs.float().allclose(ours.float().cpu(), rtol=2**-7, atol=1e-6):
                raise self._error(f"is for another model, or changes all of {module}: its copy of that weight differs")

    def check_all_used(self, elsewhere: Sequence[str] = ()) -> None:
        """`elsewhere` begins the names of modules that other pipeline stages hold, or that serving text skips."""
        for name in sorted(self._weights.shapes.keys() - self._used):
            if not (module := re.split(r"\.lora_", name.removeprefix(_PREFIX))[0]).startswith(tuple(elsewhere)):
                raise self._error(f"changes {module}, which this model lacks or Plait cannot adapt")

    def _alpha(self, module: str) -> float:
        spellings = [module, *(module.replace(new, old, 1) for old, new in self._stored_prefixes)]
        for pattern, alpha in self._settings.alpha_pattern.items():
            if any(self._matches(rf"^(.*\.)?({pattern})$", spelling) for spelling in spellings):
                return alpha
        return self._settings.lora_alpha

    def _matches_in_linear_time(self, pattern: str, text: str) -> bool:
        """Python's engine backtracks, and holds up every thread of the process while it does."""
        try:
            return _linear_matcher(pattern).isinstance_python(text)
        except SchemaError as error:
            raise self._error("has a key in alpha_pattern that is not a plain regular expression") from error

    def _refuse_variants(self, fields: dict[str, Any]) -> None:
        for key in _ACTIVATED:
            if fields.get(key):
                raise self._error(f"is an activated LoRA ({key}), which is not supported; use its plain LoRA version")
        for key in _VARIANTS:
            if fields.get(key):
                raise self._error(f"uses {key}, which is not supported; merge it into the model")
        start = str(fields.get("init_lora_weights"))
        if start.lower() not in _PLAIN_STARTS:
            raise self._error(
                f"began with {start} (init_lora_weights), which may have changed the model's weights; "
                "save it as plain LoRA with PEFT's path_initial_model_for_weight_conversion, or merge it into the model"
            )

    def _error(self, problem: str) -> LoadError:
        return LoadError(f"the adapter {self.name} {problem}")


@lru_cache(maxsize=1024)
def _linear_matcher(pattern: str) -> SchemaValidator:
    return SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex"))
