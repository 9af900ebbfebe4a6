"""The ops that take a token at a time: the embedding and the norms."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait_kernels.cuda.launch import await_inputs, cdiv, kernel, launch, padded
from plait_kernels.cuda.weights import LEAST_DEPTH, load_weights, scheme, weight_of
from plait_kernels.operands import Matrix, Norm
from plait_kernels.variants import Fact, Selector, Variant

_TILE = 2048  # elements a program, unless one vector is longer


@kernel
def embed_kernel(
    token_ids, table, out, tokens, first_token, vocab, scale,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """out = scale * table[token - first_token], or zeros. A program copies ROWS tokens."""
    t = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    k = tl.arange(0, COLUMNS)[None, :]
    await_inputs(DEPENDENT)
    index = tl.load(token_ids + t, t < tokens, 0).to(tl.int64) - first_token
    rows = load_weights(table, index, (index >= 0) & (index < vocab), 0, WIDTH, COLUMNS).to(tl.float32)
    tl.store(out + t[:, None] * WIDTH + k, rows * scale, (t[:, None] < tokens) & (k < WIDTH))


@triton.jit
def normalize_parts(
    x, gain, out, first, end, eps,
    GROUPS: tl.constexpr, WIDTH: tl.constexpr, CENTERED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """out = gain * v / sqrt(mean(v^2) + eps), where v is x, less its mean if CENTERED.

    A part is one group of one token. This takes ROWS of them from `first`, but none from `end` on.
    """
    part = first + tl.arange(0, ROWS)[:, None]
    k = tl.arange(0, COLUMNS)[None, :]
    inside = (part < end) & (k < WIDTH)
    v = tl.load(x + part * WIDTH + k, inside, 0.0).to(tl.float32)
    g = tl.load(gain + part % GROUPS * WIDTH + k, inside, 0.0)
    if CENTERED:
        v = tl.where(inside, v - tl.sum(v, 1)[:, None] / WIDTH, 0.0)
    v *= tl.rsqrt(tl.sum(v * v, 1)[:, None] / WIDTH + eps)
    tl.store(out + part * WIDTH + k, v * g, inside)


@kernel
def norm_kernel(
    x, gain, out, tokens, eps,
    GROUPS: tl.constexpr, WIDTH: tl.constexpr, CENTERED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """A program normalises ROWS groups."""
    await_inputs(DEPENDENT)
    first = tl.program_id(0).to(tl.int64) * ROWS
    normalize_parts(x, gain, out, first, tokens * GROUPS, eps, GROUPS, WIDTH, CENTERED, ROWS, COLUMNS)


def embed(selector: Selector, tokens: Tensor, table: Matrix, first_token: int, scale: float) -> Tensor:
    variant = selector.choose("embed", rows=table.outputs, width=table.inputs, scheme=scheme(table))
    out = tokens.new_empty(len(tokens), table.inputs, dtype=torch.float32)
    rows, columns, warps = whole_vectors(max(table.inputs, LEAST_DEPTH))
    launch(embed_kernel, (cdiv(len(tokens), rows),), variant)(
        tokens, weight_of(table), out, len(tokens), first_token, table.outputs, float(scale),
        table.inputs, rows, columns, num_warps=warps,
    )  # fmt: skip
    return out


def norm(selector: Selector, x: Tensor, norm: Norm) -> Tensor:
    variant = selector.choose("norm", None, width=x.shape[1], **norm_facts(norm), narrow_input=x.dtype != torch.float32)
    return normalize(variant, x, norm, torch.float32)


def norm_facts(norm: Norm | None) -> dict[str, Fact]:
    if norm is None:
        return {"norm": False, "groups": False}
    return {"norm": "centered" if norm.centered else "rms", "groups": norm.groups > 1 and norm.groups}


def normalize(variant: Variant, x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
    """`variant` is that of the op which this is a part of."""
    out = torch.empty_like(x, dtype=dtype)
    width = x.shape[1] // norm.groups
    rows, columns, warps = whole_vectors(width)
    launch(norm_kernel, (cdiv(len(x) * norm.groups, rows),), variant)(
        x, norm.weight, out, len(x), float(norm.eps), norm.groups, width, norm.centered, rows, columns, num_warps=warps
    )
    return out


def whole_vectors(width: int) -> tuple[int, int, int]:
    """Rows, columns and warps, for programs that hold whole vectors."""
    columns = padded(width)
    return max(1, _TILE // columns), columns, padded(columns // 512, 4, 16)
