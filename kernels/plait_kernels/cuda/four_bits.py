"""Weights in 4 bits, inside a kernel.

A word of 32 bits holds 8 inputs of a row. A GPU is slow to convert integers to floats, so a nibble is masked into
the bits of a float instead.
"""

import triton
import triton.language as tl

from plait_kernels.quantization import INT4_ZERO

_INT4_ZERO = tl.constexpr(INT4_ZERO)
_TINY = tl.constexpr(2.0**-59)  # a factor of the products in `multiply`. It leaves room for inputs up to 2^37.


@triton.jit
def _gather(pointers, inside):
    """Neighbouring threads take neighbouring elements, which is how they hold the inputs.

    Triton would give a thread several neighbours, unless the tile is flat and is said to have none.
    """
    COUNT: tl.constexpr = pointers.shape[0] * pointers.shape[1]
    flat = tl.max_contiguous(tl.reshape(pointers, [COUNT]), 1)
    return tl.reshape(tl.load(flat, tl.reshape(inside, [COUNT]), 0), pointers.shape)


@triton.jit
def _load_tile(pointers, inside):
    return tl.load(pointers, inside, 0)


@triton.jit
def _load_groups(weight, n, group, inside, INPUTS: tl.constexpr, LOAD: tl.constexpr):
    """The scales and zeros of some groups of the rows n, in fp32. LOAD reads a tile."""
    row = n * (INPUTS // weight.GROUP)
    stored = LOAD(weight.scales + row + group, inside)
    if weight.KIND == "nvfp4":  # E4M3, moved into fp16's bits, since a GPU before sm_89 has no such type
        bits = stored.to(tl.int8, bitcast=True).to(tl.int16) << 7
        scales = 256 * (bits & ~0x4000).to(tl.float16, bitcast=True).to(tl.float32)
    elif weight.KIND == "mxfp4":
        scales = tl.maximum(stored.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        scales = stored.to(tl.float32)
    if weight.row_scales is not None:
        scales *= LOAD(weight.row_scales + tl.broadcast_to(n, stored.shape), inside)
    if weight.zeros is None:
        zeros = tl.full(scales.shape, _INT4_ZERO, tl.float32)
    else:
        zeros = LOAD(weight.zeros + row + group, inside).to(tl.float32)
    return scales, zeros


@triton.constexpr_function
def _lowest_bit(nibble):
    """Of a nibble after `_int4_bits`. A float's mantissa has room for five, and the other three share a shift."""
    return 4 * nibble if nibble < 5 else 4 * nibble - 12


@triton.jit
def _int4_bits(words, J: tl.constexpr):
    return (words >> (4 * J - _lowest_bit(J))) & (15 << _lowest_bit(J))


@triton.jit
def _tiny_e2m1(words, J: tl.constexpr):
    """Nibble J's level times 2^-126: its sign, exponent and mantissa, each in fp32's own place."""
    return (((words << (28 - 4 * J)) >> 6) & -0x7E400000).to(tl.float32, bitcast=True)  # the mask is 0x81C00000


@triton.jit
def _values(weight, words, J: tl.constexpr, STEP: tl.constexpr):
    """Each word's nibbles J, J + STEP and so on, in order, as floats."""
    if STEP < 8:
        values = tl.interleave(_values(weight, words, J, 2 * STEP), _values(weight, words, J + STEP, 2 * STEP))
    elif weight.KIND == "int4":
        POWER: tl.constexpr = 23 - _lowest_bit(J)  # beside this power of two, the nibble's bits count ones
        values = (_int4_bits(words, J) | ((127 + POWER) << 23)).to(tl.float32, bitcast=True) - (1 << POWER)
    else:
        values = _tiny_e2m1(words, J) * 2.0**126
    return values


@triton.jit
def load_widened(weight, n, inside, first, INPUTS: tl.constexpr, BK: tl.constexpr):
    """[rows, BK] in fp32, for rows n and their mask of the shape [rows, 1]."""
    SPAN: tl.constexpr = min(weight.GROUP, BK)
    word = first // 8 + tl.arange(0, BK // 8)[None, :]
    words = tl.load(weight.data + n * (INPUTS // 8) + word, inside & ((word < INPUTS // 8) | (INPUTS % BK == 0)), 0)
    group = first // weight.GROUP + tl.arange(0, BK // SPAN)[None, :]
    wanted = inside & ((group < INPUTS // weight.GROUP) | (INPUTS % BK == 0))
    scales, zeros = _load_groups(weight, n, group, wanted, INPUTS, _load_tile)
    w = tl.reshape(_values(weight, words, 0, 1), [n.shape[0], BK // SPAN, SPAN]) * scales[:, :, None]
    if weight.KIND == "int4":
        w -= (zeros * scales)[:, :, None]
    return tl.reshape(w, [n.shape[0], BK])


@triton.jit
def load_words(weight, n, word, inside, INPUTS: tl.constexpr):
    """For `multiply`: some words of the rows n, each with its scale and zero. All are [rows, words]."""
    words = _gather(weight.data + n * (INPUTS // 8) + word, inside)
    scales, zeros = _load_groups(weight, n, word.to(tl.uint32) // (weight.GROUP // 8), inside, INPUTS, _gather)
    return words, scales, zeros


@triton.jit
def _add_products(weight, sums, words, v, J: tl.constexpr, STEP: tl.constexpr):
    """Adds each word's nibbles J, J + STEP and so on, times their inputs in v, [1, words * 8 / STEP]."""
    if STEP < 8:
        even, odd = tl.split(tl.reshape(v, [1, v.shape[1] // 2, 2]))
        sums = _add_products(weight, sums, words, even, J, 2 * STEP)
        sums = _add_products(weight, sums, words, odd, J + STEP, 2 * STEP)
    elif weight.KIND == "int4":
        sums += _int4_bits(words, J).to(tl.float32, bitcast=True) * (v * (_TINY * 2.0 ** (149 - _lowest_bit(J))))
    else:
        sums += _tiny_e2m1(words, J) * (v * (_TINY * 2.0**126))
    return sums


@triton.jit
def multiply(weight, loaded, v):
    """[rows] the products of the result of `load_words` with its inputs v, [1, words * 8].

    A masked nibble is a subnormal float, which a GPU multiplies at full speed. The input carries the missing power
    of two, so a weight costs one mask and one multiply-add.
    """
    words, scales, zeros = loaded
    sums = tl.full(words.shape, 0.0, tl.float32)
    if weight.KIND == "int4":
        sums = zeros * (tl.sum(tl.reshape(v, [1, words.shape[1], 8]), 2) * -_TINY)
    return tl.sum(_add_products(weight, sums, words, v, 0, 1) * scales, 1) * (1 / _TINY)
