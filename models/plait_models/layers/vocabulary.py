"""The embedding and the output head, split by vocabulary."""

from dataclasses import replace

import torch
from torch import Tensor

from plait_models.layers.projection import Lora, Projection
from plait_models.loader import Loader, Piece

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


class TokenTable:
    """A vector for each token: an embedding, an output head, or both."""

    def __init__(self, loader: Loader, vocab_size: int, width: int) -> None:
        self.loader, self.vocab_size, self.width = loader, vocab_size, width
        self.kernels, self.ranks = loader.kernels, loader.ranks
        self.tokens = self.ranks.share(vocab_size, "a vocabulary")
        packer = replace(loader, scheme=None) if loader.scheme == "fp8" else loader  # its error shows most in logits
        self.matrix = packer.pack(self._read(loader, self.tokens))
        self._embedding_lora: Lora | None = None
        self._head = Projection(self.kernels, self.matrix)

    def adapt(self, root: Loader, module: str) -> None:
        """Take what adapters add to it as the target's `EMBEDDING` or `HEAD`. Tying does not tie those."""
        for adapter in root.adapters:
            adapter.check_copy(module, self.tokens, self._read(self.loader, self.tokens))
        if module == HEAD:
            lora = root.lora([Piece(module, (self.vocab_size, self.width), [self.tokens])])
            self._head = Projection(self.kernels, self.matrix, lora)
        else:
            piece = Piece(module, (self.width, self.vocab_size), columns=[self.tokens])
            self._embedding_lora = root.lora([piece], embedding=True)

    def embed(self, tokens: Tensor, scale: float = 1.0, adapters: Tensor | None = None) -> Tensor:
        kernels, lora, first = self.kernels, self._embedding_lora, self.tokens.start
        vectors = kernels.embed(tokens, self.matrix, first, scale)
        if lora and adapters is not None:
            vectors = lora.add(kernels, kernels.embed(tokens, lora.down, first, 1.0), adapters, vectors, scale)
        return self.ranks.sum(vectors)

    def logits(self, hidden: Tensor, scale: float = 1.0, adapters: Tensor | None = None) -> Tensor:
        """The logits of this rank's tokens."""
        return self._head(hidden, adapters, scale=scale)

    def unless_replaced(self, loader: Loader) -> "TokenTable":
        """This very table if the loader has no weight or only a copy of it; otherwise the loader's."""
        if loader.has("weight"):
            step = 8192  # in parts, so that a copy never takes memory
            for start in range(0, len(self.tokens), step):
                ours, theirs = (self._read(side, self.tokens[start : start + step]) for side in (self.loader, loader))
                if not torch.equal(ours.cpu(), theirs.cpu()):
                    return TokenTable(loader, self.vocab_size, self.width)
        return self

    def _read(self, loader: Loader, tokens: range) -> Tensor:
        return loader.read("weight", (self.vocab_size, self.width), 0, [tokens]).to(loader.dtype)
