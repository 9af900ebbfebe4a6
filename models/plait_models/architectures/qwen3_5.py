"""Qwen3.5 and 3.6: three Gated DeltaNet layers to one of gated attention, with a dense MLP or experts."""

from dataclasses import replace
from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from plait_kernels.operands import Norm
from plait_models.architectures.granite import GraniteLayer, Llama, Mixer
from plait_models.config import Share, TensorNames
from plait_models.decoder import MTPParts
from plait_models.layers.attention import AttentionMixer, make_rope
from plait_models.layers.delta_net import DeltaNetConfig, DeltaNetMixer
from plait_models.layers.experts import check_top_k, load_softmax_experts
from plait_models.layers.feed_forward import FeedForward, load_mlp
from plait_models.loader import Loader


class Qwen35(Llama):
    tensor_names = TensorNames(
        unused=("model.visual.", "mtp."),
        aliases=(
            ("model.language_model.language_model.language_model.", "model."),  # as some transformers 5 save it
            ("model.language_model.", "model."),
        ),
    )
    rotates_partly = True

    head_dim: PositiveInt | None = 256
    num_key_value_heads: PositiveInt | None = 4
    max_position_embeddings: PositiveInt = 32768
    partial_rotary_factor: Share | None = 0.25
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["swish", "silu"] = "swish"
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...] | None = None
    full_attention_interval: PositiveInt = 4
    linear_num_value_heads: PositiveInt = 32
    linear_value_head_dim: PositiveInt = 128
    linear_num_key_heads: PositiveInt = 16
    linear_key_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: PositiveInt = 4
    mtp_num_hidden_layers: NonNegativeInt = 0
    mtp_use_dedicated_embeddings: bool = False

    @model_validator(mode="after")
    def _check_delta_net(self) -> Self:
        self.check_layer_types(self.layer_types)
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_key_heads must divide linear_num_value_heads")
        return self

    def load_norm(self, loader: Loader, name: str) -> Norm:
        """It scales by 1 + weight."""
        norm = super().load_norm(loader, name)
        return replace(norm, weight=1 + norm.weight)

    @property
    def is_hybrid(self) -> bool:
        return not all(map(self.attends, range(self.num_hidden_layers)))

    def attends(self, index: int) -> bool:
        if self.layer_types is None:
            return (index + 1) % self.full_attention_interval == 0
        return self.layer_types[index] == "full_attention"

    def load_mixer(self, loader: Loader, index: int) -> Mixer:
        if self.attends(index):
            rope = make_rope(self, loader.kernels.device)
            qk_norm = self.rms_norm_eps, False
            return AttentionMixer(loader / "self_attn", self, rope=rope, qk_norm=qk_norm, qk_norm_offset=1, gated=True)
        config = DeltaNetConfig(
            hidden_size=self.hidden_size,
            value_heads=self.linear_num_value_heads,
            value_dim=self.linear_value_head_dim,
            key_heads=self.linear_num_key_heads,
            key_dim=self.linear_key_head_dim,
            taps=self.linear_conv_kernel_dim,
            eps=self.rms_norm_eps,
        )
        return DeltaNetMixer(loader / "linear_attn", config)

    @property
    def has_mtp(self) -> bool:
        return self.mtp_num_hidden_layers > 0 and not self.mtp_use_dedicated_embeddings

    def load_mtp(self, loader: Loader) -> MTPParts:
        one_attention_layer = self.model_copy(update={"layer_types": ("full_attention",), "num_hidden_layers": 1})
        return MTPParts(
            embedding_norm=self.load_norm(loader, "pre_fc_norm_embedding"),
            state_norm=self.load_norm(loader, "pre_fc_norm_hidden"),
            fusion="fc",
            layers=[GraniteLayer(loader / "layers" / 0, one_attention_layer, 0)],
            norm=self.load_norm(loader, "norm"),
        )


class Qwen35Experts:
    """experts(x) + sigmoid(shared_expert_gate x) * shared_expert(x)"""

    def __init__(self, loader: Loader, config: "Qwen35Moe") -> None:
        width = config.hidden_size
        experts = load_softmax_experts(
            loader,
            width=width,
            inner=config.moe_intermediate_size,
            count=config.num_experts,
            top_k=config.num_experts_per_tok,
        )
        self.routed = FeedForward(loader.kernels, None, experts)
        shared = load_mlp(loader / "shared_expert", width, config.shared_expert_intermediate_size)
        self.shared = FeedForward(loader.kernels, shared)
        self.shared_gate = replace(loader, scheme=None).by_output({"shared_expert_gate": (1, None)}, width)

    def forward(
        self, hidden: Tensor, norm: Norm, residual: Tensor | None, scale: float, adapters: Tensor | None
    ) -> Tensor:
        routed = self.routed.forward(hidden, norm, residual, scale)
        shared = self.shared.forward(hidden, norm, None, scale, adapters)
        return routed.addcmul_(shared, self.shared_gate(hidden, adapters, norm=norm).sigmoid())


class Qwen35Moe(Qwen35):
    intermediate_size: PositiveInt = 1  # no layer is dense
    num_key_value_heads: PositiveInt | None = 2
    num_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        check_top_k(self.num_experts_per_tok, self.num_experts)
        return self

    def load_feed_forward(self, loader: Loader) -> Qwen35Experts:
        return Qwen35Experts(loader / "mlp", self)
