"""Grouped-query attention, split by head."""

import torch
from torch import Tensor

from plait_kernels.batch import Batch, KVCache, MambaCache
from plait_kernels.operands import Attention, Norm, Rope
from plait_models.config import DecoderConfig
from plait_models.layers import rope as rotation
from plait_models.loader import Loader
from plait_models.sharding import HeadShare, spans


def make_rope(config: DecoderConfig, device: torch.device, *, interleaved: bool = False) -> Rope:
    return Rope(rotation.frequencies(config).to(device), interleaved)


def _head_norms(loader: Loader, heads: int, dim: int, own: range | tuple[int, ...]) -> Tensor:
    """[own heads, dim]. Cohere stores a weight for each head, and Qwen3 one for all."""
    if len(loader.shape("weight") or ()) == 2:
        return loader.vector("weight", (heads, dim), spans(own, 1))
    return loader.vector("weight", (dim,)).expand(len(own), dim)


def _qk_norm_weights(loader: Loader, config: DecoderConfig, own: HeadShare) -> Tensor:
    """[own heads + own KV heads, dim]"""
    queries = _head_norms(loader / "q_norm", config.num_attention_heads, config.head_size, own.heads)
    keys = _head_norms(loader / "k_norm", config.kv_heads, config.head_size, own.groups)
    return torch.cat([queries, keys])


class AttentionMixer:
    def __init__(
        self,
        loader: Loader,
        config: DecoderConfig,
        *,
        rope: Rope | None,
        scale: float | None = None,
        window: int | None = None,
        qk_norm: tuple[float, bool] | None = None,  # eps, centered
        inputs: int | None = None,  # the width that q, k and v read, if not the hidden size
        qk_norm_offset: float = 0,  # added to the stored weights
        gated: bool = False,  # q_proj gives each head's query and then a gate, whose sigmoid scales the head's result
    ) -> None:
        self.kernels = loader.kernels
        self.ranks = loader.ranks
        heads = config.num_attention_heads
        kv_heads = config.kv_heads
        dim = config.head_size
        width = config.hidden_size
        bias = config.attention_bias
        own = self.ranks.share_heads(heads, kv_heads, "attention")

        rows_a_query = 2 * dim if gated else dim
        queries = heads * rows_a_query, rotation.rows(config, own.heads, rows_a_query)
        keys = kv_heads * dim, rotation.rows(config, own.groups, dim)
        values = kv_heads * dim, spans(own.groups, dim)
        finer = loader.for_attention_inputs(hybrid=config.is_hybrid)
        self.qkv = finer.by_output({"q_proj": queries, "k_proj": keys, "v_proj": values}, inputs or width, bias=bias)
        gates = heads * rows_a_query, spans(tuple(2 * head + 1 for head in own.heads), dim)
        self.gate = loader.by_output({"q_proj": gates}, inputs or width, bias=bias) if gated else None
        self.out = loader.by_input("o_proj", (width, heads * dim), spans(own.heads, dim), bias=bias)

        scale = dim**-0.5 if scale is None else scale
        magnitude = rotation.magnitude(config.rope_scaling) if rope else 1
        norm = None
        if qk_norm is None:
            assert magnitude == 1 or config.rotated_size == dim
            scale *= magnitude**2
        else:
            weights = _qk_norm_weights(loader, config, own) + qk_norm_offset
            weights[:, : config.rotated_size] *= magnitude
            weights = weights[:, [row for rows in rotation.rows(config, range(1), dim) for row in rows]]
            norm = Norm(weights.flatten(), *qk_norm, groups=len(weights))
        self.spec = Attention(
            heads=len(own.heads),
            kv_heads=len(own.groups),
            head_dim=dim,
            scale=scale,
            window=window,
            rope=rope,
            qk_norm=norm,
        )

    def attend(self, x: Tensor, norm: Norm | None, batch: Batch, cache: KVCache | MambaCache) -> Tensor:
        """The results of this rank's heads, for the projection `out`."""
        assert isinstance(cache, KVCache)
        qkv = self.qkv.mixer_input(x, batch.adapters, norm)
        mixed = self.kernels.attention(qkv, self.spec, batch.seen_by(cache), cache)
        return mixed if self.gate is None else mixed * self.gate(x, batch.adapters, norm=norm).sigmoid()

    def partial(
        self, hidden: Tensor, norm: Norm | None, scale: float, batch: Batch, cache: KVCache | MambaCache
    ) -> Tensor:
        """This rank's term of `forward`."""
        mixed = self.attend(hidden, norm, batch, cache)
        return self.out(mixed, batch.adapters, residual=self.ranks.once(hidden), scale=scale)

    def forward(
        self, hidden: Tensor, norm: Norm | None, scale: float, batch: Batch, cache: KVCache | MambaCache
    ) -> Tensor:
        """hidden + scale * attention(norm(hidden))"""
        return self.ranks.sum(self.partial(hidden, norm, scale, batch, cache))
