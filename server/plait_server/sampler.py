"""Samples from logits that are split by vocabulary. Every rank ends with the same tokens."""

import torch
from torch import Tensor

from plait_kernels.operands import Sampling
from plait_models.layers.vocabulary import TokenTable


def sample(logits: Tensor, head: TokenTable, sampling: Sampling | None = None, *, filtered: bool = False) -> Tensor:
    """An int32 token for each row of this rank's logits; the most likely one without `sampling`."""
    kernels, ranks = head.kernels, head.ranks
    if filtered and sampling is not None:  # top-k and top-p need the whole row
        logits = ranks.join(logits, head.vocab_size)
        return kernels.sample(logits, sampling, cutoff=kernels.cutoff(logits, sampling))[1]
    scores, tokens = kernels.sample(logits, sampling, head.tokens.start)
    if ranks.size == 1:
        return tokens
    # The noise belongs to the token, not the rank, so the best of the ranks' best is the sample.
    score_bits, tokens = ranks.stack(torch.stack([scores.view(torch.int32), tokens])).unbind(1)
    return tokens.gather(0, score_bits.view(torch.float32).argmax(0, keepdim=True))[0]
