"""Granite: dense, with experts, and the Granite 4 hybrids. Llama is dense Granite without the multipliers."""

import math
from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from plait_kernels.batch import Batch
from plait_models.decoder import Architecture, Decoder, LayerCache
from plait_models.layers.attention import AttentionMixer, make_rope
from plait_models.layers.feed_forward import FeedForward, load_experts, load_fused_mlp, load_mlp
from plait_models.layers.mamba import MambaConfig, MambaMixer
from plait_models.loader import Loader


class GraniteLayer:
    """A Mamba-2 or attention mixer, then experts plus a shared MLP."""

    def __init__(self, loader: Loader, config: "Granite", index: int, *, input_norm: bool = True) -> None:
        self.ranks, self.scale = loader.ranks, config.residual_multiplier
        width, eps = config.hidden_size, config.rms_norm_eps
        self.input_norm = loader.norm("input_layernorm", width, eps) if input_norm else None
        self.mixer = config.load_mixer(loader, index)
        self.spec = self.mixer.spec
        self.post_norm = loader.norm("post_attention_layernorm", width, eps)
        self.feed_forward = config.load_feed_forward(loader)

    def forward(self, hidden: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        hidden = self.mixer.forward(hidden, self.input_norm, self.scale, batch, cache)
        hidden = self.feed_forward.forward(hidden, self.post_norm, self.ranks.once(hidden), self.scale, batch.adapters)
        return self.ranks.sum(hidden)


class Granite(Architecture):
    rms_norm_eps: float = 1e-6
    mlp_bias: bool = False
    embedding_multiplier: float = 1
    residual_multiplier: float = 1
    attention_multiplier: float | None = 1  # the softmax scale itself; None is 1 / sqrt(head_dim)
    logits_scaling: PositiveFloat = 1  # a divisor

    def load(self, loader: Loader) -> Decoder:
        return Decoder(
            loader,
            self,
            lambda layer, index: GraniteLayer(layer, self, index),
            loader.norm("model.norm", self.hidden_size, self.rms_norm_eps),
            embedding_scale=self.embedding_multiplier,
            logit_scale=1 / self.logits_scaling,
        )

    @property
    def rotates(self) -> bool:
        return True

    def load_mixer(self, loader: Loader, index: int) -> AttentionMixer | MambaMixer:
        rope = make_rope(self, loader.kernels.device) if self.rotates else None
        return AttentionMixer(loader / "self_attn", self, rope=rope, scale=self.attention_multiplier)

    def load_feed_forward(self, loader: Loader) -> FeedForward:
        dense = load_mlp(loader / "mlp", self.hidden_size, self.intermediate_size, bias=self.mlp_bias)
        return FeedForward(loader.kernels, dense)


class Llama(Granite):
    attention_multiplier: float | None = None


class GraniteMoe(Granite):
    """GraniteMoe, and GraniteMoeShared, which adds the shared MLP."""

    num_local_experts: NonNegativeInt = 8
    num_experts_per_tok: NonNegativeInt = 2
    shared_intermediate_size: NonNegativeInt = 0

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if not self.num_local_experts and not self.shared_intermediate_size:
            raise ValueError("the model has neither experts nor a shared MLP")
        if self.num_local_experts and not 1 <= self.num_experts_per_tok <= self.num_local_experts:
            raise ValueError(f"num_experts_per_tok must be from 1 to {self.num_local_experts}")
        return self

    def load_feed_forward(self, loader: Loader) -> FeedForward:
        width, shared, count = self.hidden_size, self.shared_intermediate_size, self.num_local_experts
        routed = loader / "block_sparse_moe"
        return FeedForward(
            loader.kernels,
            load_fused_mlp(loader / "shared_mlp", width, shared) if shared else None,
            load_experts(routed, width, self.intermediate_size, count, self.num_experts_per_tok) if count else None,
        )


class GraniteMoeHybrid(GraniteMoe):
    shared_intermediate_size: NonNegativeInt = 1024
    position_embedding_type: Literal["rope", "nope"] | None = None
    layer_types: tuple[Literal["mamba", "linear_attention", "attention", "full_attention"], ...] | None = None
    mamba_n_heads: PositiveInt = 128
    mamba_n_groups: PositiveInt = 1
    mamba_d_state: PositiveInt = 256
    mamba_d_conv: PositiveInt = 4
    mamba_expand: PositiveInt = 2
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: tuple[float, float] | None = None

    @model_validator(mode="after")
    def _check_mamba(self) -> Self:
        self.check_layer_types(self.layer_types)
        if self.mamba_expand * self.hidden_size % self.mamba_n_heads or self.mamba_n_heads % self.mamba_n_groups:
            raise ValueError("mamba_n_groups must divide mamba_n_heads, and that mamba_expand * hidden_size")
        return self

    @property
    def rotates(self) -> bool:
        return self.position_embedding_type == "rope"

    def load_mixer(self, loader: Loader, index: int) -> AttentionMixer | MambaMixer:
        if self.layer_types and self.layer_types[index] in ("attention", "full_attention"):
            return super().load_mixer(loader, index)
        config = MambaConfig(
            hidden_size=self.hidden_size,
            heads=self.mamba_n_heads,
            head_dim=self.mamba_expand * self.hidden_size // self.mamba_n_heads,
            groups=self.mamba_n_groups,
            state_size=self.mamba_d_state,
            taps=self.mamba_d_conv,
            conv_bias=self.mamba_conv_bias,
            proj_bias=self.mamba_proj_bias,
            dt_limit=self.time_step_limit or (0.0, math.inf),
            eps=self.rms_norm_eps,
        )
        return MambaMixer(loader / "mamba", config)
