"""What all target models have in common: an embedding, layers, a final norm and a head."""

import hashlib
import math
import re
import struct
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from plait_kernels.batch import Batch, KVCache, MambaCache
from plait_kernels.operands import Attention, Norm, Recurrence, Sampling, Screen
from plait_models.config import DecoderConfig
from plait_models.layers.vocabulary import GivenEmbeddings, TokenTable
from plait_models.loader import Loader

CacheSpec = Attention | Recurrence  # a mixer's shape, which decides the kind and the size of its cache
LayerCache = KVCache | MambaCache
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]")


class Layer(Protocol):
    @property
    def spec(self) -> CacheSpec | tuple[CacheSpec, ...]:
        """Declares the layer's caches: one, or a tuple of none or several."""

    def forward(self, hidden: Tensor, batch: Batch, *caches: Any, **unused: Any) -> Tensor:
        """A layer names each cache that its `spec` declares. Type checkers read this signature as allowing that."""


def cache_specs(layers: Iterable[Layer]) -> list[CacheSpec]:
    """All that these layers declare. A model's caches are one list in this order."""
    return [spec for layer in layers for spec in _specs_of(layer)]


def run_layers(layers: Sequence[Layer], hidden: Tensor, batch: Batch, caches: Sequence[LayerCache]) -> Tensor:
    for layer, own in zip(layers, _cache_slices(layers), strict=True):
        hidden = layer.forward(hidden, batch, *caches[own])
    return hidden


def _specs_of(layer: Layer) -> tuple[CacheSpec, ...]:
    return layer.spec if isinstance(layer.spec, tuple) else (layer.spec,)


def _cache_slices(layers: Iterable[Layer]) -> list[slice]:
    """Where each layer's caches are in the list of all."""
    slices = []
    start = 0
    for layer in layers:
        stop = start + len(_specs_of(layer))
        slices.append(slice(start, stop))
        start = stop
    return slices


class Decoder:
    def __init__(
        self,
        loader: Loader,
        config: DecoderConfig,
        load_layer: Callable[[Loader, int], Layer],
        norm: Norm,
        *,
        embedding_scale: float = 1.0,
        logit_scale: float = 1.0,
    ) -> None:
        self.kernels = loader.kernels
        self.ranks = loader.ranks
        self.dtype = loader.dtype
        self.adapter_room = loader.adapter_room
        self.adapted = bool(loader.adapters or loader.adapter_room)
        self.config = config
        self.loader = loader
        self.norm = norm
        self.embedding_scale = embedding_scale
        self.logit_scale = logit_scale
        self._screen: Screen | None = None
        head_in_layers = config.vocab_size / (12 * config.hidden_size)  # a layer has about 12 * hidden_size^2 weights
        self.own = self.ranks.layers(config.num_hidden_layers, head=head_in_layers)
        self.elsewhere = self._names_on_other_stages()
        self._load_token_tables(loader)
        self.layers = [load_layer(loader / config.tensor_names.layers / index, index) for index in self.own]
        self._cache_slices = _cache_slices(self.layers)

    def _names_on_other_stages(self) -> list[str]:
        names = self.config.tensor_names
        others = [index for index in range(self.config.num_hidden_layers) if index not in self.own]
        prefixes = [f"{names.layers}.{index}." for index in others]
        if not self.ranks.is_first:
            prefixes.append(names.embedding)
        if not self.ranks.is_last:
            prefixes.append(names.head)
        return prefixes

    def _load_token_tables(self, loader: Loader) -> None:
        config = self.config
        names = self.config.tensor_names
        if self.ranks.is_first or self.ranks.is_last:  # on the last stage, a tied head and the drafts need it
            self.embedding = TokenTable(loader / names.embedding, config.vocab_size, config.hidden_size)
        if self.ranks.is_first:
            self.embedding.adapt(loader, names.embedding, head=names.head)
        if self.ranks.is_last:
            if config.tie_word_embeddings:
                self.lm_head = self.embedding.unless_replaced(loader / names.head)
            else:
                self.lm_head = TokenTable(loader / names.head, config.vocab_size, config.hidden_size)
            self.lm_head.adapt(loader, names.head, head=names.head)

    def forward(self, tokens: Tensor, batch: Batch, caches: Sequence[LayerCache]) -> Tensor:
        """[tokens, hidden_size] after the final norm."""
        return self.forward_tapped(tokens, batch, caches, ())[0]

    def forward_tapped(
        self,
        tokens: Tensor,
        batch: Batch,
        caches: Sequence[LayerCache],
        taps: Sequence[int],
        received: Tensor | None = None,
        given: GivenEmbeddings | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`forward`, and a draft's features: the inputs of the layers `taps` side by side, or with none the same.

        A stage before the last gives instead, as its features, what the next one takes as `received`: its states, and
        beside them the inputs tapped so far.
        """
        tapped: dict[int, Tensor] = {}
        if received is None:
            hidden = self.embedding.embed(tokens, self.embedding_scale, batch.adapters, given)
        else:
            hidden, *earlier = (part.contiguous() for part in received.split(self.config.hidden_size, dim=1))
            tapped.update(zip(sorted(set(taps)), earlier, strict=False))
        for index, layer, own in zip(self.own, self.layers, self._cache_slices, strict=True):
            if index in taps:
                tapped[index] = hidden
            hidden = layer.forward(hidden, batch, *caches[own])
        if not self.ranks.is_last:
            return hidden, torch.cat([hidden, *tapped.values()], dim=1)
        tapped[self.own.stop] = hidden  # the input of the final norm
        hidden = self.kernels.norm(hidden, self.norm)
        features = torch.cat([tapped[index] for index in taps], dim=1) if taps else hidden
        return hidden, features

    def logits(self, hidden: Tensor, adapters: Tensor | None = None) -> Tensor:
        """The logits of this rank's tokens."""
        return self.lm_head.logits(hidden, self.logit_scale, adapters)

    def screen_head(self) -> None:
        """Spend memory on a faster `logits_to_sample`, if the kernels can."""
        if self.ranks.is_last:
            self._screen = self.kernels.screen(self.lm_head.matrix)

    def logits_to_sample(self, hidden: Tensor, adapters: Tensor | None, sampling: Sampling) -> Tensor:
        """`logits`, except that those which cannot change the sample may be approximate."""
        is_adapted = adapters is not None and self.lm_head.has_head_adapters
        if self._screen is None or is_adapted:
            return self.logits(hidden, adapters)
        return self.kernels.screened_logits(hidden, self._screen, sampling, self.lm_head.tokens.start, self.logit_scale)

    def whole_logits(self, hidden: Tensor, adapters: Tensor | None = None) -> Tensor:
        """The logits of all tokens, on every rank."""
        return self.ranks.join(self.logits(hidden, adapters), self.config.vocab_size)

    @property
    def largest_embedding(self) -> float:
        """Once scaled, a value must fit the model's dtype, and a norm's sum of squares must fit fp32."""
        largest_in_norm = math.sqrt(torch.finfo(torch.float32).max / self.config.hidden_size) / 2
        return min(torch.finfo(self.dtype).max, largest_in_norm) / max(abs(self.embedding_scale), 1)

    @cached_property
    def fingerprint(self) -> str:
        """Names these weights by the final norm and a row of every other stored tensor, so all ranks agree."""
        names = self.config.tensor_names
        head = () if self.config.tie_word_embeddings else (names.head,)
        modules = tuple(f"{module}." for module in (names.layers, names.embedding, *head))
        weights = self.loader.weights
        stored = [name for name in sorted(weights.shapes) if name.startswith(modules)]
        rows = [weights.middle_row(name) for name in stored if not _LATER_EXPERT.search(name)]
        return _digest([self.norm.weight, *rows])

    @cached_property
    def norm_fingerprint(self) -> str:
        """The fingerprint in files of format version 1. A fine-tune often has its base's."""
        return _digest([self.norm.weight])


def _digest(vectors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for vector in vectors:
        digest.update(struct.pack(f"<{len(vector)}f", *vector.tolist()))
    return digest.hexdigest()


class MTPParts(NamedTuple):
    """A model's own draft head: norm(layers(fusion [embedding_norm(embedding), state_norm(state)]))."""

    embedding_norm: Norm
    state_norm: Norm
    fusion: str  # the projection's name
    layers: list[Layer]
    norm: Norm


class Architecture(DecoderConfig):
    """The config of a target model, which knows how to load it."""

    @abstractmethod
    def load(self, loader: Loader) -> Decoder: ...

    @property
    def has_mtp(self) -> bool:
        """The config announces a head for multi-token prediction, of a kind that `load_mtp` builds."""
        return False

    def load_mtp(self, loader: Loader) -> MTPParts:
        """The loader reads the names under "mtp."."""
        raise NotImplementedError
