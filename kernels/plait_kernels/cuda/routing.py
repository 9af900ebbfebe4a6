"""From a router's logits to each token's experts and their shares."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait_kernels.cuda.launch import await_inputs, kernel, launch, padded
from plait_kernels.variants import Variant

_TAKEN = tl.constexpr(-(2**31))  # below the key of any logit


@triton.jit
def top_k(logits, EXPERTS: tl.constexpr, TOP_K: tl.constexpr):
    """Each expert's rank in each row of logits, or TOP_K if it is not picked, and its share: the picks' softmax.

    Every row picks TOP_K real experts whatever it holds, since padding may hold NaN.
    """
    e = tl.arange(0, logits.shape[1])[None, :]
    logits = tl.where((logits == logits) & (e < EXPERTS), logits, -float("inf"))
    bits = logits.to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # a warp finds its largest integer in one instruction
    ranks = tl.full(logits.shape, TOP_K, tl.int32)
    for rank in range(TOP_K):
        winner = tl.min(tl.where(keys == tl.max(keys, 1)[:, None], e, EXPERTS), 1)[:, None]
        ranks = tl.where(e == winner, rank, ranks)
        keys = tl.where(e == winner, _TAKEN, keys)
    shares = tl.where(ranks < TOP_K, tl.exp(logits - tl.max(logits, 1)[:, None]), 0.0)
    return ranks, shares / tl.sum(shares, 1)[:, None]


@triton.jit
def route(logits, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BE: tl.constexpr):
    """`top_k` of one token's logits in memory."""
    e = tl.arange(0, BE)
    rank, share = top_k(tl.reshape(tl.load(logits + e, e < EXPERTS, 0.0), [1, BE]), EXPERTS, TOP_K)
    return tl.reshape(rank, [BE]), tl.reshape(share, [BE])


@kernel
def route_kernel(
    logits, chosen, ranks, shares, tokens,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BE: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """shares[token, rank], and either chosen[token, rank] or ranks[expert, token]. A warp routes one token."""
    token, e = tl.program_id(0), tl.arange(0, BE)
    await_inputs(DEPENDENT)
    rank, share = route(logits + token * EXPERTS, EXPERTS, TOP_K, BE)
    tl.store(shares + token * TOP_K + rank, share, rank < TOP_K)
    if chosen is None:
        tl.store(ranks + e * tokens + token, rank, e < EXPERTS)
    else:
        tl.store(chosen + token * TOP_K + rank, e, rank < TOP_K)


def choose_experts(variant: Variant, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each token's `count` experts and their shares, both [tokens, count]."""
    chosen = logits.new_empty(len(logits), count, dtype=torch.int32)
    return chosen, _route(variant, logits, count, chosen, None)


def rank_experts(variant: Variant, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The ranks [experts, tokens], which are `count` for an expert that is not picked, and the shares."""
    ranks = logits.new_empty(logits.shape[::-1], dtype=torch.int32)
    return ranks, _route(variant, logits, count, None, ranks)


def _route(variant: Variant, logits: Tensor, count: int, chosen: Tensor | None, ranks: Tensor | None) -> Tensor:
    tokens, experts = logits.shape
    shares = logits.new_empty(tokens, count)
    launch(route_kernel, (tokens,), variant)(
        logits, chosen, ranks, shares, tokens, experts, count, padded(experts, 32), num_warps=1
    )
    return shares
