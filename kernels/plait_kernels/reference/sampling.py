"""Sampling by the Gumbel-max trick, with noise that is a function of (seed, position, token)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from plait_kernels.operands import Sampling

_WORD = 0xFFFFFFFF


def _mix(x: Tensor) -> Tensor:
    """Chris Wellons's lowbias32 permutation, on 32-bit words held in int64."""
    x = x & _WORD
    x = ((x ^ (x >> 16)) * 0x7FEB352D) & _WORD
    x = ((x ^ (x >> 15)) * 0x846CA68B) & _WORD
    return x ^ (x >> 16)


def gumbel_noise(sampling: Sampling, tokens: Tensor) -> Tensor:
    """[samples, tokens]"""
    low, high, position = (part.long()[:, None] for part in (sampling.seed_low, sampling.seed_high, sampling.positions))
    first = _mix(low + _mix(high + _mix(position + 0x1E3779B9)))
    second = _mix(high + _mix(low + _mix(position + 0x3C6EF372)))
    bits = _mix(_mix(tokens + first) ^ second)
    # Winners have a small `uniform`, where fp32 keeps all 32 bits; -log(-log(u)) would cut the tail at 24.
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def cutoff(logits: Tensor, sampling: Sampling) -> Tensor:
    vocab = logits.shape[1]
    ordered = logits.sort(descending=True).values
    top_k = torch.where(sampling.top_k > 0, sampling.top_k.clamp(max=vocab), vocab).long()
    in_top_k = ordered >= ordered.gather(1, top_k[:, None] - 1)
    greedy = sampling.temperature == 0
    scaled = ordered.double() / sampling.temperature.masked_fill(greedy, 1)[:, None]
    probabilities = scaled.masked_fill(~in_top_k, -torch.inf).softmax(-1)
    mass_above = probabilities.cumsum(-1) - probabilities
    in_top_p = (mass_above < sampling.top_p[:, None]) | (sampling.top_p[:, None] >= 1)
    kept = (in_top_k & in_top_p).sum(-1, keepdim=True).clamp(min=1)
    unfiltered = greedy | ((sampling.top_k == 0) & (sampling.top_p >= 1))
    return ordered.gather(1, kept - 1)[:, 0].masked_fill(unfiltered, -torch.inf)


def sample(logits: Tensor, sampling: Sampling | None, first_token: int, least: Tensor | None) -> tuple[Tensor, Tensor]:
    scores = logits
    if sampling is not None:
        noise = gumbel_noise(sampling, first_token + torch.arange(logits.shape[1], device=logits.device))
        temperature = sampling.temperature[:, None]
        scores = torch.where(temperature > 0, logits / temperature + noise, logits)
    if least is not None:
        scores = scores.masked_fill(logits < least[:, None], -torch.inf)
    best, index = scores.max(-1)
    return best, (index + first_token).int()


def candidates(logits: Tensor, token_ids: Tensor, sampling: Sampling, count: int) -> tuple[Tensor, Tensor, Tensor]:
    tokens, columns = token_ids.sort()  # with the stable sort below, the lowest token wins a tie
    scores = logits[:, columns] + sampling.temperature[:, None] * gumbel_noise(sampling, tokens)
    scores = F.pad(scores.masked_fill(scores.isnan(), -torch.inf), (0, count), value=-torch.inf)
    best, index = (part[:, :count].contiguous() for part in scores.sort(descending=True, stable=True))
    return best, tokens[index.clamp(max=len(tokens) - 1)], scores.logsumexp(-1)
