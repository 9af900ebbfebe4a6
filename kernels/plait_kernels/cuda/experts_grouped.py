"""Experts for many tokens, grouped so that an expert's weights serve all of its tokens at once.

A pick is one token's use of one expert, numbered token * top_k + rank. The groups' sizes stay on the device and
every grid allows for the worst case, so this path can be captured too. There are no atomics.
"""

import torch
import triton.language as tl
from torch import Tensor

from plait_kernels.cuda.launch import await_inputs, cdiv, kernel, launch, padded
from plait_kernels.cuda.linear import linear, run_mlp
from plait_kernels.cuda.norms import normalize
from plait_kernels.cuda.products import fit_tiles, multiply, store_outputs
from plait_kernels.cuda.routing import rank_experts
from plait_kernels.cuda.weights import product_dtype, product_type, weight_of
from plait_kernels.operands import MLP, Experts, Matrix, Norm
from plait_kernels.variants import Selector, Variant


@kernel
def rank_kernel(
    chosen, ranks, tokens,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BE: tl.constexpr, BK: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """ranks[expert, token] = the expert's place among the token's chosen ones, or TOP_K. A program takes one token."""
    token, e, rank = tl.program_id(0), tl.arange(0, BE), tl.arange(0, BK)[None, :]
    await_inputs(DEPENDENT)
    picks = tl.load(chosen + token * TOP_K + rank, rank < TOP_K, -1)
    tl.store(ranks + e * tokens + token, tl.min(tl.where(picks == e[:, None], rank, TOP_K), 1), e < EXPERTS)


@kernel
def group_kernel(ranks, members, sizes, tokens, TOP_K: tl.constexpr, BT: tl.constexpr, DEPENDENT: tl.constexpr):
    """members[expert, :sizes[expert]] = the expert's picks, in order. A program lists one expert."""
    expert = tl.program_id(0)
    await_inputs(DEPENDENT)
    size = 0
    for first in range(0, tokens, BT):
        t = first + tl.arange(0, BT)
        rank = tl.load(ranks + expert * tokens + t, t < tokens, TOP_K)
        picked = (rank < TOP_K).to(tl.int32)
        tl.store(members + expert * tokens + size + tl.cumsum(picked, 0) - 1, t * TOP_K + rank, rank < TOP_K)
        size += tl.sum(picked)
    tl.store(sizes + expert, size)


@kernel
def grouped_linear_kernel(
    x, stack, members, sizes, out, tokens, outputs,
    INPUTS: tl.constexpr, GATED: tl.constexpr, SQUARED: tl.constexpr, TYPE: tl.constexpr,
    PICKS_PER_ROW: tl.constexpr, EXPERTS: tl.constexpr,
    BE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """out[pick] = gate(x[pick // PICKS_PER_ROW] @ stack[expert].T). A program takes BM picks and BN weight rows.

    With SQUARED, relu(.)^2 takes the place of the gate.
    The experts' tiles of picks are numbered end to end, and a program counts its way to its own.
    """
    e, tile = tl.arange(0, BE), tl.program_id(1)
    await_inputs(DEPENDENT)
    tiles = (tl.load(sizes + e, e < EXPERTS, 0) + BM - 1) // BM
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32))
    if expert >= EXPERTS:
        return
    member = (tile - tl.sum(tl.where(before, tiles, 0))) * BM + tl.arange(0, BM)
    live = member < tl.load(sizes + expert)
    pick = tl.load(members + expert * tokens + member, live, 0).to(tl.int64)
    x_rows = x + pick // PICKS_PER_ROW * INPUTS
    first, rows = tl.program_id(0) * BN, 2 * outputs if GATED else outputs
    n = first + tl.arange(0, BN)
    y = multiply(x_rows, live, None, 0.0, stack, expert * rows + n, n < rows, 0, INPUTS, INPUTS, TYPE, BK)
    if SQUARED:
        y = tl.where(y < 0, 0.0, y * y)
    store_outputs(y, pick, live, first, None, None, out, outputs, 1.0, GATED)


@kernel
def combine_kernel(
    results, shares, shared, residual, out, scale,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, BN: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """out = residual + scale * (shared + sum of share * result over a token's picks). A program takes BN outputs."""
    token, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BN + tl.arange(0, BN)
    await_inputs(DEPENDENT)
    y = tl.full([BN], 0.0, tl.float32)
    for rank in tl.static_range(TOP_K):
        pick = token * TOP_K + rank
        y += tl.load(shares + pick) * tl.load(results + pick * WIDTH + n, n < WIDTH, 0.0).to(tl.float32)
    if shared is not None:
        y += tl.load(shared + token * WIDTH + n, n < WIDTH, 0.0)
    y *= scale
    if residual is not None:
        y += tl.load(residual + token * WIDTH + n, n < WIDTH, 0.0)
    tl.store(out + token * WIDTH + n, y, n < WIDTH)


def feed_forward(
    selector: Selector,
    variant: Variant,
    x: Tensor,
    mlp: MLP | None,
    experts: Experts,
    norm: Norm,
    residual: Tensor | None,
    scale: float,
) -> Tensor:
    x = normalize(variant, x, norm, product_dtype(experts.router))
    if mlp is not None:
        residual = run_mlp(selector, x, mlp, None, residual, scale)
    ranks, shares = rank_experts(variant, linear(selector, x, experts.router), experts.top_k)
    return _run_ranked(variant, x, experts.stack, ranks, shares, residual, scale)


def run_chosen(
    variant: Variant, x: Tensor, stack: MLP, chosen: Tensor, shares: Tensor, residual: Tensor | None
) -> Tensor:
    tokens, top_k = chosen.shape
    count = len(stack.down.data)
    ranks = chosen.new_empty(count, tokens)
    launch(rank_kernel, (tokens,), variant)(chosen, ranks, tokens, count, top_k, padded(count, 32), padded(top_k))
    return _run_ranked(variant, x.to(product_dtype(stack.gate_up)), stack, ranks, shares, residual, 1.0)


def _run_ranked(
    variant: Variant, x: Tensor, stack: MLP, ranks: Tensor, shares: Tensor, residual: Tensor | None, scale: float
) -> Tensor:
    count, tokens = ranks.shape
    top_k = shares.shape[1]
    members = torch.empty_like(ranks)
    sizes = ranks.new_empty(count)
    launch(group_kernel, (count,), variant)(ranks, members, sizes, tokens, top_k, 1024)
    hidden = _grouped_linear(variant, x, stack.gate_up, members, sizes, top_k, squared=not stack.gate_up.gated)
    results = _grouped_linear(variant, hidden, stack.down, members, sizes, 1, squared=False)
    return combine(variant, results, shares, None, residual, scale)


def combine(
    variant: Variant, results: Tensor, shares: Tensor, shared: Tensor | None, residual: Tensor | None, scale: float
) -> Tensor:
    (tokens, top_k), width = shares.shape, results.shape[1]
    out = shares.new_empty(tokens, width)
    columns = padded(width, most=1024)
    launch(combine_kernel, (tokens, cdiv(width, columns)), variant)(
        results, shares, shared, residual, out, float(scale), width, top_k, columns
    )
    return out


def _grouped_linear(
    variant: Variant, x: Tensor, stack: Matrix, members: Tensor, sizes: Tensor, picks_per_row: int, *, squared: bool
) -> Tensor:
    (count, tokens), picks = members.shape, len(x) * picks_per_row
    out = x.new_empty(picks, stack.outputs)
    tiles = fit_tiles(variant.tiles, stack.rows, stack.inputs, product_dtype(stack))
    most_tiles = picks // tiles.tokens + min(count, picks)  # each expert in use may end with a part of a tile
    launch(grouped_linear_kernel, (cdiv(stack.rows, tiles.rows), most_tiles), variant)(
        x, weight_of(stack), members, sizes, out, tokens, stack.outputs,
        stack.inputs, stack.gated, squared, product_type(stack), picks_per_row, count, padded(count, 32),
        tiles.tokens, tiles.rows, tiles.depth,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return out
