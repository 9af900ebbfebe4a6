"""What all target models have in common: an embedding, layers, a final norm and a head."""

import hashlib
import struct
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from plait_kernels.batch import Batch, KVCache, MambaCache
from plait_kernels.operands import Attention, Mamba, Norm
from plait_models.config import DecoderConfig
from plait_models.layers.vocabulary import EMBEDDING, HEAD, TokenTable
from plait_models.loader import Loader

LayerCache = KVCache | MambaCache


class Layer(Protocol):
    @property
    def spec(self) -> Attention | Mamba:
        """The mixer's shape, which decides its cache."""

    def forward(self, hidden: Tensor, batch: Batch, cache: LayerCache) -> Tensor: ...


def run_layers(layers: Sequence[Layer], hidden: Tensor, batch: Batch, caches: Sequence[LayerCache]) -> Tensor:
    for layer, cache in zip(layers, caches, strict=True):
        hidden = layer.forward(hidden, batch, cache)
    return hidden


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
        self.kernels, self.ranks, self.dtype = loader.kernels, loader.ranks, loader.dtype
        self.config, self.norm = config, norm
        self.embedding_scale, self.logit_scale = embedding_scale, logit_scale
        count, first, last = config.num_hidden_layers, self.ranks.stage == 0, self.ranks.is_last
        self.own = self.ranks.layers(count, head=config.vocab_size / (12 * config.hidden_size))
        self.elsewhere = [f"model.layers.{index}." for index in range(count) if index not in self.own]  # their names
        self.elsewhere += [EMBEDDING] * (not first) + [HEAD] * (not last)
        self.adapted = bool(loader.adapters)
        if first or last:  # on the last stage, a tied head and the drafts need it
            self.embedding = TokenTable(loader / EMBEDDING, config.vocab_size, config.hidden_size)
        if first:
            self.embedding.adapt(loader, EMBEDDING)
        if last:
            if config.tie_word_embeddings:
                self.lm_head = self.embedding.unless_replaced(loader / HEAD)
            else:
                self.lm_head = TokenTable(loader / HEAD, config.vocab_size, config.hidden_size)
            self.lm_head.adapt(loader, HEAD)
        self.layers = [load_layer(loader / "model.layers" / index, index) for index in self.own]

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
    ) -> tuple[Tensor, Tensor]:
        """`forward`, and a draft's features: the inputs of the layers `taps` side by side, or with none the same.

        A stage before the last gives instead, as its features, what the next one takes as `received`: its states, and
        beside them the inputs tapped so far.
        """
        if received is None:
            hidden, tapped = self.embedding.embed(tokens, self.embedding_scale, batch.adapters), {}
        else:
            hidden, *earlier = (part.contiguous() for part in received.split(self.config.hidden_size, dim=1))
            tapped = dict(zip(sorted(set(taps)), earlier, strict=False))
        for index, layer, cache in zip(self.own, self.layers, caches, strict=True):
            if index in taps:
                tapped[index] = hidden
            hidden = layer.forward(hidden, batch, cache)
        if not self.ranks.is_last:
            return hidden, torch.cat([hidden, *tapped.values()], dim=1)
        tapped[self.own.stop] = hidden  # the input of the final norm
        hidden = self.kernels.norm(hidden, self.norm)
        return hidden, torch.cat([tapped[index] for index in taps], dim=1) if taps else hidden

    def logits(self, hidden: Tensor, adapters: Tensor | None = None) -> Tensor:
        """The logits of this rank's tokens."""
        return self.lm_head.logits(hidden, self.logit_scale, adapters)

    def whole_logits(self, hidden: Tensor, adapters: Tensor | None = None) -> Tensor:
        """The logits of all tokens, on every rank."""
        return self.ranks.join(self.logits(hidden, adapters), self.config.vocab_size)

    @cached_property
    def fingerprint(self) -> str:
        """Names these weights by the final norm's, which are whole and in fp32 on every rank."""
        weight = self.norm.weight.tolist()
        return hashlib.sha256(struct.pack(f"<{len(weight)}f", *weight)).hexdigest()


class Architecture(DecoderConfig):
    """The config of a target model, which knows how to load it."""

    @abstractmethod
    def load(self, loader: Loader) -> Decoder: ...
