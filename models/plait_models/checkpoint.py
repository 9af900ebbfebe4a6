"""Loads a target or a draft from its folder."""

import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import PositiveInt

from plait_kernels.interface import Kernels
from plait_kernels.quantization import Scheme
from plait_models.adapter_room import AdapterRoom
from plait_models.adapters import Adapter
from plait_models.architectures.registry import find_architecture
from plait_models.compressed import UNUSED_SCALES, Quantization, read_quantization
from plait_models.config import Config, read_json
from plait_models.decoder import Architecture, Decoder
from plait_models.drafts.eagle import load_eagle
from plait_models.drafts.eagle3 import is_eagle3, load_eagle3
from plait_models.drafts.identity import check_stamp
from plait_models.drafts.medusa import WHOLE_MODEL_PREFIX, MedusaConfig, load_medusa
from plait_models.drafts.protocol import DraftModel
from plait_models.drafts.slim import MODEL_TYPE as SLIM
from plait_models.drafts.slim import load_slim
from plait_models.errors import LoadError
from plait_models.files import draft_files, is_medusa
from plait_models.loader import Loader
from plait_models.packed import with_packed_weights
from plait_models.sharding import Ranks
from plait_models.weights import Progress, RandomWeights, find_weights

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_OUTER_KEYS = "model_type", "architectures"


class _EndOfText(Config):
    eos_token_id: tuple[int, ...] | int | None = None


class _Scored(Config):
    scored_vocab_size: PositiveInt | None = None


def _text_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """A model with a vision tower nests its language model's config. Either level may say that the head is tied."""
    text = fields.get("text_config")
    if not isinstance(text, dict):
        return fields
    given = {key: value for key, value in text.items() if value is not None and key not in _OUTER_KEYS}
    return fields | given | {"tie_word_embeddings": any(each.get("tie_word_embeddings") for each in (fields, text))}


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    fields: dict[str, Any]  # config.json, with its text_config in the place of the rest

    @classmethod
    def open(cls, folder: Path) -> Self:
        return cls(folder, _text_fields(read_json(folder / "config.json")))

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES.get(str(self.fields.get("dtype") or self.fields.get("torch_dtype")), torch.float32)

    def architecture(self) -> Architecture:
        reader: type[Architecture] = pkgutil.resolve_name(find_architecture(self.fields, str(self.folder)))
        return reader.parse(self.fields, self.folder / "config.json")

    def quantization(self, *, random_weights: bool = False) -> Quantization:
        return read_quantization(self.fields, self.folder, apart=not random_weights)

    def eos_token_ids(self) -> tuple[int, ...]:
        """As in transformers, generation_config.json comes first."""
        for path in self.folder / "generation_config.json", self.folder / "config.json":
            if (
                path.exists()
                and (ids := _EndOfText.parse(_text_fields(read_json(path)), path).eos_token_id) is not None
            ):
                return (ids,) if isinstance(ids, int) else ids
        return ()

    def load_target(
        self,
        kernels: Kernels,
        ranks: Ranks,
        dtype: torch.dtype,
        *,
        random_weights: bool = False,
        progress: Progress | None = None,
        scheme: Scheme | None = None,
        adapters: Sequence[Adapter] = (),
        adapter_room: AdapterRoom | None = None,
    ) -> Decoder:
        """`adapters` are built in for good. With an `adapter_room` instead, they are staged there afterwards."""
        architecture = self.architecture()
        quantization = self.quantization(random_weights=random_weights)
        if scheme == "fp8" and not kernels.has_fp8:
            raise LoadError("--quantize fp8 needs a GPU of sm_89 or newer; use --quantize int8")
        weights = RandomWeights(self.folder, kernels.device) if random_weights else find_weights(self.folder)
        if weights is None:
            raise LoadError(f"{self.folder} has no .safetensors file; to benchmark its shape, pass --random-weights")
        names = architecture.tensor_names
        weights = with_packed_weights(weights, quantization, names)
        weights.progress = progress or weights.progress
        for adapter in adapters:
            adapter.rename(names.aliases)
        loader = Loader(weights, kernels, ranks, dtype, scheme=scheme, adapters=adapters, adapter_room=adapter_room)
        target = architecture.load(loader)
        spare = WHOLE_MODEL_PREFIX, *target.elsewhere, *names.unused
        weights.check_all_read(spare=lambda name: name.startswith(spare) or name.endswith(UNUSED_SCALES))
        check_all_used = partial(Adapter.check_all_used, elsewhere=[*target.elsewhere, *names.unused])
        for adapter in adapters:
            check_all_used(adapter)
        if adapter_room:
            adapter_room.aliases = names.aliases
            adapter_room.checks.append(check_all_used)
        return target

    def load_draft(
        self, target: Decoder, size: int | None = None, *, random_weights: bool = False, vocab_size: int | None = None
    ) -> DraftModel:
        """`size` is the longest draft wanted. `random_weights` applies only to a folder without weights.

        A head for the whole vocabulary scores only its first `vocab_size` tokens, or as many as the config says.
        """
        check_stamp(self.fields, self.folder, target)
        path = self.folder / "config.json"
        scored = vocab_size or _Scored.parse(self.fields, path).scored_vocab_size
        ways = draft_files(self.fields)
        weights = find_weights(self.folder, ways)
        if weights is None and not random_weights:
            raise LoadError(f"{self.folder} has no weights: none of {', '.join(way[0] for way in ways)}")
        weights = weights or RandomWeights(self.folder, target.kernels.device)
        loader = Loader(weights, target.kernels, target.ranks, target.dtype)
        if is_medusa(self.fields):
            return load_medusa(loader, MedusaConfig.parse(self.fields, path), target, size, scored)
        if self.fields.get("model_type") == SLIM:
            return load_slim(loader, self.fields, target, scored)
        if is_eagle3(self.fields, weights):
            return load_eagle3(loader, self.fields, target, scored)
        return load_eagle(loader, self.fields, target, scored)
