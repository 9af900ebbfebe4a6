"""The tensors that hold sequences: KV pages and Mamba slots."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from plait_kernels.batch import PAGE_SIZE, KVCache, MambaCache, WindowCache
from plait_kernels.interface import Kernels
from plait_kernels.operands import Attention, Mamba
from plait_models.decoder import Layer, LayerCache

STEPS_BETWEEN_FOLDS = 12  # at least, in plain decoding


@dataclass(frozen=True)
class PoolSize:
    slots: int
    pages: int
    pages_per_slot: int
    width: int  # most tokens in a decode row
    window: int = 0  # layers with this window have `window_pages` instead of `pages`
    window_pages: int = 0
    checkpoints: int = 0
    recurrent: bool = False  # some stage has Mamba layers

    @property
    def ring(self) -> int:
        """Room for a row that awaits its verdict, for the next row, and for confirmed tokens."""
        return 2 * self.width + STEPS_BETWEEN_FOLDS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def allocate(layers: Sequence[Layer], size: PoolSize, kernels: Kernels, device: str | None = None) -> list[LayerCache]:
    """The caches are not cleared: no kernel uses an entry before writing it, and a CPU pays only for touched pages."""

    def empty(*shape: int, dtype: torch.dtype = kernels.cache_dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device or kernels.device)

    def cache_for(spec: Attention | Mamba) -> LayerCache:
        if isinstance(spec, Attention) and size.window and spec.window == size.window:
            return WindowCache(*(empty(size.window_pages, PAGE_SIZE, spec.kv_heads, spec.head_dim) for _ in "kv"))
        if isinstance(spec, Attention):
            return KVCache(*(empty(size.pages, PAGE_SIZE, spec.kv_heads, spec.head_dim) for _ in "kv"))
        return MambaCache(
            state=empty(size.slots, spec.heads, spec.head_dim, spec.state_size, dtype=kernels.state_dtype),
            x=empty(size.slots, size.ring, spec.heads, spec.head_dim),
            b=empty(size.slots, size.ring, spec.groups, spec.state_size),
            dt=empty(size.slots, size.ring, spec.heads, dtype=torch.float32),
            conv=empty(size.slots, size.width + len(spec.conv_weight) - 1, spec.channels),
        )

    return [cache_for(layer.spec) for layer in layers]


def count_bytes(layers: Sequence[Layer], size: PoolSize, kernels: Kernels) -> int:
    caches, one_slot = (allocate(layers, each, kernels, "meta") for each in (size, replace(size, slots=1)))
    checkpoint = sum(cache.state.nbytes + cache.conv.nbytes for cache in one_slot if isinstance(cache, MambaCache))
    return sum(tensor.nbytes for cache in caches for tensor in vars(cache).values()) + size.checkpoints * checkpoint
