"""The embedding and the output head, split by vocabulary."""

import torch
from torch import Tensor

from plait_models.loader import Loader


class TokenTable:
    """A vector for each token: an embedding, an output head, or both."""

    def __init__(self, loader: Loader, vocab_size: int, width: int) -> None:
        self.loader, self.vocab_size, self.width = loader, vocab_size, width
        self.kernels, self.ranks = loader.kernels, loader.ranks
        self.tokens = self.ranks.share(vocab_size, "a vocabulary")
        self.matrix = loader.pack(self._read(loader, self.tokens))

    def embed(self, tokens: Tensor, scale: float = 1.0) -> Tensor:
        return self.ranks.sum(self.kernels.embed(tokens, self.matrix, self.tokens.start, scale))

    def logits(self, hidden: Tensor, scale: float = 1.0) -> Tensor:
        """The logits of this rank's tokens."""
        return self.kernels.linear(hidden, self.matrix, scale=scale)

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
