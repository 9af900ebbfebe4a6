"""The ops that every back end offers. They are cut at fusion boundaries."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from plait_kernels.batch import Batch, KVCache, MambaCache
from plait_kernels.operands import MLP, Attention, DeltaNet, Experts, Mamba, Matrix, Norm, Recurrence, Sampling, Screen
from plait_kernels.quantization import Quantized
from plait_kernels.reference import projections
from plait_kernels.variants import Selector


class KernelsUnavailable(Exception):
    """A back end cannot run on this machine. The message is one line that says why."""


class Kernels(ABC):
    """Activations are contiguous [tokens, width] tensors of any size, and no op changes its inputs, caches aside.

    Results are fp32, except that `mixer_input`, `attention`, `mamba` and `delta_net` may return `cache_dtype`. The op
    that comes next accepts that.
    """

    name: str
    device: torch.device
    cache_dtype: torch.dtype  # of Mamba rings, and by default of KV pages
    kv_dtype: torch.dtype | None = None  # of KV pages instead: float16, bfloat16, float8_e4m3fn, float8_e5m2 or int8
    state_dtype: torch.dtype = torch.float32  # in which Mamba states are stored; they are computed in fp32
    capturable: bool = True  # no op waits for the device
    has_fp8: bool = False  # `pack` takes it. All take the other formats.
    selector: Selector | None = None  # if ops have variants
    verdict_cache: Path | None = None  # if given, a warm-up checks the variants and remembers the result there

    @abstractmethod
    def pack(self, weight: Tensor | Quantized, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        """Copy a host weight, [outputs, inputs] or [experts, outputs, inputs], and its fp32 bias to the device."""

    def unpack(self, matrix: Matrix) -> Matrix:
        """The matrix as the reference packs it. Only checks and fallbacks need this."""
        raise KernelsUnavailable(f"the {self.name} kernels cannot unpack their weights, so they cannot be checked")

    def overwrite(self, matrix: Matrix, block: Tensor, *, row: int, column: int) -> None:
        """Write a host block into an ungated, unstacked matrix that was packed from fp32. Its memory stays the same."""
        rows, columns = block.shape
        matrix.data.narrow(0, row, rows).narrow(1, column, columns).copy_(block)

    def leading(self, matrix: Matrix, outputs: int) -> Matrix:
        """The first `outputs` outputs of an ungated, unbiased, unstacked matrix, in the same memory."""
        assert 1 <= outputs <= matrix.outputs and not matrix.gated and matrix.bias is None
        return replace(matrix, outputs=outputs)  # in every layout, an output's place does not depend on later ones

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

    def mixer_input(
        self, x: Tensor, matrix: Matrix, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """`linear`, for a result that only `attention`, `mamba` or `delta_net` reads."""
        return self.linear(x, matrix, norm=norm, residual=residual)

    def with_squares(self, projected: Tensor, x: Tensor, eps: float) -> Tensor:
        """A shard's term of a projection whose RMSNorm spans all shards, [tokens, outputs + 1].

        `projected` was normalised by this shard's `x` alone. That is undone, and the last column is sum(x^2).
        """
        return projections.with_squares(projected, x, eps)

    def finish_split_norm(
        self, total: Tensor, width: int, eps: float, *, bias: Tensor | None, residual: Tensor, scale: float
    ) -> Tensor:
        """residual + scale * (total[:, :-1] / sqrt(total[:, -1:] / width + eps) + bias), for the sum of those terms."""
        return projections.finish_split_norm(total, width, eps, bias, residual, scale)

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

    def run_experts(
        self, x: Tensor, stack: MLP, chosen: Tensor, shares: Tensor, *, residual: Tensor | None = None
    ) -> Tensor:
        """residual + the sum of share * expert(x), for a model that routes by a rule of its own.

        `chosen`, int32 [tokens, top_k], has distinct experts for each token, and `shares` their weights.
        """
        raise KernelsUnavailable(f"the {self.name} kernels run experts only with a softmax router")

    @abstractmethod
    def attention(self, qkv: Tensor, layer: Attention, batch: Batch, cache: KVCache) -> Tensor:
        """Normalise and rotate queries and keys, store keys and values, and attend causally."""

    @abstractmethod
    def mamba(self, projected: Tensor, layer: Mamba, batch: Batch, cache: MambaCache) -> Tensor:
        """From (z, x, B, C, dt) to y * silu(z): the convolution, then the ring or, for prefill rows, the scan."""

    def delta_net(self, projected: Tensor, layer: DeltaNet, batch: Batch, cache: MambaCache) -> Tensor:
        """From (z, v, k, q, dt, b) to norm(o) * silu(z), with the ring for decode rows, as `mamba`."""
        raise KernelsUnavailable(f"the {self.name} kernels have no Gated DeltaNet")

    @abstractmethod
    def keep(self, kept: Tensor, batch: Batch, cache: KVCache | MambaCache) -> None:
        """After the batch has run, leave the cache as if each decode row had been the chain of its accepted nodes.

        `kept`, int32 [decode_rows], is the lineage of each row's last accepted node, and arbitrary for empty rows.
        The node of its i-th set bit moves to position start + i, in the pages or in every ring.
        """

    def keep_layers(self, kept: Tensor, batch: Batch, caches: Sequence[KVCache | MambaCache]) -> None:
        """`keep` in every layer's cache."""
        for cache in caches:
            self.keep(kept, batch.seen_by(cache), cache)

    def fold_layers(self, batch: Batch, layers: Sequence[tuple[Recurrence, MambaCache]]) -> None:
        """Fold each row's ring into its state, from `folded` to `fold_to`, in every layer.

        The rows are decode rows of one token, whose place in the rings may be overwritten.
        """
        for layer, cache in layers:
            unconfirmed = torch.zeros(batch.rows, layer.width + layer.channels + layer.heads, device=self.device)
            if isinstance(layer, DeltaNet):
                self.delta_net(F.pad(unconfirmed, (0, layer.heads)), layer, batch, cache)
            else:
                assert isinstance(layer, Mamba)
                self.mamba(unconfirmed, layer, batch, cache)

    def screen(self, head: Matrix) -> Screen | None:
        """What `screened_logits` needs, or None if that would be no faster than `linear`."""
        return None

    def screened_logits(self, x: Tensor, screen: Screen, sampling: Sampling, first_token: int, scale: float) -> Tensor:
        """Logits for which `cutoff` and `sample` give the very results that they give for those of `linear`.

        Only the logits that decide those results are sure to be exact. Column i is token `first_token + i`.
        """
        return self.linear(x, screen.exact, scale=scale)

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

    @abstractmethod
    def candidates(
        self, logits: Tensor, token_ids: Tensor, sampling: Sampling, count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's `count` (1 to 4) best scores in falling order, their int32 tokens, and the logsumexp of all.

        The score is logit + temperature * the noise of `sample`, so the first token is the one that `sample` picks,
        rounding aside. Top-k and top-p are ignored. Column i is token `token_ids[i]`, and the lowest token wins a tie.
        NaN counts as -inf, and so do missing columns. A score of -inf comes with any of the tokens, perhaps a repeat.
        """
