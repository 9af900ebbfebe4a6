"""What comes before Mamba's recurrence: the causal convolution, the time steps, and the writes to the rings."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from plait_kernels.batch import Batch, MambaCache
from plait_kernels.cuda.elementary import silu, softplus
from plait_kernels.cuda.launch import cdiv, cover_rows, find_tile, kernel, padded, read_row
from plait_kernels.cuda.lineage import parent
from plait_kernels.operands import Mamba

_CHANNEL_TILE = 128


class Convolved(NamedTuple):
    xbc: Tensor  # [tokens, channels] in the cache's dtype
    dt: Tensor  # [tokens, heads] fp32, for prefill rows only


@kernel
def conv_kernel(
    projected, weight, bias, dt_bias, xbc, dts, conv_ring, x_ring, b_ring, dt_ring,
    offsets, slots, starts, lineage, first_row, end_row, row_tiles, dt_min, dt_max,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, B_WIDTH: tl.constexpr, TAPS: tl.constexpr,
    RING: tl.constexpr, CONV_RING: tl.constexpr, DECODE: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    """xbc_t = silu(bias + sum over taps i of weight_i * raw_(t - TAPS + 1 + i)) and dt_t = softplus(raw_t + bias).

    A program takes BT tokens of a row and BC channels; those past the last channel take BC heads' dt instead.
    With `lineage` the rows are trees, and the taps take a token's nearest ancestors.
    """
    CHANNELS: tl.constexpr = WIDTH + 2 * B_WIDTH
    STRIDE: tl.constexpr = WIDTH + CHANNELS + HEADS
    CHANNEL_TILES: tl.constexpr = (CHANNELS + BC - 1) // BC
    row, first = find_tile(tl.program_id(0), offsets, first_row, end_row, row_tiles, DECODE, BT, 1)
    begin, count, slot, start = read_row(row, offsets, slots, starts)
    if first >= count:
        return
    t = first + tl.arange(0, BT)[:, None]
    entry = slot * RING + (start + t) % RING
    raw = projected + begin * STRIDE + WIDTH

    if tl.program_id(1) >= CHANNEL_TILES:
        h = (tl.program_id(1) - CHANNEL_TILES) * BC + tl.arange(0, BC)[None, :]
        has_dt = (t < count) & (h < HEADS)
        dt = tl.load(raw + t.to(tl.int64) * STRIDE + CHANNELS + h, has_dt, 0.0) + tl.load(dt_bias + h, h < HEADS, 0.0)
        dt = tl.minimum(tl.maximum(softplus(dt), dt_min), dt_max)
        tl.store(dt_ring + entry * HEADS + h if DECODE else dts + (begin + t) * HEADS + h, dt, has_dt)
        return

    # Loads of one shape need no barrier between them, so all the taps' are in flight together.
    c = tl.broadcast_to(tl.program_id(1) * BC + tl.arange(0, BC)[None, :], [BT, BC])
    live = (t < count) & (c < CHANNELS)
    earlier = conv_ring + slot * CONV_RING * CHANNELS + c
    y = tl.load(bias + c, c < CHANNELS, 0.0)
    if lineage is not None:
        path = tl.load(lineage + begin + t, t < count, 0)
    for tap in tl.static_range(TAPS):
        if lineage is None:
            s = t - (TAPS - 1 - tap)
        else:
            s = t
            for _ in tl.static_range(TAPS - 1 - tap):
                s = parent(path, s)
        new = tl.load(raw + s.to(tl.int64) * STRIDE + c, live & (s >= 0), 0.0)
        old = tl.load(earlier + (start + s) % CONV_RING * CHANNELS, live & (s < 0) & (start + s >= 0), 0.0)
        # Rounded as the ring rounds, so that a result does not depend on which step brought its inputs.
        value = tl.where(s >= 0, new.to(old.dtype), old)
        y += value.to(tl.float32) * tl.load(weight + tap * CHANNELS + c, c < CHANNELS, 0.0)
    y = silu(y)
    tl.store(xbc + (begin + t) * CHANNELS + c, y, live)

    if DECODE:
        # The ring holds the row and the TAPS - 1 positions before it, so no program reads what this one writes.
        tl.store(earlier + (start + t) % CONV_RING * CHANNELS, new, live)
        tl.store(x_ring + entry * WIDTH + c, y, live & (c < WIDTH))
        tl.store(b_ring + entry * B_WIDTH + c - WIDTH, y, live & (c >= WIDTH) & (c < WIDTH + B_WIDTH))
    elif first == 0:
        # A prefill row's last inputs may land on those before its start. Only its first tile reads those, so that
        # tile writes them, once all its threads have read.
        tl.debug_barrier()
        last = count - (TAPS - 1) + t
        kept = (last >= 0) & (last < count) & (c < CHANNELS)
        tail = tl.load(raw + last.to(tl.int64) * STRIDE + c, kept, 0.0)
        tl.store(earlier + (start + last) % CONV_RING * CHANNELS, tail, kept)


def convolve(projected: Tensor, layer: Mamba, batch: Batch, cache: MambaCache) -> Convolved:
    tokens, taps = len(projected), len(layer.conv_weight)
    out = Convolved(cache.x.new_empty(tokens, layer.channels), projected.new_empty(tokens, layer.heads))
    for decode, token_tile in (True, 4), (False, padded(taps, 16)):
        tiles = cover_rows(batch, decode, token_tile)
        if not tiles.total:
            continue
        conv_kernel[tiles.total, cdiv(layer.channels, _CHANNEL_TILE) + cdiv(layer.heads, _CHANNEL_TILE)](
            projected, layer.conv_weight, layer.conv_bias, layer.dt_bias, out.xbc, out.dt,
            cache.conv, cache.x, cache.b, cache.dt,
            batch.offsets, batch.slots, batch.starts, batch.lineage if decode else None,
            tiles.first_row, tiles.end_row, tiles.row_tiles, float(layer.dt_limit[0]), float(layer.dt_limit[1]),
            layer.heads, layer.width, layer.groups * layer.state_size, taps,
            cache.x.shape[1], cache.conv.shape[1], decode, token_tile, _CHANNEL_TILE,
        )  # fmt: skip
    return out
