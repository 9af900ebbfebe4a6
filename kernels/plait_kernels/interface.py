"""The ops that every back end offers. They are cut at fusion boundaries."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from plait_kernels.batch import Batch, KVCache, MambaCache
from plait_kernels.operands import MLP, Attention, Experts, Mamba, Matrix, Norm, Sampling


class KernelsUnavailable(Exception):
    """A back end cannot run on this machine. The message is one line that says why."""


class Kernels(ABC):
    """Activations are contiguous [tokens, width] tensors of any size, and no op changes its inputs, caches aside.

    Results are fp32, except that `attention` and `mamba` may return `cache_dtype`, which `linear` accepts.
    """

    name: str
    device: torch.device
    cache_dtype: torch.dtype  # of KV pages and Mamba rings
    capturable: bool = True  # on decode rows, no op waits for the device

    @abstractmethod
    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        """Copy a host weight, [outputs, inputs] or [experts, outputs, inputs], and its fp32 bias to the device."""

    @abstractmethod
    def embed(self, tokens: Tensor, table: Matrix, first_token: int, scale: float) -> Tensor:
        """scale * table[tokens - first_token] for int32 tokens; zeros for those outside the table."""

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    @abstractmethod
    def linear(
        self, x: Tensor, matrix: Matrix, *, norm: Norm | None = None, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        """residual + scale * gate(norm(x) @ weight.T + bias)"""

    @abstractmethod
    def feed_forward(
        self,
        x: Tensor,
        mlp: MLP | None,
        experts: Experts | None,
        *,
        norm: Norm,
        residual: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        """residual + scale * (mlp(norm(x)) + experts(norm(x))), given at least one of the two."""

    @abstractmethod
    def attention(self, qkv: Tensor, layer: Attention, batch: Batch, cache: KVCache) -> Tensor:
        """Normalise and rotate queries and keys, store keys and values, and attend causally."""

    @abstractmethod
    def mamba(self, projected: Tensor, layer: Mamba, batch: Batch, cache: MambaCache) -> Tensor:
        """From (z, x, B, C, dt) to y * silu(z): the convolution, then the ring or, for prefill rows, the scan."""

    @abstractmethod
    def cutoff(self, logits: Tensor, sampling: Sampling) -> Tensor:
        """[samples] the least logit that top-k, then top-p, keep; -inf for rows that are greedy or have neither."""

    @abstractmethod
    def sample(
        self, logits: Tensor, sampling: Sampling | None, first_token: int = 0, cutoff: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each row's best score and its int32 token, among the logits that reach the cutoff.

        The score is logit / temperature plus Gumbel noise, or the bare logit for greedy rows and without `sampling`.
        Column i is token `first_token + i`. The lowest token wins a tie. A row with NaN gives some valid token.
        """
