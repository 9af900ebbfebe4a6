"""How kernels are declared, and how their programs are spread over a batch's rows.

In a kernel's signature, upper case marks what is compiled in: a model's sizes, and the sizes of tiles. A tile is a
power of two, and `tl.dot` needs 16 or more on every side, so masks cut tiles down to the real sizes.
"""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple
from unittest import mock

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from plait_kernels.batch import Batch
from plait_kernels.stacks import ALIGNMENT
from plait_kernels.variants import Variant

# Triton compiles a kernel again when an integer becomes 1 or a multiple of 16, or a pointer changes its alignment.
# Arguments with these names differ from step to step, and the tensors may be views into one buffer.
_BATCH = ["offsets", "slots", "starts", "folded", "fold_to", "token_rows", "page_table", "table_width", "token_ids"]
_TREES = ["lineage", "kept"]
_COUNTS = ["tokens", "decode_rows", "first_row", "end_row", "row_tiles", "splits", "step"]
_SAMPLING = ["temperature", "top_k", "top_p", "seed_low", "seed_high", "positions", "cutoff"]
_PITCHES = ["state_pitch", "x_pitch", "b_pitch", "dt_pitch", "conv_pitch", "key_pitch", "value_pitch"]
_ALIGNMENT = tl.constexpr(ALIGNMENT)

kernel = triton.jit(do_not_specialize=_BATCH + _TREES + _COUNTS + _SAMPLING + _PITCHES)


def launch(function: Any, grid: tuple[int, ...], variant: Variant) -> Callable[..., None]:
    """`function[grid]`, built as the variant says. The kernel's last parameter is DEPENDENT, for `await_inputs`."""
    options = {"DEPENDENT": variant.dependent, "launch_pdl": variant.dependent}
    options["enable_fp_fusion"] = True  # multiply-adds, which Triton 3.10 no longer makes by default
    if variant.compile_only and variant.wgmma:
        return partial(function.run, grid=grid, warmup=True, **options)
    if variant.compile_only:  # another thread would compile it, when the switch below is off again
        return lambda *args, **more: None
    if variant.wgmma:
        return partial(function[grid], **options)

    def without_wgmma(*args: Any, **more: Any) -> None:
        with mock.patch.dict(os.environ, DISABLE_MMA_V3="1"):  # Triton's compiler has no other switch for it
            _twin(function.fn)[grid](*args, **options, **more)

    return without_wgmma


@cache
def _twin(source: Callable[..., None]) -> Any:
    """The same kernel with builds of its own, since Triton's cache in memory ignores the environment."""
    return kernel(source)


@triton.jit
def await_inputs(DEPENDENT: tl.constexpr):
    """With dependent launch, wait for the kernel before, and let the next one start.

    Every program calls this before it can return. Until then it may only read weights.
    """
    if DEPENDENT:
        gdc_wait()
        gdc_launch_dependents()


def cdiv(size: int, part: int) -> int:
    return -(-size // part)


def padded(size: int, least: int = 1, most: int = 1 << 30) -> int:
    """The next power of two, within bounds."""
    return min(max(1 << max(size - 1, 0).bit_length(), least), most)


class RowTiles(NamedTuple):
    """Tiles that cover some rows of a batch. Each lies within one row, and some are empty."""

    total: int
    first_row: int
    end_row: int
    row_tiles: int  # how many each decode row gets


def cover_rows(batch: Batch, decode: bool, size: int, per_token: int = 1) -> RowTiles:
    """Cover the decode rows, from shapes alone, or the prefill rows. A tile has `size` items, a token `per_token`."""
    if decode:
        each = cdiv(batch.decode_width * per_token, size)
        return RowTiles(batch.decode_rows * each, 0, batch.decode_rows, each)
    items = sum(row.length for row in batch.prefills) * per_token
    return RowTiles(items // size + len(batch.prefills), batch.decode_rows, batch.rows, 0)


@triton.jit
def find_tile(
    tile, offsets, first_row, end_row, row_tiles, DECODE: tl.constexpr, SIZE: tl.constexpr, PER_TOKEN: tl.constexpr
):
    """The row of one of the tiles of `cover_rows`, and the index within that row of the tile's first item."""
    if DECODE:
        row, index = tile // row_tiles, tile % row_tiles
    else:
        # The i-th prefill row begins at tile (items before it) // SIZE + i, which leaves room for every ragged end.
        origin = tl.load(offsets + first_row)
        row, beyond, index = first_row, end_row, tile
        while beyond - row > 1:
            middle = (row + beyond) // 2
            begins = (tl.load(offsets + middle) - origin) * PER_TOKEN // SIZE + middle - first_row
            row = tl.where(begins <= tile, middle, row)
            index = tl.where(begins <= tile, tile - begins, index)
            beyond = tl.where(begins <= tile, beyond, middle)
    return row, index * SIZE


@triton.jit
def read_row(row, offsets, slots, starts):
    """A row's first token, token count, slot and first position. The indices are 64-bit, as pools pass 2^31."""
    begin = tl.load(offsets + row)
    count = tl.load(offsets + row + 1) - begin
    return begin.to(tl.int64), count, tl.load(slots + row).to(tl.int64), tl.load(starts + row)


@triton.jit
def layer_pool(first_pool, layer, pitch):
    """One layer's pool in a stack."""
    return first_pool + layer.to(tl.int64) * pitch * _ALIGNMENT
