"""Granite: dense, with experts, and the Granite 4 hybrids. Llama is dense Granite without the multipliers."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from plait_kernels.batch import Batch
from plait_kernels.operands import Experts, Norm
from plait_models.decoder import Architecture, Decoder, LayerCache
from plait_models.layers.attention import AttentionMixer, make_rope
from plait_models.layers.delta_net import DeltaNetMixer
from plait_models.layers.feed_forward import (
    SEPARATE_EXPERTS,
    STACKED_EXPERTS,
    AnyFeedForward,
    Dense,
    FeedForward,
    FeedForwardBlock,
    MLPNames,
    load_expert_stack,
    load_mlp,
    load_stacked_mlp,
)
from plait_models.layers.mamba import MambaConfig, MambaMixer
from plait_models.loader import Loader

Mixer = AttentionMixer | MambaMixer | DeltaNetMixer

_PUBLISHED_EXPERTS = MLPNames(("input_linear",), "output_linear")
_RESAVED_EXPERTS = (
    # By llm-compressor, with transformers 5 and before it.
    SEPARATE_EXPERTS,
    MLPNames(("input_linear.{expert}",), "output_linear.{expert}"),
    # By transformers 5.
    STACKED_EXPERTS,
)


class GraniteLayer:
    """A mixer, then an MLP, experts or both."""

    def __init__(self, loader: Loader, config: "Granite", index: int, *, input_norm: bool = True) -> None:
        self.ranks = loader.ranks
        self.scale = config.residual_multiplier
        self.input_norm = config.load_norm(loader, "input_layernorm") if input_norm else None
        self.mixer = config.load_mixer(loader, index)
        self.spec = self.mixer.spec
        self.post_norm = config.load_norm(loader, "post_attention_layernorm")
        self.feed_forward = config.load_feed_forward_at(loader, index)

    @cached_property
    def feed_forward_block(self) -> FeedForwardBlock:
        """Bound at its first use, so that a subclass may replace the parts after this class has loaded them."""
        return FeedForwardBlock(self.feed_forward, self.post_norm, self.ranks, self.scale)

    def forward(self, hidden: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        hidden = self.mixer.forward(hidden, self.input_norm, self.scale, batch, cache)
        return self.feed_forward_block(hidden, batch)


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
            self.load_norm(loader, "model.norm"),
            embedding_scale=self.embedding_multiplier,
            logit_scale=1 / self.logits_scaling,
        )

    @property
    def rotates(self) -> bool:
        return True

    def load_norm(self, loader: Loader, name: str) -> Norm:
        return loader.norm(name, self.hidden_size, self.rms_norm_eps)

    def load_mixer(self, loader: Loader, index: int) -> Mixer:
        rope = make_rope(self, loader.kernels.device) if self.rotates else None
        return AttentionMixer(loader / "self_attn", self, rope=rope, scale=self.attention_multiplier)

    def load_feed_forward(self, loader: Loader) -> AnyFeedForward:
        dense = load_mlp(loader / "mlp", self.hidden_size, self.intermediate_size, bias=self.mlp_bias)
        return FeedForward(loader.kernels, dense)

    def load_feed_forward_at(self, loader: Loader, index: int) -> AnyFeedForward:
        """For an architecture whose layers differ in it."""
        return self.load_feed_forward(loader)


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
        shared = experts = None
        if self.shared_intermediate_size:
            shared = load_fused_mlp(loader / "shared_mlp", self.hidden_size, self.shared_intermediate_size)
        if self.num_local_experts:
            experts = load_experts(
                loader / "block_sparse_moe",
                width=self.hidden_size,
                inner=self.intermediate_size,
                count=self.num_local_experts,
                top_k=self.num_experts_per_tok,
            )
        return FeedForward(loader.kernels, shared, experts)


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
        mamba_width = self.mamba_expand * self.hidden_size
        if mamba_width % self.mamba_n_heads or self.mamba_n_heads % self.mamba_n_groups:
            raise ValueError("mamba_n_groups must divide mamba_n_heads, and that mamba_expand * hidden_size")
        return self

    @property
    def rotates(self) -> bool:
        return self.position_embedding_type == "rope"

    @property
    def is_hybrid(self) -> bool:
        return not self.layer_types or not {"mamba", "linear_attention"}.isdisjoint(self.layer_types)

    def load_mixer(self, loader: Loader, index: int) -> Mixer:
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


def load_fused_mlp(
    loader: Loader,
    width: int,
    inner: int,
    stack: tuple[int, ...] = (),
    names: tuple[str, str] = ("input_linear", "output_linear"),
    suffix: str = ".weight",
) -> Dense:
    """One tensor holds the gate, then the other half."""
    gate_up, down = names
    return load_stacked_mlp(loader, width, inner, stack, MLPNames((gate_up,), down, suffix))


def load_experts(loader: Loader, width: int, inner: int, count: int, top_k: int) -> Experts:
    """Each token takes the `top_k` experts with the highest router logits, weighted by the softmax over those."""
    names = next((names for names in _RESAVED_EXPERTS if names.are_in(loader)), _PUBLISHED_EXPERTS)
    stack = load_expert_stack(loader, width, inner, count, names)
    router_name = "router.weight" if loader.has("router.weight") else "router.layer.weight"
    unquantized = replace(loader, scheme=None)  # a small error in the router's logits would choose other experts
    router = unquantized.pack(loader.read(router_name, (count, width)))
    return Experts(router, stack, top_k)
