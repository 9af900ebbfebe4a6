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
from plait_models.layers.vocabulary import TokenTable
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
        self.embedding = TokenTable(loader / "model.embed_tokens", config.vocab_size, config.hidden_size)
        if config.tie_word_embeddings:
            self.lm_head = self.embedding.unless_replaced(loader / "lm_head")
        else:
            self.lm_head = TokenTable(loader / "lm_head", config.vocab_size, config.hidden_size)
        self.layers = [load_layer(loader / "model.layers" / index, index) for index in range(config.num_hidden_layers)]

    def forward(self, tokens: Tensor, batch: Batch, caches: Sequence[LayerCache]) -> Tensor:
        """[tokens, hidden_size] after the final norm."""
        return self.forward_tapped(tokens, batch, caches, ())[0]

    def forward_tapped(
        self, tokens: Tensor, batch: Batch, caches: Sequence[LayerCache], taps: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """`forward`, and a draft's features: the inputs of the layers `taps` side by side, or with none the same."""
        hidden, tapped = self.embedding.embed(tokens, self.embedding_scale), {}
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            if index in taps:
                tapped[index] = hidden
            hidden = layer.forward(hidden, batch, cache)
        tapped[len(self.layers)] = hidden  # the input of the final norm
        hidden = self.kernels.norm(hidden, self.norm)
        return hidden, torch.cat([tapped[index] for index in taps], dim=1) if taps else hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """The logits of this rank's tokens."""
        return self.lm_head.logits(hidden, self.logit_scale)

    def whole_logits(self, hidden: Tensor) -> Tensor:
        """The logits of all tokens, on every rank."""
        return self.ranks.join(self.logits(hidden), self.config.vocab_size)

    @cached_property
    def fingerprint(self) -> str:
        """Names these weights by the final norm's, which are whole and in fp32 on every rank."""
        weight = self.norm.weight.tolist()
        return hashlib.sha256(struct.pack(f"<{len(weight)}f", *weight)).hexdigest()


class Architecture(DecoderConfig):
    """The config of a target model, which knows how to load it."""

    @abstractmethod
    def load(self, loader: Loader) -> Decoder: ...
