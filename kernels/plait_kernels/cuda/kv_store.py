"""What comes before attention: the QK norm, the rotation, and the write to the pages."""

import torch
import triton.language as tl
from torch import Tensor

from plait_kernels.batch import PAGE_SIZE, Batch, KVCache
from plait_kernels.cuda.kv_formats import store_vectors
from plait_kernels.cuda.launch import await_inputs, cdiv, kernel, launch, padded
from plait_kernels.cuda.lineage import count_nodes
from plait_kernels.operands import Attention
from plait_kernels.variants import Variant


@kernel
def store_kv_kernel(
    qkv, gain, frequencies, queries, keys, values, key_scales, value_scales,
    offsets, slots, starts, token_rows, lineage, page_table, table_width, tokens, decode_rows, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    CENTERED: tl.constexpr, INTERLEAVED: tl.constexpr, BV: tl.constexpr, BD: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """(u, w) -> (u cos - w sin, w cos + u sin) for each pair of a normalised query or key; values pass unchanged.

    A program takes BV of the head vectors in qkv, and stores each in `queries` or in its page.
    """
    await_inputs(DEPENDENT)
    vector = tl.program_id(0).to(tl.int64) * BV + tl.arange(0, BV)[:, None]
    token, head = vector // (HEADS + 2 * KV_HEADS), vector % (HEADS + 2 * KV_HEADS)
    row = tl.load(token_rows + token, token < tokens, -1)
    live = row >= 0
    start = tl.load(starts + row, live, 0)
    place = start + (token - tl.load(offsets + row, live, 0)).to(tl.int32)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS

    HALF: tl.constexpr = (DIM + 1) // 2
    pair = tl.arange(0, BD)[None, :]
    if INTERLEAVED:
        i, j = 2 * pair, 2 * pair + 1
    else:
        i, j = pair, pair + HALF
    has_u, has_w = live & (pair < HALF), live & (j < DIM)
    u = tl.load(qkv + vector * DIM + i, has_u, 0.0).to(tl.float32)
    w = tl.load(qkv + vector * DIM + j, has_w, 0.0).to(tl.float32)

    slot = tl.load(slots + row, live, 0).to(tl.int64)
    page = tl.load(page_table + slot * table_width + place // PAGE, live, 0).to(tl.int64)
    entry = (page * PAGE + place % PAGE) * KV_HEADS
    NARROW: tl.constexpr = keys.dtype != queries.dtype
    value = entry + head - HEADS - KV_HEADS
    store_vectors(values, value_scales, value, i, j, u, w, has_u & is_value, has_w & is_value, DIM, NARROW)

    has_u, has_w = has_u & ~is_value, has_w & ~is_value
    if gain is not None:
        if CENTERED:
            mean = tl.sum(u + w, 1)[:, None] / DIM
            u, w = tl.where(has_u, u - mean, 0.0), tl.where(has_w, w - mean, 0.0)
        factor = tl.rsqrt(tl.sum(u * u + w * w, 1)[:, None] / DIM + eps)
        u *= factor * tl.load(gain + head * DIM + i, has_u, 0.0)
        w *= factor * tl.load(gain + head * DIM + j, has_w, 0.0)
    if frequencies is not None:
        position = place
        if lineage is not None:
            depth = count_nodes(tl.load(lineage + token, live, 0)) - 1
            position = tl.where(row < decode_rows, start + depth, place)
        angle = position.to(tl.float32) * tl.load(frequencies + pair, pair < HALF, 0.0)
        cos, sin = tl.cos(angle), tl.sin(angle)
        u, w = u * cos - w * sin, w * cos + u * sin
    query, key = queries + (token * HEADS + head) * DIM, entry + head - HEADS
    tl.store(query + i, u, has_u & is_query)
    tl.store(query + j, w, has_w & is_query)
    store_vectors(keys, key_scales, key, i, j, u, w, has_u & ~is_query, has_w & ~is_query, DIM, NARROW)


def store_kv(
    qkv: Tensor, layer: Attention, batch: Batch, cache: KVCache, variant: Variant, dtype: torch.dtype | None = None
) -> Tensor:
    """Returns the queries, [tokens, heads, head_dim] in `dtype`, which by default is the cache's."""
    queries = torch.empty(len(qkv), layer.heads, layer.head_dim, dtype=dtype or cache.keys.dtype, device=qkv.device)
    norm, rope = layer.qk_norm, layer.rope
    pairs = padded(cdiv(layer.head_dim, 2))
    vectors = padded(512 // pairs)
    lineage = batch.lineage if rope and batch.decode_rows else None
    launch(store_kv_kernel, (cdiv(len(qkv) * (layer.heads + 2 * layer.kv_heads), vectors),), variant)(
        qkv, norm.weight if norm else None, rope.frequencies if rope else None, queries,
        cache.keys, cache.values, cache.key_scales, cache.value_scales,
        batch.offsets, batch.slots, batch.starts, batch.token_rows, lineage,
        batch.page_table, batch.page_table.stride(0), len(qkv), batch.decode_rows, float(norm.eps) if norm else 0.0,
        layer.heads, layer.kv_heads, layer.head_dim, PAGE_SIZE,
        bool(norm and norm.centered), bool(rope and rope.interleaved), vectors, pairs,
    )  # fmt: skip
    return queries
