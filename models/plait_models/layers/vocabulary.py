"""The embedding and the output head, split by vocabulary."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from plait_models.adapters import Adapter
from plait_models.config import TensorNames
from plait_models.layers.projection import Lora, Projection
from plait_models.loader import Loader, Piece

EMBEDDING = TensorNames().embedding
HEAD = TensorNames().head


class GivenEmbeddings(NamedTuple):
    """Vectors that a prompt brought in place of some tokens. They are not yet scaled."""

    at: Tensor  # [rows] among a step's tokens
    vectors: Tensor  # [rows, width] fp32


class TokenTable:
    """A vector for each token: an embedding, an output head, or both."""

    def __init__(self, loader: Loader, vocab_size: int, width: int) -> None:
        self.loader = loader
        self.kernels = loader.kernels
        self.ranks = loader.ranks
        self.vocab_size = vocab_size
        self.width = width
        self.tokens = self.ranks.share(vocab_size, "a vocabulary")
        packer = replace(loader, scheme=None) if loader.scheme == "fp8" else loader  # its error shows most in logits
        stored = loader.stored_matrix("weight", (vocab_size, width), [self.tokens])
        self.matrix = stored or packer.pack(self._read(loader, self.tokens))
        self._embedding_lora: Lora | None = None
        self._head = Projection(self.kernels, self.matrix)

    def adapt(self, root: Loader, module: str, *, head: str = HEAD) -> None:
        """Take what adapters add to `module`, the target's `head` or its embedding. Tying does not tie those."""
        for adapter in root.adapters:
            self._check_copy(module, adapter)
        if root.adapter_room:
            root.adapter_room.checks.append(partial(self._check_copy, module))
        if module == head:
            lora = root.lora([Piece(module, (self.vocab_size, self.width), [self.tokens])])
            self._head = Projection(self.kernels, self.matrix, lora)
        else:
            piece = Piece(module, (self.width, self.vocab_size), columns=[self.tokens])
            self._embedding_lora = root.lora([piece], embedding=True)

    @property
    def has_head_adapters(self) -> bool:
        return self._head.lora is not None and not self._head.lora.is_idle

    def embed(
        self, tokens: Tensor, scale: float = 1.0, adapters: Tensor | None = None, given: GivenEmbeddings | None = None
    ) -> Tensor:
        vectors = self.kernels.embed(tokens, self.matrix, self.tokens.start, scale)
        if (lora := self._embedding_lora) and adapters is not None and not lora.is_idle:
            low = self.kernels.embed(tokens, lora.down, self.tokens.start, 1.0)
            vectors = lora.add(self.kernels, low, adapters, vectors, scale)
        vectors = self.ranks.sum(vectors)
        if given is not None:
            vectors[given.at] = given.vectors * scale
        return vectors

    def logits(self, hidden: Tensor, scale: float = 1.0, adapters: Tensor | None = None) -> Tensor:
        """The logits of this rank's tokens."""
        return self._head(hidden, adapters, scale=scale)

    def unless_replaced(self, loader: Loader) -> "TokenTable":
        """This very table if the loader has no weight or only a copy of it; otherwise the loader's."""
        if loader.has("weight"):
            step = 8192  # in parts, so that a copy never takes memory
            for start in range(0, len(self.tokens), step):
                tokens = self.tokens[start : start + step]
                if not torch.equal(self._read(self.loader, tokens).cpu(), self._read(loader, tokens).cpu()):
                    return TokenTable(loader, self.vocab_size, self.width)
        return self

    def _check_copy(self, module: str, adapter: Adapter) -> None:
        if adapter.copies_of(module):
            adapter.check_copy(module, self.tokens, self._read(self.loader, self.tokens))

    def _read(self, loader: Loader, tokens: range) -> Tensor:
        return loader.read("weight", (self.vocab_size, self.width), 0, [tokens]).to(loader.dtype)
