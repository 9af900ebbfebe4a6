"""Writes and reads the entries of KV pages that are narrower than the model's dtype.

Triton has E4M3 only from sm_89 on. Older GPUs get such pages as uint8, and their bits are moved by hand.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROUNDER = tl.constexpr(1.5 * 2**23)  # a float32 of this size has no bits for a fraction


def as_typed(pool: Tensor, has_e4m3: bool) -> Tensor:
    return pool.view(torch.uint8) if pool.dtype == torch.float8_e4m3fn and not has_e4m3 else pool


@triton.jit
def _saturate(x, MOST: tl.constexpr):
    return tl.where(x > MOST, MOST, tl.where(x < -MOST, -MOST, x))


@triton.jit
def _round_to_fp8(x, FRACTION_BITS: tl.constexpr, LEAST_NORMAL: tl.constexpr):
    """To the nearest, and a tie to the even one. A sum with a large number does that on any GPU."""
    size = tl.abs(x)
    power = (tl.maximum(size, LEAST_NORMAL).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    large = power * (1 << (23 - FRACTION_BITS))
    return (size + large) - large


@triton.jit
def _store_fp8(entries, x, mask):
    """E5M2 is the upper byte of a float16. E4M3 is the 7 bits after the top two of the float16 of x / 256."""
    if entries.dtype.element_ty == tl.float8e5:
        size = _round_to_fp8(_saturate(x, 57344.0), 2, 2.0**-14)
        bits = size.to(tl.float16).to(tl.uint16, bitcast=True) >> 8
    else:
        size = _round_to_fp8(_saturate(x, 448.0), 3, 2.0**-6)
        bits = (size * 2.0**-8).to(tl.float16).to(tl.uint16, bitcast=True) >> 7
    bits = (bits & 0x7F).to(tl.uint8)
    tl.store(entries.to(tl.pointer_type(tl.uint8)), tl.where(x < 0, bits | 0x80, bits), mask)


@triton.jit
def store_vectors(pool, scales, entry, i, j, u, w, has_u, has_w, DIM: tl.constexpr, NARROW: tl.constexpr):
    """Store head vectors of float32, whose halves u and w go to the columns i and j."""
    first = pool + entry * DIM
    if scales is not None:
        largest = tl.max(tl.maximum(tl.where(has_u, tl.abs(u), 0.0), tl.where(has_w, tl.abs(w), 0.0)), 1)[:, None]
        scale = tl.maximum(largest * (1 / 127), 1e-30)
        tl.store(scales + entry, scale, tl.max(has_u.to(tl.int32), 1)[:, None] > 0)
        u = (tl.div_rn(tl.where(has_u, u, 0.0), scale) + _ROUNDER) - _ROUNDER
        w = (tl.div_rn(tl.where(has_w, w, 0.0), scale) + _ROUNDER) - _ROUNDER
    elif NARROW and pool.dtype.element_ty == tl.float16:
        u, w = _saturate(u, 65504.0), _saturate(w, 65504.0)
    if scales is None and pool.dtype.element_ty.primitive_bitwidth == 8:
        _store_fp8(first + i, u, has_u)
        _store_fp8(first + j, w, has_w)
    else:
        tl.store(first + i, u, has_u)
        tl.store(first + j, w, has_w)


@triton.jit
def load_vectors(entries, mask, dtype: tl.constexpr):
    """Without their scales. 8 bits fit any dtype exactly."""
    x = tl.load(entries, mask, 0.0)
    if x.dtype == tl.uint8:
        bits = (x.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000  # the sign has filled the top two bits
        x = bits.to(tl.float16, bitcast=True) * 256.0
    elif x.dtype == tl.float8e5:  # the interpreter's conversion loses subnormal numbers
        x = (x.to(tl.uint8, bitcast=True).to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif x.dtype == tl.float8e4nv:
        x = x.to(tl.float16)
    return x.to(dtype)
