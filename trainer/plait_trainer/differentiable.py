"""Runs a draft's serving code under autograd, so that what is trained is what is served."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plait_kernels.batch import Batch, KVCache
from plait_kernels.operands import Attention
from plait_kernels.reference.attention import rotate
from plait_kernels.reference.backend import ReferenceKernels
from plait_models.decoder import Decoder
from plait_models.loader import Loader
from plait_models.weights import Shape, Weights

_UNUSED = torch.empty(0)
NO_CACHE = KVCache(_UNUSED, _UNUSED)


def loader_of(tensors: dict[str, Tensor], target: Decoder) -> Loader:
    """Gradients flow back to `tensors` from whatever this loads."""
    return Loader(_Tensors(tensors), _WholeSequenceKernels(target.kernels.device), target.ranks, torch.float32)


def whole_sequences(offsets: Tensor) -> Batch:
    return Batch(offsets, _UNUSED, _UNUSED, _UNUSED, _UNUSED, _UNUSED, _UNUSED, 0, ())


class _Tensors(Weights):
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__(Path(), {name: tuple(tensor.shape) for name, tensor in tensors.items()})
        self._tensors = tensors

    def _open(self, name: str, shape: Shape) -> Any:
        self._check(name, shape)
        return self._tensors[name]


class _WholeSequenceKernels(ReferenceKernels):
    """Every row is a sequence from its start, so attention needs no cache."""

    def attention(self, qkv: Tensor, layer: Attention, batch: Batch, cache: KVCache) -> Tensor:
        assert layer.rope and layer.window and not layer.qk_norm
        mixed = []
        for sequence in qkv.split([end - begin for begin, end in pairwise(batch.offsets.tolist())]):
            positions = torch.arange(len(sequence), device=self.device)
            qk, v = sequence.unflatten(1, (-1, layer.head_dim)).split([layer.heads + layer.kv_heads, layer.kv_heads], 1)
            q, k = rotate(qk, positions, layer.rope).split([layer.heads, layer.kv_heads], 1)
            age = positions[:, None] - positions
            q, k, v = (part.transpose(0, 1)[None] for part in (q, k, v))
            out = F.scaled_dot_product_attention(
                q, k, v, (age >= 0) & (age < layer.window), scale=layer.scale, enable_gqa=True
            )
            mixed.append(out[0].transpose(0, 1).flatten(1))
        return torch.cat(mixed)
