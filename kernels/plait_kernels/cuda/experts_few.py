"""Experts for a few tokens, which seldom share one: each token streams its own, and the shared MLP, in two launches."""

import triton
import triton.language as tl
from torch import Tensor

from plait_kernels.cuda import four_bits
from plait_kernels.cuda.launch import await_inputs, cdiv, kernel, launch, padded
from plait_kernels.cuda.linear import linear, norm_arguments, prepare_input
from plait_kernels.cuda.products import activate, fit_vector_tile, load_vector, multiply_vector
from plait_kernels.cuda.routing import choose_experts
from plait_kernels.cuda.weights import LEAST_DEPTH, has_4_bits, load_weights, product_dtype, weight_and_bias, weight_of
from plait_kernels.operands import MLP, Experts, Norm
from plait_kernels.variants import Selector, Variant


@kernel
def few_up_kernel(
    x, gain, chosen, shares, stack, shared, shared_bias, hidden, eps,
    WIDTH: tl.constexpr, INNER: tl.constexpr, SHARED: tl.constexpr, TOP_K: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """hidden = share * gate(rms_norm(x) @ gate_up.T) for a token's TOP_K experts, then for the shared MLP.

    A program takes one token and BN rows of one matrix. The shared MLP's programs come first, since only they know
    their weights before the routing has ended.
    """
    token = tl.program_id(1)
    x += token * WIDTH
    hidden += token * (TOP_K * INNER + SHARED)
    TILES: tl.constexpr = (2 * INNER + BN - 1) // BN
    SHARED_TILES: tl.constexpr = (2 * SHARED + BN - 1) // BN
    tile = tl.program_id(0) - SHARED_TILES
    if SHARED > 0 and tile < 0:
        first = tl.program_id(0) * BN
        n = first + tl.arange(0, BN)
        products = multiply_vector(x, gain, eps, shared, n, n < 2 * SHARED, WIDTH, BK, DEPENDENT)
        y, column = activate(products, first, shared_bias, SHARED, True)
        tl.store(hidden + TOP_K * INNER + column, y, column < SHARED)
    else:
        pick, first = tile // TILES, tile % TILES * BN
        n = first + tl.arange(0, BN)
        await_inputs(DEPENDENT)
        expert, share = tl.load(chosen + token * TOP_K + pick), tl.load(shares + token * TOP_K + pick)
        products = multiply_vector(x, gain, eps, stack, expert * 2 * INNER + n, n < 2 * INNER, WIDTH, BK, False)
        y, column = activate(products, first, None, INNER, True)
        tl.store(hidden + pick * INNER + column, y * share, column < INNER)


@triton.jit
def _add_products(
    products, weight, expert, hidden, n,
    WIDTH: tl.constexpr, INNER: tl.constexpr, BK: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """Unrolled, with no reduction and with both loads of one shape, so that no barrier parts the experts' loads."""
    for first in tl.static_range(0, INNER, BK):
        k = tl.broadcast_to(first + tl.arange(0, BK)[None, :], products.shape)
        w = load_weights(weight, expert * WIDTH + n, n < WIDTH, first, INNER, BK)
        if first == 0:
            await_inputs(DEPENDENT)
        products += w.to(tl.float32) * tl.load(hidden + k, k < INNER, 0.0)
    return products


@triton.constexpr_function
def _depth(inputs):
    return min(triton.next_power_of_2(max(inputs, LEAST_DEPTH)), 4096)


@triton.jit
def _multiply_4_bits(stack, chosen, hidden, n, WIDTH: tl.constexpr, INNER: tl.constexpr, TOP_K: tl.constexpr):
    """The experts' rows n, laid end to end, times `hidden`. One alone is too short to keep all threads busy."""
    INPUTS: tl.constexpr = TOP_K * INNER
    BK: tl.constexpr = _depth(INPUTS)
    y = tl.full(n.shape, 0.0, tl.float32)
    for first in tl.static_range(0, INPUTS, BK):
        word = first // 8 + tl.arange(0, BK // 8)[None, :]
        expert = tl.load(chosen + word // (INNER // 8), word < INPUTS // 8, 0).to(tl.int64)
        wanted = (n[:, None] < WIDTH) & (word < INPUTS // 8)
        w = four_bits.load_words(stack, expert * WIDTH + n[:, None], word % (INNER // 8), wanted, INNER)
        y += four_bits.multiply(stack, w, load_vector(hidden, first, INPUTS, BK))
    return y


@kernel
def few_down_kernel(
    hidden, chosen, stack, shared, shared_bias, residual, out, scale,
    WIDTH: tl.constexpr, INNER: tl.constexpr, SHARED: tl.constexpr, TOP_K: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """out = residual + scale * sum of hidden @ down.T over the shared MLP and the experts.

    A program computes BN outputs of one token.
    """
    n, token = tl.program_id(0) * BN + tl.arange(0, BN), tl.program_id(1)
    hidden += token * (TOP_K * INNER + SHARED)
    shared_hidden = hidden + TOP_K * INNER
    if SHARED == 0:
        await_inputs(DEPENDENT)
    if stack.BITS == 4:
        y = tl.full([BN], 0.0, tl.float32)
        if SHARED > 0:
            row = multiply_vector(shared_hidden, None, 0.0, shared, n, n < WIDTH, SHARED, _depth(SHARED), DEPENDENT)
            y = tl.reshape(row, [BN])
        y += _multiply_4_bits(stack, chosen + token * TOP_K, hidden, n, WIDTH, INNER, TOP_K)
    else:
        products = tl.full([BN, BK], 0.0, tl.float32)
        if SHARED > 0:
            products = _add_products(products, shared, 0, shared_hidden, n, WIDTH, SHARED, BK, DEPENDENT)
        for pick in tl.static_range(TOP_K):
            expert = tl.load(chosen + token * TOP_K + pick)
            products = _add_products(products, stack, expert, hidden + pick * INNER, n, WIDTH, INNER, BK, False)
        y = tl.sum(products, 1)
    if shared_bias is not None:
        y += tl.load(shared_bias + n, n < WIDTH, 0.0)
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
    tokens, width = x.shape
    up, down = experts.stack.gate_up, experts.stack.down
    inner, shared = up.outputs, mlp.gate_up.outputs if mlp else 0
    x, fused_norm = prepare_input(variant, x, norm, product_dtype(up))
    gain, eps = norm_arguments(fused_norm)
    logits = linear(selector, x, experts.router, fused_norm)
    chosen, shares = choose_experts(variant, logits, experts.top_k)
    hidden = logits.new_empty(tokens, experts.top_k * inner + shared)
    out = logits.new_empty(tokens, width)

    rows, depth = fit_vector_tile(variant.tiles["up_weights"], 2 * max(inner, shared), up)
    programs = cdiv(2 * shared, rows) + experts.top_k * cdiv(2 * inner, rows)
    launch(few_up_kernel, (programs, tokens), variant)(
        x, gain, chosen, shares, weight_of(up), *weight_and_bias(mlp.gate_up if mlp else None), hidden, eps,
        width, inner, shared, experts.top_k, rows, depth,
        num_warps=variant.tiles["up_warps"],
    )  # fmt: skip

    depth = padded(inner, LEAST_DEPTH, 512)
    rows = variant.tiles["down_weights"] // (256 if has_4_bits(down) else depth)
    launch(few_down_kernel, (cdiv(width, rows), tokens), variant)(
        hidden, chosen, weight_of(down), *weight_and_bias(mlp.down if mlp else None), residual, out, float(scale),
        width, inner, shared, experts.top_k, rows, depth, num_warps=variant.tiles["down_warps"],
    )  # fmt: skip
    return out
