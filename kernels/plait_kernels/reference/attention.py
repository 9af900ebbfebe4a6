"""Paged causal attention."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from plait_kernels.batch import PAGE_SIZE, Batch, KVCache
from plait_kernels.operands import Attention, Rope
from plait_kernels.reference.projections import normalize
from plait_kernels.reference.trees import after_confirmed, ancestry


def rotate(x: Tensor, positions: Tensor, rope: Rope) -> Tensor:
    """Rotate x, [tokens, heads, head_dim]."""
    angles = positions.float()[:, None, None] * rope.frequencies
    first, second = (x[..., 0::2], x[..., 1::2]) if rope.interleaved else x.chunk(2, dim=-1)
    turned = first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()
    return torch.stack(turned, dim=-1 if rope.interleaved else -2).flatten(-2)


def attention(qkv: Tensor, layer: Attention, batch: Batch, cache: KVCache) -> Tensor:
    out = qkv.new_zeros(len(qkv), layer.heads * layer.head_dim)
    for row, (begin, end) in enumerate(pairwise(batch.offsets.tolist())):
        if begin < end:
            pages = batch.page_table[batch.slots[row]].long()
            out[begin:end] = _attend(qkv[begin:end], layer, int(batch.starts[row]), ancestry(batch, row), pages, cache)
    return out


def _attend(qkv: Tensor, layer: Attention, start: int, ancestors: Tensor, pages: Tensor, cache: KVCache) -> Tensor:
    qk, v = qkv.tensor_split([(layer.heads + layer.kv_heads) * layer.head_dim], dim=-1)
    if layer.qk_norm is not None:
        qk = normalize(qk, layer.qk_norm)
    qk, v = qk.unflatten(-1, (-1, layer.head_dim)), v.unflatten(-1, (-1, layer.head_dim))
    new = torch.arange(start, start + len(qkv), device=qkv.device)
    positions = start + ancestors.sum(1) - 1
    if layer.rope is not None:
        qk = rotate(qk, positions, layer.rope)
    q, k = qk.split([layer.heads, layer.kv_heads], dim=1)
    entries = pages[new // PAGE_SIZE], new % PAGE_SIZE
    _store(k, cache.keys, cache.key_scales, entries)
    _store(v, cache.values, cache.value_scales, entries)

    window = layer.window or start + len(qkv)
    seen = torch.arange(max(0, start - window + 1), start + len(qkv), device=qkv.device)
    entries = pages[seen // PAGE_SIZE], seen % PAGE_SIZE
    k = _load(cache.keys, cache.key_scales, entries).transpose(0, 1)
    v = _load(cache.values, cache.value_scales, entries).transpose(0, 1)
    age = positions[:, None] - torch.cat([seen[: -len(new)], positions])
    mask = after_confirmed(ancestors, len(seen) - len(new)) & (age < window)
    out = F.scaled_dot_product_attention(q.transpose(0, 1), k, v, mask, scale=layer.scale, enable_gqa=True)
    return out.transpose(0, 1).flatten(1)


def _store(x: Tensor, pool: Tensor, scales: Tensor | None, entries: tuple[Tensor, Tensor]) -> None:
    if scales is None:
        most = torch.finfo(pool.dtype).max
        pool[entries] = x.clamp(-most, most).to(pool.dtype)
    else:
        scale = (x.abs().amax(-1, keepdim=True) * (1 / 127)).clamp(min=1e-30)
        pool[entries] = (x / scale).round().to(pool.dtype)
        scales[entries] = scale


def _load(pool: Tensor, scales: Tensor | None, entries: tuple[Tensor, Tensor]) -> Tensor:
    return pool[entries].float() if scales is None else pool[entries] * scales[entries]
