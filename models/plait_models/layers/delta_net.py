"""The Gated DeltaNet mixer, split by head. Its norm is over each head, so it takes one all-reduce."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from plait_kernels.batch import Batch, KVCache, MambaCache
from plait_kernels.operands import DeltaNet, Norm
from plait_models.loader import Loader
from plait_models.sharding import Parts, spans


@dataclass(frozen=True)
class DeltaNetConfig:
    hidden_size: int
    value_heads: int
    value_dim: int
    key_heads: int
    key_dim: int
    taps: int
    eps: float


class DeltaNetMixer:
    def __init__(self, loader: Loader, config: DeltaNetConfig) -> None:
        self.kernels = loader.kernels
        self.ranks = loader.ranks
        heads = config.value_heads
        own = self.ranks.share_heads(heads, config.key_heads, "DeltaNet")
        key_width = config.key_heads * config.key_dim
        width = heads * config.value_dim
        channels = 2 * key_width + width

        # The checkpoint has q, k and v. The op takes them in the opposite order.
        q = spans(own.groups, config.key_dim)
        k = spans(own.groups, config.key_dim, key_width)
        v = spans(own.heads, config.value_dim, 2 * key_width)
        z = spans(own.heads, config.value_dim)
        projections: dict[str, tuple[int, Parts]] = {
            "in_proj_z": (width, z),
            "in_proj_qkv": (channels, [*v, *k, *q]),
            "in_proj_a": (heads, [own.heads]),
            "in_proj_b": (heads, [own.heads]),
        }
        self.in_proj = loader.by_output(projections, config.hidden_size)
        taps = loader.vector("conv1d.weight", (channels, 1, config.taps), [*v, *k, *q])[:, 0].T.contiguous()
        norm_weight = loader.vector("norm.weight", (config.value_dim,)).repeat(len(own.heads))
        self.spec = DeltaNet(
            heads=len(own.heads),
            head_dim=config.value_dim,
            groups=len(own.groups),
            state_size=config.key_dim,
            conv_weight=taps,
            conv_bias=torch.zeros_like(taps[0]),
            dt_bias=loader.vector("dt_bias", (heads,), [own.heads]),
            dt_limit=(0.0, math.inf),
            a=-loader.vector("A_log", (heads,), [own.heads]).exp(),
            norm=Norm(norm_weight, config.eps, groups=len(own.heads)),
        )
        self.out = loader.by_input("out_proj", (config.hidden_size, width), z)

    def forward(
        self, hidden: Tensor, norm: Norm | None, scale: float, batch: Batch, cache: KVCache | MambaCache
    ) -> Tensor:
        """hidden + scale * out_proj(gated_norm(delta_rule(in_proj(norm(hidden)))))"""
        assert isinstance(cache, MambaCache)
        projected = self.in_proj.mixer_input(hidden, batch.adapters, norm)
        mixed = self.kernels.delta_net(projected, self.spec, batch, cache)
        return self.ranks.sum(self.out(mixed, batch.adapters, residual=self.ranks.once(hidden), scale=scale))
