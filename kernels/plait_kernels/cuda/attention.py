"""Causal attention over pages that already hold the step's keys and values."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
import triton.language as tl
from torch import Tensor

from plait_kernels.batch import PAGE_SIZE, Batch, KVCache
from plait_kernels.cuda.flash_attn import FlashAttention
from plait_kernels.cuda.kv_formats import as_typed, load_vectors
from plait_kernels.cuda.kv_store import store_kv
from plait_kernels.cuda.launch import await_inputs, cdiv, cover_rows, find_tile, kernel, launch, padded, read_row
from plait_kernels.cuda.lineage import count_nodes, descends, from_node
from plait_kernels.operands import Attention
from plait_kernels.variants import Fact, Selector, Variant

_MAX_SPLITS = 64
_LEAST_KEYS = 128  # of the longest row, in a split
_HEADROOM = tl.constexpr(64.0)  # keeps a weight times a small scale from vanishing in float16


@kernel
def attend_kernel(
    queries, keys, values, key_scales, value_scales, out, log_sums,
    offsets, slots, starts, lineage, page_table, table_width, first_row, end_row, row_tiles, splits, scale,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr, PAGE: tl.constexpr,
    DECODE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """out = softmax(scale * q K^T) V by the online softmax, in base 2.

    A program takes BM of a row's (token, head) pairs that share a KV head, and one of `splits` stretches of the
    keys that they see. With `log_sums` it also stores the log of its softmax's denominator, for `merge_kernel`.
    Keys and values outside the stretch are never loaded, since they may be NaN. With `lineage` the rows are trees.
    The scales of int8 pages multiply the scores and the weights, which are fewer than the entries.
    """
    await_inputs(DEPENDENT)
    kv_head, split = tl.program_id(1), tl.program_id(2)
    row, first = find_tile(tl.program_id(0), offsets, first_row, end_row, row_tiles, DECODE, BM, GROUP)
    begin, count, slot, start = read_row(row, offsets, slots, starts)
    if first >= count * GROUP:
        return
    m, d = first + tl.arange(0, BM), tl.arange(0, BD)[None, :]
    live, place = m < count * GROUP, start + m // GROUP
    vector = ((begin + m // GROUP) * KV_HEADS + kv_head) * GROUP + m % GROUP
    q = tl.load(queries + vector[:, None] * DIM + d, live[:, None] & (d < DIM), 0.0)

    position, least_position = place, start + first // GROUP
    if lineage is not None:
        path = tl.load(lineage + begin + m // GROUP, live, 0)
        position, least_position = start + count_nodes(path) - 1, start

    oldest = 0 if WINDOW is None else tl.maximum(least_position - WINDOW + 1, 0)
    end = start + tl.minimum((first + BM - 1) // GROUP + 1, count)
    stretch = (end - oldest + splits * BN - 1) // (splits * BN) * BN
    low = oldest + split * stretch
    high = tl.minimum(low + stretch, end)

    peak = tl.full([BM], -1e30, tl.float32)  # finite, so that a query with no key yet meets no inf - inf
    total = tl.full([BM], 0.0, tl.float32)
    mixed = tl.full([BM, BD], 0.0, tl.float32)
    for first_key in range(low, high, BN):
        n = first_key + tl.arange(0, BN)
        page = tl.load(page_table + slot * table_width + n // PAGE, n < high, 0).to(tl.int64)
        entry = (page * PAGE + n % PAGE) * KV_HEADS + kv_head
        entries = entry[:, None] * DIM + d
        written = (n < high)[:, None] & (d < DIM)
        k, v = load_vectors(keys + entries, written, q.dtype), load_vectors(values + entries, written, q.dtype)
        # A stretch is whole tiles unless it is the last, whose excess keys lie in every live query's future.
        visible = n[None, :] <= place[:, None]
        if lineage is not None:
            node = n[None, :] - start
            visible &= descends(path[:, None], node)
        if WINDOW is not None:
            near = n[None, :] > position[:, None] - WINDOW
            if lineage is not None:
                near = tl.where(node < 0, near, count_nodes(from_node(path[:, None], node)) <= WINDOW)
            visible &= near
        factor = scale if key_scales is None else scale * tl.load(key_scales + entry, n < high, 0.0)[None, :]
        scores = tl.where(visible, tl.dot(q, tl.trans(k), input_precision="ieee") * factor, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(weights, 1)
        if value_scales is not None:
            weights *= tl.load(value_scales + entry, n < high, 0.0)[None, :] * _HEADROOM
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
        peak = new_peak

    if value_scales is not None:
        mixed *= 1 / _HEADROOM
    total = tl.maximum(total, 1.0)  # the peak itself adds 1, so this changes only a query that saw no key
    part = vector * splits + split
    if log_sums is not None:
        tl.store(log_sums + part, peak + tl.log2(total), live)
    if low < high:
        tl.store(out + part[:, None] * DIM + d, mixed / total[:, None], live[:, None] & (d < DIM))


@kernel
def merge_kernel(
    parts, log_sums, out, splits, DIM: tl.constexpr, BS: tl.constexpr, BD: tl.constexpr, DEPENDENT: tl.constexpr
):
    """out = sum of softmax(log_sums) * parts over the splits. A program merges one head of one token."""
    await_inputs(DEPENDENT)
    vector, s, d = tl.program_id(0).to(tl.int64), tl.arange(0, BS)[:, None], tl.arange(0, BD)
    log_sum = tl.load(log_sums + vector * splits + s, s < splits, -float("inf"))
    weight = tl.exp2(log_sum - tl.max(log_sum))
    # A split without keys has no weight, and has left its part unwritten.
    part = tl.load(parts + (vector * splits + s) * DIM + d[None, :], (s < splits) & (weight > 0) & (d < DIM), 0.0)
    tl.store(out + vector * DIM + d, tl.sum(weight * part, 0) / tl.sum(weight), d < DIM)


def attention(
    selector: Selector,
    qkv: Tensor,
    layer: Attention,
    batch: Batch,
    cache: KVCache,
    processors: int,
    library: Callable[[], FlashAttention] | None,
    dtype: torch.dtype | None = None,
    has_e4m3: bool = True,
) -> Tensor:
    """`library` loads flash-attn, if that is installed and suits the GPU. Products are in `dtype`, or the cache's."""
    dtype = dtype or cache.keys.dtype
    narrow = cache.keys.dtype != dtype
    facts = _facts(layer) | {"kv": narrow and str(cache.keys.dtype).removeprefix("torch.")}
    decode = prefill = None
    if batch.decode_rows:
        decode = selector.choose("attention_decode", batch.decode_rows, **facts, trees=batch.lineage is not None)
    if batch.prefills:
        tokens = sum(row.length for row in batch.prefills)
        usable = bool(library) and not narrow and FlashAttention.supports(layer, batch)
        prefill = selector.choose("attention_prefill", tokens, **facts, flash_attn=usable)
        if cache.key_scales is not None and not selector.hopper:  # without wgmma, more keys spill registers
            prefill = replace(prefill, tiles={**prefill.tiles, "keys": 32})

    out = qkv.new_empty(len(qkv), layer.heads * layer.head_dim, dtype=dtype)
    if not (first := decode or prefill):
        return out
    if narrow:
        cache = replace(cache, keys=as_typed(cache.keys, has_e4m3), values=as_typed(cache.values, has_e4m3))
    queries = store_kv(qkv, layer, batch, cache, first, dtype)
    # Decode rows go first: in a graph, their merge may write junk to tokens that turn out to be a prefill row's.
    if decode:
        attend_decode(queries, out, layer, batch, cache, decode, processors)
    if prefill and library and prefill.name == "flash_attn":
        library().attend_prefill(queries, out, layer, batch, cache)
    elif prefill:
        _attend(queries, out, None, layer, batch, cache, prefill, decode=False, splits=1)
    return out


def _facts(layer: Attention) -> dict[str, Fact]:
    rope, norm = layer.rope, layer.qk_norm
    return {
        "heads": layer.heads,
        "kv_heads": layer.kv_heads,
        "head_dim": layer.head_dim,
        "window": layer.window or False,
        "rope": ("interleaved" if rope.interleaved else "halves") if rope else False,
        "qk_norm": ("centered" if norm.centered else "rms") if norm else False,
    }


def attend_decode(
    queries: Tensor, out: Tensor, layer: Attention, batch: Batch, cache: KVCache, variant: Variant, processors: int
) -> None:
    """Few rows would leave most multiprocessors idle, so their keys are split, in a number fixed by the shapes."""
    longest = min(batch.page_table.shape[1] * PAGE_SIZE, layer.window or 1 << 31)
    if variant.name == "whole" or longest <= _LEAST_KEYS:
        _attend(queries, out, None, layer, batch, cache, variant, decode=True, splits=1)
        return
    programs = cover_rows(batch, True, variant.tiles["queries"], layer.heads // layer.kv_heads).total * layer.kv_heads
    wanted = variant.tiles["waves"] * processors
    splits = min(cdiv(wanted, max(programs, 1)), cdiv(longest, _LEAST_KEYS), _MAX_SPLITS)
    tokens = min(batch.prefills[0].offset, len(queries)) if batch.prefills else len(queries)
    vectors = tokens * layer.heads
    parts = out.new_empty(vectors, splits, layer.head_dim, dtype=torch.float32)
    log_sums = parts.new_empty(vectors, splits)
    _attend(queries, parts, log_sums, layer, batch, cache, variant, decode=True, splits=splits)
    launch(merge_kernel, (vectors,), variant)(
        parts, log_sums, out, splits, layer.head_dim, _MAX_SPLITS, padded(layer.head_dim)
    )


def _attend(
    queries: Tensor,
    out: Tensor,
    log_sums: Tensor | None,
    layer: Attention,
    batch: Batch,
    cache: KVCache,
    variant: Variant,
    *,
    decode: bool,
    splits: int,
) -> None:
    group, dim = layer.heads // layer.kv_heads, padded(layer.head_dim, 16)
    query_tile = variant.tiles["queries"]
    key_tile = variant.tiles["keys"]
    if dim > (32 if queries.dtype == torch.float32 else 128):
        # Wide heads and fp32 need small tiles, to fit shared memory and registers.
        query_tile = min(query_tile, 32)
        key_tile = min(key_tile, 32)
    tiles = cover_rows(batch, decode, query_tile, group)
    launch(attend_kernel, (tiles.total, layer.kv_heads, splits), variant)(
        queries, cache.keys, cache.values, cache.key_scales, cache.value_scales, out, log_sums,
        batch.offsets, batch.slots, batch.starts, batch.lineage if decode else None,
        batch.page_table, batch.page_table.stride(0),
        tiles.first_row, tiles.end_row, tiles.row_tiles, splits, layer.scale * math.log2(math.e),
        group, layer.kv_heads, layer.head_dim, layer.window, PAGE_SIZE, decode, query_tile, key_tile, dim,
        num_warps=variant.tiles["warps"], num_stages=variant.tiles["stages"],
    )  # fmt: skip
