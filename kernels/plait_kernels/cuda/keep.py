"""Moves each row's accepted path into place: the node of the i-th set bit of `kept` goes to position start + i."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from plait_kernels.batch import MAX_NODES, PAGE_SIZE, Batch, KVCache, MambaCache
from plait_kernels.cuda.kv_formats import as_typed
from plait_kernels.cuda.launch import await_inputs, cdiv, kernel, launch, layer_pool, padded, read_row
from plait_kernels.cuda.lineage import before_node, count_nodes, descends
from plait_kernels.stacks import Stack, find_stacks
from plait_kernels.variants import Selector, Variant

_NODES = padded(MAX_NODES - 1)  # the root never moves


@triton.jit
def _find_moves(path, start, BN: tl.constexpr):
    """For each node but the root: its position now and afterwards, and whether it moves."""
    node = 1 + tl.arange(0, BN)[:, None]
    depth = count_nodes(before_node(path, node))
    return start + node, start + depth, descends(path, node) & (depth < node)


@triton.jit
def _move(pool, source, target, moves, WIDTH: tl.constexpr, BC: tl.constexpr):
    """pool[target] = pool[source] in this program's columns."""
    c = tl.program_id(1) * BC + tl.arange(0, BC)[None, :]
    entries = tl.load(pool + source * WIDTH + c, moves & (c < WIDTH))
    tl.debug_barrier()  # one node's target may be another's source
    tl.store(pool + target * WIDTH + c, entries, moves & (c < WIDTH))


@kernel
def keep_pages_kernel(
    kept, keys, values, offsets, slots, starts, page_table, table_width, key_pitch, value_pitch,
    WIDTH: tl.constexpr, PAGE: tl.constexpr, BN: tl.constexpr, BC: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """A program takes a row and BC columns of one layer's keys and values. It leaves at once if the path has no gap."""
    await_inputs(DEPENDENT)
    _, count, slot, start = read_row(tl.program_id(0), offsets, slots, starts)
    path = tl.load(kept + tl.program_id(0))
    if (count == 0) | (path & (path + 1) == 0):
        return
    source, target, moves = _find_moves(path, start, BN)
    pages = page_table + slot * table_width
    source = tl.load(pages + source // PAGE, moves, 0).to(tl.int64) * PAGE + source % PAGE
    target = tl.load(pages + target // PAGE, moves, 0).to(tl.int64) * PAGE + target % PAGE
    layer = tl.program_id(2)
    _move(layer_pool(keys, layer, key_pitch), source, target, moves, WIDTH, BC)
    _move(layer_pool(values, layer, value_pitch), source, target, moves, WIDTH, BC)


@kernel
def keep_rings_kernel(
    kept, x_ring, b_ring, dt_ring, conv_ring, offsets, slots, starts, x_pitch, b_pitch, dt_pitch, conv_pitch,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, B_WIDTH: tl.constexpr, RING: tl.constexpr, CONV_RING: tl.constexpr,
    BN: tl.constexpr, BC: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """A program takes a row and BC columns of each of one layer's rings. It leaves at once if the path has no gap."""
    await_inputs(DEPENDENT)
    _, count, slot, start = read_row(tl.program_id(0), offsets, slots, starts)
    path = tl.load(kept + tl.program_id(0))
    if (count == 0) | (path & (path + 1) == 0):
        return
    source, target, moves = _find_moves(path, start, BN)
    old, new = slot * RING + source % RING, slot * RING + target % RING
    layer = tl.program_id(2)
    _move(layer_pool(x_ring, layer, x_pitch), old, new, moves, WIDTH, BC)
    _move(layer_pool(b_ring, layer, b_pitch), old, new, moves, B_WIDTH, BC)
    _move(layer_pool(dt_ring, layer, dt_pitch), old, new, moves, HEADS, BC)
    old, new = slot * CONV_RING + source % CONV_RING, slot * CONV_RING + target % CONV_RING
    _move(layer_pool(conv_ring, layer, conv_pitch), old, new, moves, WIDTH + 2 * B_WIDTH, BC)


def keep_layers(selector: Selector, kept: Tensor, batch: Batch, caches: Sequence[KVCache | MambaCache]) -> None:
    """One launch for each stack of layers."""
    caches = [part for cache in caches for part in (cache.parts if isinstance(cache, KVCache) else [cache])]
    stacks = find_stacks([_moved_pools(cache) for cache in caches])
    firsts = [caches[stack.layers[0]] for stack in stacks]
    variants = [_choose(selector, cache) for cache in firsts]
    for stack, cache, variant in zip(stacks, firsts, variants, strict=True):
        if isinstance(cache, KVCache):
            _keep_pages(kept, batch.seen_by(cache), cache, stack, variant)
        else:
            _keep_rings(kept, batch, cache, stack, variant)


def _moved_pools(cache: KVCache | MambaCache) -> list[Tensor]:
    return [cache.keys, cache.values] if isinstance(cache, KVCache) else [cache.x, cache.b, cache.dt, cache.conv]


def _choose(selector: Selector, cache: KVCache | MambaCache) -> Variant:
    if isinstance(cache, KVCache):
        width = cache.keys.shape[2] * cache.keys.shape[3]
        return selector.choose("keep", cache="pages", width=width, in_8_bits=cache.keys.itemsize == 1)
    return selector.choose("keep", cache="rings", width=cache.conv.shape[2], heads=cache.dt.shape[2])


def _keep_pages(kept: Tensor, batch: Batch, cache: KVCache, stack: Stack, variant: Variant) -> None:
    _, _, kv_heads, head_dim = cache.keys.shape
    width = kv_heads * head_dim
    columns = padded(width, most=variant.tiles["columns"])
    launch(keep_pages_kernel, (batch.decode_rows, cdiv(width, columns), len(stack.layers)), variant)(
        kept, as_typed(cache.keys, has_e4m3=False), as_typed(cache.values, has_e4m3=False),
        batch.offsets, batch.slots, batch.starts, batch.page_table, batch.page_table.stride(0), *stack.pitches,
        width, PAGE_SIZE, _NODES, columns,
    )  # fmt: skip


def _keep_rings(kept: Tensor, batch: Batch, cache: MambaCache, stack: Stack, variant: Variant) -> None:
    (_, ring, heads, head_dim), (_, conv_ring, channels) = cache.x.shape, cache.conv.shape
    columns = padded(channels, most=variant.tiles["columns"])
    launch(keep_rings_kernel, (batch.decode_rows, cdiv(channels, columns), len(stack.layers)), variant)(
        kept, cache.x, cache.b, cache.dt, cache.conv, batch.offsets, batch.slots, batch.starts, *stack.pitches,
        heads, heads * head_dim, cache.b.shape[2] * cache.b.shape[3], ring, conv_ring, _NODES, columns,
    )  # fmt: skip
