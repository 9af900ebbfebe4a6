"""Nemotron-H and Nemotron 3. Each layer is a norm and one of Mamba-2, attention, an MLP and experts."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from plait_kernels.batch import Batch
from plait_kernels.operands import Norm
from plait_models.config import TensorNames
from plait_models.decoder import Architecture, Decoder, Layer, LayerCache, MTPParts
from plait_models.layers.attention import AttentionMixer
from plait_models.layers.experts import Router, check_top_k
from plait_models.layers.feed_forward import AnyFeedForward, FeedForwardBlock, MLPNames, load_expert_stack, load_mlp
from plait_models.layers.mamba import MambaConfig, MambaMixer
from plait_models.loader import Loader

_MLP = MLPNames(("up_proj",), "down_proj", gated=False)
_SEPARATE_EXPERTS = MLPNames(("experts.{expert}.up_proj",), "experts.{expert}.down_proj", gated=False)
_STACKED_EXPERTS = MLPNames(("experts.up_proj",), "experts.down_proj", suffix="", gated=False)
_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}

Kind = Literal["mamba", "linear_attention", "attention", "full_attention", "mlp", "moe"]


def _from_pattern(kinds: Any) -> Any:
    """Older configs have a pattern, with a letter for each layer."""
    return [_LETTERS.get(letter, letter) for letter in kinds] if isinstance(kinds, str) else kinds


Kinds = Annotated[tuple[Kind, ...], BeforeValidator(_from_pattern)]


def _aliased(default: Any, *names: str) -> Any:
    """A field that has had several names. The first that a config has counts."""
    return Field(default, validation_alias=AliasChoices(*names))


class MixerLayer:
    def __init__(self, mixer: MambaMixer | AttentionMixer, norm: Norm) -> None:
        self.mixer = mixer
        self.norm = norm
        self.spec = mixer.spec

    def forward(self, hidden: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        return self.mixer.forward(hidden, self.norm, 1.0, batch, cache)


class FeedForwardLayer:
    spec = ()

    def __init__(self, loader: Loader, feed_forward: AnyFeedForward, norm: Norm) -> None:
        self.block = FeedForwardBlock(feed_forward, norm, loader.ranks)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        return self.block(hidden, batch)


class SquaredReluMLP:
    """down(relu(up(x))^2)"""

    def __init__(self, loader: Loader, config: "NemotronH", inner: int) -> None:
        self.up, self.down = load_mlp(loader, config.hidden_size, inner, bias=config.mlp_bias, names=_MLP)

    def forward(
        self, hidden: Tensor, norm: Norm, residual: Tensor | None, scale: float, adapters: Tensor | None
    ) -> Tensor:
        activated = self.up(hidden, adapters, norm=norm).relu_().square_()
        return self.down(activated, adapters, residual=residual, scale=scale)


class NemotronExperts:
    """shared(x) + fc2(experts(fc1(x))), or without the two projections. The router reads x itself."""

    def __init__(self, loader: Loader, config: "NemotronH") -> None:
        self.kernels = loader.kernels
        self.config = config
        width = config.hidden_size
        count = config.n_routed_experts
        latent = config.moe_latent_size
        self.router = Router(loader, self._route, width=width, count=count)
        self.correction = loader.vector("gate.e_score_correction_bias", (count,))
        names = _SEPARATE_EXPERTS if _SEPARATE_EXPERTS.are_in(loader) else _STACKED_EXPERTS
        self.stack = load_expert_stack(loader, latent or width, config.moe_intermediate_size, count, names)
        self.shared = SquaredReluMLP(loader / "shared_experts", config, config.moe_shared_expert_intermediate_size)
        self.latent_projections = None
        if latent:  # every rank has both whole: the second is linear, so the ranks' terms still add up
            self.latent_projections = (
                loader.by_output({"fc1_latent_proj": (latent, None)}, width, bias=config.mlp_bias),
                loader.by_input("fc2_latent_proj", (width, latent), None, bias=config.mlp_bias),
            )

    def forward(
        self, hidden: Tensor, norm: Norm, residual: Tensor | None, scale: float, adapters: Tensor | None
    ) -> Tensor:
        residual = self.shared.forward(hidden, norm, residual, scale, adapters)
        x = self.kernels.norm(hidden, norm)
        chosen, shares = self.router(x)
        if self.latent_projections is None:
            return self.kernels.run_experts(x, self.stack, chosen, scale * shares, residual=residual)
        narrow, widen = self.latent_projections
        routed = self.kernels.run_experts(narrow(x, adapters), self.stack, chosen, shares)
        return widen(routed, adapters, residual=residual, scale=scale)

    def _route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The correction steers the choice, and has no part in the shares."""
        scores = logits.sigmoid()
        chosen = (scores + self.correction).topk(self.config.num_experts_per_tok).indices
        shares = scores.gather(1, chosen)
        if self.config.norm_topk_prob:
            shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
        return self.config.routed_scaling_factor * shares, chosen


class NemotronH(Architecture):
    tensor_names = TensorNames(embedding="model.embeddings", unused=("mtp.",), aliases=(("backbone.", "model."),))

    layers_block_type: Kinds = _aliased(..., "layers_block_type", "layer_types", "hybrid_override_pattern")
    max_position_embeddings: PositiveInt = 4096
    layer_norm_epsilon: float = 1e-5

    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 128
    attention_bias: Literal[False] = False
    sliding_window: None = None

    mamba_num_heads: PositiveInt = 128
    mamba_head_dim: PositiveInt = 64
    mamba_hidden_act: Literal["silu", "swish"] = "silu"
    ssm_state_size: PositiveInt = 128
    n_groups: PositiveInt = _aliased(8, "mamba_n_groups", "n_groups")
    conv_kernel: PositiveInt = _aliased(4, "mamba_d_conv", "conv_kernel")
    use_conv_bias: bool = _aliased(True, "mamba_conv_bias", "use_conv_bias")
    time_step_limit: tuple[float, float] = _aliased((0.0, math.inf), "mamba_dt_limit", "time_step_limit")
    use_bias: bool = False

    mlp_hidden_act: Literal["relu2"] = "relu2"
    mlp_bias: bool = False
    n_routed_experts: PositiveInt = _aliased(8, "n_routed_experts", "num_local_experts")
    num_experts_per_tok: PositiveInt = 2
    moe_intermediate_size: PositiveInt = 7688
    moe_shared_expert_intermediate_size: PositiveInt = 7688
    moe_latent_size: PositiveInt | None = None
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1
    n_group: Literal[1] = 1

    num_nextn_predict_layers: NonNegativeInt = 0
    mtp_layers_block_type: Kinds | None = _aliased(None, "mtp_layers_block_type", "mtp_hybrid_override_pattern")

    @model_validator(mode="before")
    @classmethod
    def _count_layers(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """As in transformers, the list of kinds says how many layers there are."""
        kinds = fields.get("layers_block_type") or fields.get("layer_types") or fields.get("hybrid_override_pattern")
        return fields | {"num_hidden_layers": len(kinds)} if isinstance(kinds, list | str) else fields

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        check_top_k(self.num_experts_per_tok, self.n_routed_experts)
        if self.mamba_num_heads % self.n_groups:
            raise ValueError("n_groups must divide mamba_num_heads")
        return self

    def load(self, loader: Loader) -> Decoder:
        norm = self.load_norm(loader, "model.norm_f")
        return Decoder(loader, self, lambda layer, index: self.load_layer(layer, self.layers_block_type[index]), norm)

    def load_norm(self, loader: Loader, name: str) -> Norm:
        return loader.norm(name, self.hidden_size, self.layer_norm_epsilon)

    def load_layer(self, loader: Loader, kind: Kind) -> Layer:
        norm = self.load_norm(loader, "norm")
        mixer = loader / "mixer"
        match kind:
            case "mamba" | "linear_attention":
                return MixerLayer(MambaMixer(mixer, self._mamba), norm)
            case "attention" | "full_attention":
                return MixerLayer(AttentionMixer(mixer, self, rope=None), norm)
            case "mlp":
                return FeedForwardLayer(loader, SquaredReluMLP(mixer, self, self.intermediate_size), norm)
            case "moe":
                return FeedForwardLayer(loader, NemotronExperts(mixer, self), norm)

    @property
    def is_hybrid(self) -> bool:
        return not {"mamba", "linear_attention"}.isdisjoint(self.layers_block_type)

    @property
    def _mamba(self) -> MambaConfig:
        return MambaConfig(
            hidden_size=self.hidden_size,
            heads=self.mamba_num_heads,
            head_dim=self.mamba_head_dim,
            groups=self.n_groups,
            state_size=self.ssm_state_size,
            taps=self.conv_kernel,
            conv_bias=self.use_conv_bias,
            proj_bias=self.use_bias,
            dt_limit=self.time_step_limit,
            eps=self.layer_norm_epsilon,
        )

    @property
    def _mtp_kinds(self) -> tuple[Kind, ...]:
        return self.mtp_layers_block_type or ("attention", "moe")

    @property
    def has_mtp(self) -> bool:
        """A draft's passes cannot take back a recurrent state."""
        return self.num_nextn_predict_layers > 0 and not {"mamba", "linear_attention"} & {*self._mtp_kinds}

    def load_mtp(self, loader: Loader) -> MTPParts:
        kinds = self._mtp_kinds
        return MTPParts(
            embedding_norm=self.load_norm(loader, "layers.0.enorm"),
            state_norm=self.load_norm(loader, "layers.0.hnorm"),
            fusion="layers.0.eh_proj",
            layers=[self.load_layer(loader / "layers" / index, kind) for index, kind in enumerate(kinds)],
            norm=self.load_norm(loader, f"layers.{len(kinds) - 1}.final_layernorm"),
        )
