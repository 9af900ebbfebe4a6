"""The kinds of cache. Each says what pools a layer needs, and does its own copying for all its layers at once.

To add a kind, subclass `CacheKind` and list it in `KINDS`. No other part of a step tells the kinds apart.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from plait_kernels.batch import PAGE_SIZE, Batch, KVCache, MambaCache, WindowCache
from plait_kernels.interface import Kernels
from plait_kernels.operands import Attention, Recurrence
from plait_kernels.stacks import stacked_views
from plait_models.decoder import Layer, LayerCache, cache_specs

if TYPE_CHECKING:
    from plait_server.cache.pools import PoolSize

Spec = TypeVar("Spec")
Cache = TypeVar("Cache", bound=LayerCache)


class Pool(NamedTuple):
    """One tensor of one layer's cache."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class CacheKind(ABC, Generic[Spec, Cache]):
    """An instance has all of a shard's caches of its kind. An operation that a kind has no use for does nothing."""

    cache_type: ClassVar[type[LayerCache]]

    def __init__(self, layers: Sequence[tuple[Spec, Cache]], checkpoints: int, kernels: Kernels) -> None:
        self._layers = layers
        self._caches = [cache for _, cache in layers]
        self._kernels = kernels
        self.checkpoints: list[Tensor] = []

    @staticmethod
    @abstractmethod
    def serves(spec: object, size: "PoolSize") -> bool:
        """Whether a layer that declares `spec` gets a cache of this kind."""

    @staticmethod
    @abstractmethod
    def pools(spec: Spec, size: "PoolSize", kernels: Kernels) -> tuple[Pool, ...]:
        """In the order of the cache's fields."""

    @staticmethod
    def checkpoint_bytes(spec: Spec, size: "PoolSize", kernels: Kernels) -> int:
        """What one layer adds to one checkpoint."""
        return 0

    def keep(self, paths: Tensor, batch: Batch) -> None:
        """Move each decode row's accepted path into place."""
        self._kernels.keep_layers(paths, batch, self._caches)

    def fold(self, batch: Batch) -> None:
        """Bring the rows' slots into the form that `save` copies."""

    def save(self, slot: int, checkpoint: int) -> None:
        """Copy what the prefix cache cannot share by page."""

    def restore(self, slot: int, checkpoint: int) -> None:
        """The reverse of `save`."""

    def copy_page(self, source: int, target: int, *, window: bool) -> None:
        """`window` tells which table the page numbers belong to."""


class PagedKV(CacheKind[Attention, KVCache]):
    """Keys and values, in pages that sequences may share."""

    cache_type = KVCache
    in_window_table = False

    def __init__(self, layers: Sequence[tuple[Attention, KVCache]], checkpoints: int, kernels: Kernels) -> None:
        super().__init__(layers, checkpoints, kernels)
        pools = [pool for cache in self._caches for pool in pools_of(cache)]
        self._stacks = stacked_views(pools)  # each [layers, pages, ...]

    @staticmethod
    def serves(spec: object, size: "PoolSize") -> bool:
        return isinstance(spec, Attention)

    @staticmethod
    def pools(spec: Attention, size: "PoolSize", kernels: Kernels) -> tuple[Pool, ...]:
        return _keys_and_values(spec, size.pages, kernels)

    def copy_page(self, source: int, target: int, *, window: bool) -> None:
        if window == self.in_window_table:
            for stack in self._stacks:
                stack[:, target] = stack[:, source]


class WindowKV(PagedKV):
    """Pages of layers with a sliding window. They are numbered apart, so that they can be freed sooner."""

    cache_type = WindowCache
    in_window_table = True

    @staticmethod
    def serves(spec: object, size: "PoolSize") -> bool:
        return isinstance(spec, Attention) and size.window > 0 and spec.window == size.window

    @staticmethod
    def pools(spec: Attention, size: "PoolSize", kernels: Kernels) -> tuple[Pool, ...]:
        return _keys_and_values(spec, size.window_pages, kernels)


class MambaState(CacheKind[Recurrence, MambaCache]):
    """For each slot a recurrent state with a ring of the inputs since, and the convolution's ring.

    These are one kind because one op writes them all, and one launch keeps a path in all the rings.
    A checkpoint is the state and the convolution's ring. It needs no other ring, as it is saved folded.
    """

    cache_type = MambaCache

    def __init__(self, layers: Sequence[tuple[Recurrence, MambaCache]], checkpoints: int, kernels: Kernels) -> None:
        super().__init__(layers, checkpoints, kernels)
        states = stacked_views([cache.state for cache in self._caches])
        conv_rings = stacked_views([cache.conv for cache in self._caches])
        self._stacks = [*states, *conv_rings]  # each [layers, slots, ...]
        # They fill within a few requests, and on a CPU the first touch of memory takes many times as long as a copy.
        self.checkpoints = [stack.new_zeros(checkpoints, len(stack), *stack.shape[2:]) for stack in self._stacks]

    @staticmethod
    def serves(spec: object, size: "PoolSize") -> bool:
        return isinstance(spec, Recurrence)

    @staticmethod
    def pools(spec: Recurrence, size: "PoolSize", kernels: Kernels) -> tuple[Pool, ...]:
        # A sequence may end at a row's root while the next row runs. Its checkpoint still needs the taps before that.
        unconfirmed = 2 * size.width - 1
        conv_ring = unconfirmed + len(spec.conv_weight) - 1
        return (
            Pool((size.slots, spec.heads, spec.head_dim, spec.state_size), kernels.state_dtype),
            Pool((size.slots, size.ring, spec.heads, spec.head_dim), kernels.cache_dtype),
            Pool((size.slots, size.ring, spec.groups, spec.state_size), kernels.cache_dtype),
            Pool((size.slots, size.ring, spec.heads), torch.float32),
            Pool((size.slots, conv_ring, spec.channels), kernels.cache_dtype),
        )

    @staticmethod
    def checkpoint_bytes(spec: Recurrence, size: "PoolSize", kernels: Kernels) -> int:
        state, *_, conv = MambaState.pools(spec, size, kernels)
        return sum(prod(pool.shape[1:]) * pool.dtype.itemsize for pool in (state, conv))

    def fold(self, batch: Batch) -> None:
        self._kernels.fold_layers(batch, self._layers)

    def save(self, slot: int, checkpoint: int) -> None:
        for saved, live in zip(self.checkpoints, self._stacks, strict=True):
            saved[checkpoint] = live[:, slot]

    def restore(self, slot: int, checkpoint: int) -> None:
        for saved, live in zip(self.checkpoints, self._stacks, strict=True):
            live[:, slot] = saved[checkpoint]


KINDS: tuple[type[CacheKind[Any, Any]], ...] = WindowKV, PagedKV, MambaState  # the first that serves a spec gets it


def kind_of(spec: object, size: "PoolSize") -> type[CacheKind[Any, Any]]:
    for kind in KINDS:
        if kind.serves(spec, size):
            return kind
    raise TypeError(f"a layer declares {type(spec).__name__} in its `spec`, but no kind of cache serves that")


def group_by_kind(
    specs: Sequence[object], caches: Sequence[LayerCache], checkpoints: int, kernels: Kernels
) -> list[CacheKind[Any, Any]]:
    """One instance for each kind that these caches have."""
    groups = []
    for kind in KINDS:
        layers = [(spec, cache) for spec, cache in zip(specs, caches, strict=True) if type(cache) is kind.cache_type]
        if layers:
            groups.append(kind(layers, checkpoints, kernels))
    return groups


def pools_of(cache: LayerCache) -> list[Tensor]:
    return [pool for pool in vars(cache).values() if pool is not None]


def fill(cache: LayerCache, value: float) -> None:
    """For checks, which start from NaN. int8 has none, but its scales do."""
    for pool in pools_of(cache):
        pool.fill_(value if pool.is_floating_point() else 127)


def longest_window(layers: Iterable[Layer]) -> int:
    """0 if no layer has a sliding window."""
    return max((spec.window or 0 for spec in cache_specs(layers) if isinstance(spec, Attention)), default=0)


def _keys_and_values(spec: Attention, pages: int, kernels: Kernels) -> tuple[Pool, ...]:
    entries = Pool((pages, PAGE_SIZE, spec.kv_heads, spec.head_dim), kernels.kv_dtype or kernels.cache_dtype)
    scales = Pool((pages, PAGE_SIZE, spec.kv_heads, 1), torch.float32)
    return (entries, entries, scales, scales) if entries.dtype == torch.int8 else (entries, entries)
