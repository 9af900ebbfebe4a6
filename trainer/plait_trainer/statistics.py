"""What is measured on the corpus before learning starts."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from plait_models.decoder import Decoder
from plait_trainer.corpus import Sample

_STATES = 32768  # enough for their covariance
_COVERED = 0.8  # of the corpus, but nearly all right guesses: rare tokens are seldom guessed
_LEAST_SCORED = 4096


@dataclass(frozen=True)
class Statistics:
    """A few directions hold most of the states' variance. A draft learns much faster from whitened ones."""

    counts: Tensor  # [vocab_size] of each token
    mean: Tensor  # [hidden_size]
    whitener: Tensor  # [hidden_size, hidden_size]
    spread: Tensor  # [] a typical channel's standard deviation
    embedding_spread: Tensor  # []

    @classmethod
    def measure(cls, samples: Iterable[Sample], target: Decoder) -> Self:
        device, counts, kept, size = target.kernels.device, torch.zeros(target.config.vocab_size), [], 0
        for sample in samples:
            tokens = sample.tokens[sample.start :]
            counts.index_add_(0, tokens, torch.ones(len(tokens)))
            if size < _STATES:
                kept.append(sample.states[sample.start :].clone())
                size += len(tokens)
        states = torch.cat(kept).to(device).float()
        covariance = states.T.cov().double()
        typical = covariance.diagonal().median()
        variances, directions = torch.linalg.eigh(covariance)
        whitener = directions * (variances.clamp(min=0) + 0.3 * typical).rsqrt() @ directions.T
        embeddings = target.embedding.embed(counts.multinomial(1024, replacement=True).int().to(device))
        return cls(counts.to(device), states.mean(0), whitener.float(), typical.sqrt().float(), embeddings.std())

    def on_raw_states(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """Fold the whitening into a projection of whitened states."""
        weight = weight @ self.whitener
        return weight, bias - weight @ self.mean

    def scored_vocab_size(self) -> int:
        """How many leading tokens are worth scoring. BPE numbers its tokens from the frequent to the rare."""
        covering = int((self.counts.cumsum(0) < _COVERED * self.counts.sum()).sum()) + 1
        return min(len(self.counts), -(-covering // _LEAST_SCORED) * _LEAST_SCORED)
