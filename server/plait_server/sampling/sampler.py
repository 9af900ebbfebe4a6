"""Samples from logits that are split by vocabulary. Every rank ends with the same tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from plait_kernels.interface import Kernels
from plait_kernels.operands import Sampling
from plait_models.decoder import Decoder
from plait_models.layers.vocabulary import TokenTable
from plait_models.sharding import Ranks
from plait_server.sampling.logits_processors import process_logits
from plait_server.sampling.penalties import PenaltyTables
from plait_server.step.inputs import Inputs
from plait_server.step.rows import Row


class Samples(NamedTuple):
    tokens: Tensor  # [samples] int32
    logits: Tensor | None = None  # [samples, vocabulary] the model's own, if they were gathered
    processed: Tensor | None = None  # the same after the logits processors


def sample_step(
    target: Decoder, inputs: Inputs, hidden: Tensor, penalties: PenaltyTables, host_rows: Sequence[Row]
) -> Samples:
    """A sample after each node of each row.

    `host_rows` has all the step's rows if they need the host. With none, a graph can hold this.
    """
    shape = inputs.shape
    if not shape.samples:
        return Samples(inputs.tokens[:0])
    states, adapters = inputs.at_samples(hidden)
    if not (host_rows or shape.penalized or shape.min_p or shape.scored):
        logits = target.logits_to_sample(states, adapters, inputs.sampling)
        return Samples(sample(logits, target.lm_head, inputs.sampling, filtered=shape.filtered))
    logits = target.whole_logits(states, adapters)
    processed = process_logits(logits, inputs, penalties, host_rows, target.kernels)
    _, tokens = target.kernels.sample(processed, inputs.sampling)
    return Samples(tokens, logits, processed)


def sample(logits: Tensor, head: TokenTable, sampling: Sampling, *, filtered: bool) -> Tensor:
    """An int32 token for each row of this rank's logits."""
    kernels = head.kernels
    ranks = head.ranks
    if filtered:  # top-k and top-p need the whole row
        logits = ranks.join(logits, head.vocab_size)
        return kernels.sample(logits, sampling, cutoff=kernels.cutoff(logits, sampling))[1]
    scores, tokens = kernels.sample(logits, sampling, head.tokens.start)
    if ranks.size == 1:
        return tokens
    # The noise belongs to the token, not the rank, so the best of the ranks' best is the sample.
    score_bits, tokens = ranks.stack(torch.stack([scores.view(torch.int32), tokens])).unbind(1)
    best_rank = score_bits.view(torch.float32).argmax(0, keepdim=True)
    return tokens.gather(0, best_rank)[0]


def likeliest(
    logits: Tensor, token_ids: Tensor, sampling: Sampling, count: int, kernels: Kernels, ranks: Ranks
) -> tuple[Tensor, Tensor]:
    """Each row's `count` best tokens under the sampler's noise, and their shares of the softmax of all scores."""
    scores, tokens, total = kernels.candidates(logits, token_ids, sampling, count)
    total = total[:, None]
    if ranks.size > 1:  # one collective carries all three, as int32
        own = torch.cat([scores.view(torch.int32), tokens, total.view(torch.int32)], dim=1)
        parts = ranks.stack(own).transpose(0, 1).split([count, count, 1], dim=2)
        score_bits, tokens, total_bits = (part.flatten(1) for part in parts)
        scores, order = score_bits.view(torch.float32).sort(descending=True, stable=True)
        scores = scores[:, :count]
        tokens = tokens.gather(1, order[:, :count])
        total = total_bits.view(torch.float32).logsumexp(1, keepdim=True)
    return tokens, (scores - total).exp()
