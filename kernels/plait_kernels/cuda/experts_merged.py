"""Experts for a batch of up to a few hundred tokens, in four launches: route, up, down and combine.

The steps of `experts_grouped.py` are merged. The norm and the router run with the routing, each program finds its
expert's tokens by itself, and the shared MLP runs beside the experts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait_kernels.cuda import routing
from plait_kernels.cuda.experts_grouped import combine
from plait_kernels.cuda.launch import await_inputs, cdiv, kernel, launch, padded
from plait_kernels.cuda.norms import normalize_parts
from plait_kernels.cuda.products import activate, fit_tiles, multiply, store_outputs
from plait_kernels.cuda.weights import LEAST_DEPTH, product_dtype, product_type, weight_and_bias, weight_of
from plait_kernels.operands import MLP, Experts, Matrix, Norm
from plait_kernels.variants import Variant, token_range

_ROUTED_ELEMENTS = 8192  # of x, that one program normalises at once
_ROUTER_STEP = 16384  # bytes of the router's weight


@kernel
def norm_and_route_kernel(
    x, gain, router, bias, normed, ranks, shares, tokens, eps,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, CENTERED: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    TYPE: tl.constexpr, TOKENS: tl.constexpr, PARTS: tl.constexpr, COLUMNS: tl.constexpr,
    BE: tl.constexpr, BK: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """normed = norm(x), then ranks[expert, token] and shares[pick] from normed @ router.T. A program takes TOKENS."""
    first = tl.program_id(0) * TOKENS
    end = tl.minimum(first + TOKENS, tokens)
    await_inputs(DEPENDENT)
    normalize_parts(
        x, gain, normed, first * GROUPS, end * GROUPS, eps, GROUPS, WIDTH // GROUPS, CENTERED, PARTS, COLUMNS
    )
    tl.debug_barrier()  # threads now read what others of this program wrote

    t, e = first + tl.arange(0, 16), tl.arange(0, BE)
    y = multiply(normed + t * WIDTH, t < end, None, 0.0, router, e, e < EXPERTS, 0, WIDTH, WIDTH, TYPE, BK)
    logits, expert = activate(y, 0, bias, EXPERTS, False)
    rank, share = routing.top_k(logits, EXPERTS, TOP_K)
    token = t[:, None]
    tl.store(ranks + expert * tokens + token, rank, (token < end) & (expert < EXPERTS))
    tl.store(shares + token * TOP_K + rank, share, (token < end) & (rank < TOP_K))


@triton.jit
def _run_expert(
    expert, first, x, stack, ranks, out, tokens,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GATED: tl.constexpr, TYPE: tl.constexpr, TOP_K: tl.constexpr,
    BT: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """BN of the expert's weight rows from `first`, for all of its picks, BM at a time."""
    ROWS: tl.constexpr = 2 * OUTPUTS if GATED else OUTPUTS
    t, n = tl.arange(0, BT), first + tl.arange(0, BN)
    rank = tl.load(ranks + expert * tokens + t, t < tokens, TOP_K)
    picked = (rank < TOP_K).to(tl.int32)
    place = tl.where(rank < TOP_K, tl.cumsum(picked, 0) - 1, -1)  # of each token among the expert's
    size = tl.sum(picked)
    for done in range(0, size, BM):
        member = done + tl.arange(0, BM)
        pick = tl.sum(tl.where(place[None, :] == member[:, None], (t * TOP_K + rank)[None, :], 0), 1)
        x_rows = x + (pick // TOP_K if GATED else pick) * INPUTS
        live = member < size
        y = multiply(x_rows, live, None, 0.0, stack, expert * ROWS + n, n < ROWS, 0, INPUTS, INPUTS, TYPE, BK)
        store_outputs(y, pick, live, first, None, None, out, OUTPUTS, 1.0, GATED)


@kernel
def merged_linear_kernel(
    x, stack, ranks, out, shared_x, shared, shared_bias, shared_out, tokens,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, SHARED_INPUTS: tl.constexpr, SHARED_OUTPUTS: tl.constexpr,
    GATED: tl.constexpr, TYPE: tl.constexpr, TOP_K: tl.constexpr,
    BT: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """out[pick] = gate(x @ stack[expert].T), and shared_out = gate(shared_x @ shared.T + shared_bias).

    x has a row for each token if GATED, and else for each pick. A program takes BN weight rows, with BM tokens of the
    shared MLP or with all the picks of one expert. The shared MLP's come first, as they may be the longest.
    """
    TILES: tl.constexpr = ((2 * OUTPUTS if GATED else OUTPUTS) + BN - 1) // BN
    SHARED_ROWS: tl.constexpr = 2 * SHARED_OUTPUTS if GATED else SHARED_OUTPUTS
    token_tiles = (tokens + BM - 1) // BM
    tile = tl.program_id(0) - token_tiles * ((SHARED_ROWS + BN - 1) // BN)
    await_inputs(DEPENDENT)
    if SHARED_ROWS > 0 and tile < 0:
        t = tl.program_id(0) % token_tiles * BM + tl.arange(0, BM)
        first = tl.program_id(0) // token_tiles * BN
        n = first + tl.arange(0, BN)
        y = multiply(
            shared_x + t * SHARED_INPUTS, t < tokens, None, 0.0, shared, n, n < SHARED_ROWS,
            0, SHARED_INPUTS, SHARED_INPUTS, TYPE, BK,
        )  # fmt: skip
        store_outputs(y, t, t < tokens, first, shared_bias, None, shared_out, SHARED_OUTPUTS, 1.0, GATED)
    else:
        _run_expert(
            tile // TILES, tile % TILES * BN, x, stack, ranks, out, tokens,
            INPUTS, OUTPUTS, GATED, TYPE, TOP_K, BT, BM, BN, BK,
        )  # fmt: skip


def feed_forward(
    variant: Variant, x: Tensor, mlp: MLP | None, experts: Experts, norm: Norm, residual: Tensor | None, scale: float
) -> Tensor:
    normed, ranks, shares = _norm_and_route(variant, x, experts, norm)
    up, down = (mlp.gate_up, mlp.down) if mlp else (None, None)
    hidden, shared_hidden = _project(variant, normed, experts.stack.gate_up, normed, up, ranks, experts.top_k)
    results, shared_results = _project(variant, hidden, experts.stack.down, shared_hidden, down, ranks, experts.top_k)
    return combine(variant, results, shares, shared_results, residual, scale)


def _norm_and_route(variant: Variant, x: Tensor, experts: Experts, norm: Norm) -> tuple[Tensor, Tensor, Tensor]:
    (tokens, width), router = x.shape, experts.router
    normed = torch.empty_like(x, dtype=product_dtype(router))
    ranks = x.new_empty(router.outputs, tokens, dtype=torch.int32)
    shares = x.new_empty(tokens, experts.top_k, dtype=torch.float32)
    groups, columns = padded(norm.groups), padded(width // norm.groups)
    each = padded(_ROUTED_ELEMENTS // (groups * columns), most=16)
    rows = padded(router.outputs, 16)
    depth = padded(min(width, _ROUTER_STEP // (rows * normed.itemsize)), LEAST_DEPTH, 128)
    launch(norm_and_route_kernel, (cdiv(tokens, each),), variant)(
        x, norm.weight, *weight_and_bias(router), normed, ranks, shares, tokens, float(norm.eps),
        width, norm.groups, norm.centered, router.outputs, experts.top_k,
        product_type(router), each, each * groups, columns, rows, depth, num_warps=8, num_stages=5,
    )  # fmt: skip
    return normed, ranks, shares


def _project(
    variant: Variant,
    x: Tensor,
    stack: Matrix,
    shared_x: Tensor | None,
    shared: Matrix | None,
    ranks: Tensor,
    top_k: int,
) -> tuple[Tensor, Tensor | None]:
    """One projection of the experts and of the shared MLP. Only the first gives a product's operands."""
    count, tokens = ranks.shape
    dtype = x.dtype if stack.gated else torch.float32
    out = x.new_empty(tokens * top_k, stack.outputs, dtype=dtype)
    shared_out = x.new_empty(tokens, shared.outputs, dtype=dtype) if shared else None
    shared_rows, shared_inputs, shared_outputs = (shared.rows, shared.inputs, shared.outputs) if shared else (0, 0, 0)
    tiles = fit_tiles(variant.tiles, stack.rows, stack.inputs, x.dtype)
    programs = cdiv(tokens, tiles.tokens) * cdiv(shared_rows, tiles.rows) + count * cdiv(stack.rows, tiles.rows)
    most_tokens = max(token_range(tokens), 64)  # the ranges up to there share a build
    launch(merged_linear_kernel, (programs,), variant)(
        x, weight_of(stack), ranks, out, shared_x, *weight_and_bias(shared), shared_out, tokens,
        stack.inputs, stack.outputs, shared_inputs, shared_outputs, stack.gated, product_type(stack), top_k,
        most_tokens, tiles.tokens, tiles.rows, tiles.depth, num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return out, shared_out
