"""Drafts each row's next tokens on the device, in the step that samples it."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from plait_models.checkpoint import DraftModel
from plait_models.decoder import Decoder, LayerCache
from plait_models.drafts.eagle import Eagle
from plait_server.inputs import Inputs
from plait_server.sampler import sample


def last_accepted(inputs: Inputs, sampled: Tensor) -> Tensor:
    """For each drafting row, the first sample that its draft did not guess: the router's rule, ahead of time."""
    nodes = inputs.first_samples[:, None] + torch.arange(inputs.shape.width, device=sampled.device)
    missed = (sampled != inputs.guesses)[nodes.clamp(max=len(sampled) - 1)]
    return inputs.first_samples + missed.int().argmax(1)


def draft(
    model: DraftModel, target: Decoder, inputs: Inputs, hidden: Tensor, sampled: Tensor, caches: Sequence[LayerCache]
) -> Tensor:
    """[drafting_rows, draft_size] chains of the draft model's most likely tokens."""
    size = inputs.shape.draft_size
    if isinstance(model, Eagle):
        # Its cache follows every token, drafting or not. True features replace the guessed ones of the last step.
        next_tokens = inputs.next_tokens.index_put((inputs.sample_at,), sampled)
        hidden = model.forward(next_tokens, hidden, inputs.batch, caches)
    if size == 0:
        return sampled[:0]
    last = last_accepted(inputs, sampled)
    features = hidden[inputs.sample_at[last]]
    if not isinstance(model, Eagle):
        return sample(model.logits(features)[:, :size].flatten(0, 1).contiguous(), target.lm_head).view(-1, size)

    starts = inputs.sampling.positions[last]
    tokens = [sample(model.logits(features), model.lm_head)]
    for ahead in range(size - 1):
        features = model.forward(tokens[-1], features, replace(inputs.draft_batch, starts=starts + ahead), caches)
        tokens.append(sample(model.logits(features), model.lm_head))
    return torch.stack(tokens, dim=1)
