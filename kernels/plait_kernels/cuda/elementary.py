"""Elementwise functions for kernels. libdevice has some of them, but the interpreter cannot call it."""

import triton
import triton.language as tl


@triton.jit
def silu(x):
    return x / (1 + tl.exp(-x))


@triton.jit
def log1p(x):
    """log(1 + x), accurate for small x: the quotient undoes the rounding of the sum."""
    rounded = 1 + x
    return tl.where(rounded == 1, x, tl.log(rounded) * (x / tl.where(rounded == 1, 1.0, rounded - 1)))


@triton.jit
def softplus(x):
    return tl.maximum(x, 0.0) + log1p(tl.exp(-tl.abs(x)))
