"""The weights and settings that the ops take. Every tensor is contiguous, and fp32 unless it says otherwise."""

from dataclasses import dataclass, field

from torch import Tensor

from plait_kernels.quantization import WeightFormat


@dataclass(frozen=True, eq=False)
class Matrix:
    """A projection's weight, or a stack of them, as `Kernels.pack` laid it out."""

    data: Tensor  # the layout and dtype are the back end's own
    bias: Tensor | None  # the layout is the back end's own
    outputs: int  # width of the result: half the weight's rows if gated
    inputs: int
    gated: bool  # the result is silu(first half) * second half
    scales: Tensor | None  # of quantized `data`, in the back end's own layout
    format: WeightFormat | None = field(default=None, kw_only=True)  # None if `data` holds plain floats
    zeros: Tensor | None = field(default=None, kw_only=True)  # these two as in `Quantized`, but laid out like `scales`
    row_scales: Tensor | None = field(default=None, kw_only=True)

    @property
    def rows(self) -> int:
        """How many of the weight's rows count. `data` may hold more."""
        return 2 * self.outputs if self.gated else self.outputs

    @property
    def packing(self) -> str | None:
        """Names how a quantized weight is stored. It tells apart all that run different code."""
        if self.format is None or self.scales is None:
            return None
        kind, group = self.format
        if self.format.bits == 8:
            return kind
        scales = str(self.scales.dtype).removeprefix("torch.")
        return f"{kind}/{group}/{scales}" + ("" if self.zeros is None else "/zeros")


@dataclass(frozen=True, eq=False)
class Screen:
    """An output head, and a copy in fewer bits that tells which tokens cannot be sampled."""

    exact: Matrix
    rough: Matrix
    errors: Tensor  # [outputs] the most by which the two products with an input of length 1 differ


@dataclass(frozen=True, eq=False)
class Norm:
    """RMSNorm, or LayerNorm without bias if `centered`, over each of `groups` equal parts of a vector."""

    weight: Tensor  # [width]
    eps: float
    centered: bool = False
    groups: int = 1


@dataclass(frozen=True, eq=False)
class MLP:
    gate_up: Matrix  # gated, except that `run_experts` also takes a plain one, and squares its ReLU
    down: Matrix


@dataclass(frozen=True, eq=False)
class Experts:
    """Each token takes its `top_k` experts by router logit, weighted by the softmax over those logits."""

    router: Matrix  # one output an expert
    stack: MLP  # stacked matrices, without biases
    top_k: int


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Tensor  # [head_dim / 2] the angle is float32(position) * frequency
    interleaved: bool  # pairs are (2i, 2i + 1) rather than (i, i + head_dim / 2)


@dataclass(frozen=True, eq=False)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # keys that a query sees, its own included
    rope: Rope | None = None
    qk_norm: Norm | None = None  # over queries then keys, one group a head, before the rotation


@dataclass(frozen=True, eq=False)
class Recurrence:
    """A convolution, then for each head a state [head_dim, state_size] that decays by exp(a dt) a token."""

    heads: int
    head_dim: int
    groups: int
    state_size: int
    conv_weight: Tensor  # [taps, channels] the last tap multiplies the current token
    conv_bias: Tensor  # [channels]
    dt_bias: Tensor  # [heads]
    dt_limit: tuple[float, float]
    a: Tensor  # [heads] negative

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        """The width of x, B and C together."""
        return self.width + 2 * self.groups * self.state_size


@dataclass(frozen=True, eq=False)
class Mamba(Recurrence):
    d: Tensor  # [heads]


@dataclass(frozen=True, eq=False)
class DeltaNet(Recurrence):
    """Gated DeltaNet. Its v, k and q take the places of x, B and C, so a group is a key head."""

    norm: Norm  # of the result, one group a head


@dataclass(frozen=True, eq=False)
class Sampling:
    """Settings for each row of logits."""

    temperature: Tensor  # [samples] 0 is greedy; otherwise at least 1e-5
    top_k: Tensor  # [samples] int32, 0 is off
    top_p: Tensor  # [samples] 1 is off
    seed_low: Tensor  # [samples] int32 bits
    seed_high: Tensor  # [samples] int32 bits
    positions: Tensor  # [samples] int32, the position that the sampled token will take
