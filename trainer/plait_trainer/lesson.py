"""A batch of samples, and the loss that measures a draft's guesses against the target's own distribution."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from plait_models.decoder import Decoder
from plait_trainer.corpus import Sample

_COLUMNS = 2048
_TEMPERATURE = 0.6  # of the teacher: about that of the text, between greedy requests and sampled ones


def column_chances(counts: Tensor) -> Tensor:
    """[vocab_size] how likely each token is to be scored in a lesson, given how often the corpus has it."""
    weights = (counts.double() + 0.2) ** 0.75
    chances = torch.zeros_like(weights)
    for _ in range(8):  # what the cap at 1 takes from frequent tokens goes to the others
        open_ = chances < 1
        chances[open_] = (weights[open_] / weights[open_].sum() * (_COLUMNS - (~open_).sum())).clamp(max=1)
    return chances.float()


class Lesson:
    """The whole lm_head would cost more than the draft itself, so the softmax is sampled (arXiv 1412.2007).

    Its columns are a random set of tokens, and for each position the token that came next. Subtracting the log of a
    token's chance to be drawn makes the best logits for this softmax the best for the whole one.
    """

    def __init__(self, samples: Sequence[Sample], target: Decoder, chances: Tensor) -> None:
        device, lengths = target.kernels.device, [len(sample.tokens) for sample in samples]
        self.offsets = torch.tensor([*accumulate(lengths, initial=0)])
        self.states = torch.cat([sample.states for sample in samples]).to(device).float()
        self.next_tokens = torch.cat([sample.tokens for sample in samples]).to(device).roll(-1)
        self._left = torch.cat([torch.arange(length - 1, -1, -1) for length in lengths]).to(device)
        self._learned = torch.cat([torch.arange(len(s.tokens)) >= s.start - 1 for s in samples]).to(device)

        drawn = torch.rand_like(chances) < chances
        columns = drawn.nonzero()[:, 0].int()
        self._shared, self._own = (target.lm_head.embed(ids, target.logit_scale) for ids in (columns, self.next_tokens))
        self._shared_bias = -chances[columns].log()
        self._own_bias = (-chances[self.next_tokens].log()).masked_fill(drawn[self.next_tokens], -1e4)
        self._teacher = self._logits(self.states / _TEMPERATURE, torch.arange(sum(lengths), device=device)).softmax(1)

    def rows(self, ahead: int) -> Tensor:
        """The positions to learn from whose sample has a state and a next token `ahead` positions on."""
        return (self._learned & (self._left > ahead)).nonzero()[:, 0]

    def loss(self, guesses: Tensor, positions: Tensor) -> Tensor:
        """The mean cross-entropy of guesses of the target's states at these positions."""
        total = F.cross_entropy(self._logits(guesses, positions), self._teacher[positions], reduction="sum")
        return total / max(1, len(positions))

    def _logits(self, states: Tensor, positions: Tensor) -> Tensor:
        own = (states * self._own[positions]).sum(1) + self._own_bias[positions]
        return torch.cat([own[:, None], F.linear(states, self._shared, self._shared_bias)], dim=1)
