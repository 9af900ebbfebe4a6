"""MLPs and experts, split by their inner width."""

from typing import NamedTuple, Protocol

from torch import Tensor

from plait_kernels.batch import Batch
from plait_kernels.interface import Kernels
from plait_kernels.operands import MLP, Experts, Norm
from plait_models.layers.projection import Projection
from plait_models.loader import Loader, Piece
from plait_models.sharding import Ranks

Dense = tuple[Projection, Projection]  # gate_up, down


class AnyFeedForward(Protocol):
    """An architecture with another activation or routing rule than `FeedForward` brings a class of its own."""

    def forward(
        self, hidden: Tensor, norm: Norm, residual: Tensor | None, scale: float, adapters: Tensor | None
    ) -> Tensor:
        """This rank's term of residual + scale * feed_forward(norm(hidden))"""


class FeedForward:
    """SwiGLU, in a dense MLP, in experts that are weighted by a softmax over the top k, or in both. It is one op."""

    def __init__(self, kernels: Kernels, dense: Dense | None, experts: Experts | None = None) -> None:
        self.kernels = kernels
        self.experts = experts
        fits_the_op = dense is not None and all(each.is_one_product for each in dense)
        self.adapted = None if fits_the_op else dense  # has adapters, or blocks
        self.mlp = MLP(dense[0].matrix, dense[1].matrix) if dense and fits_the_op else None

    def forward(
        self, hidden: Tensor, norm: Norm, residual: Tensor | None, scale: float = 1.0, adapters: Tensor | None = None
    ) -> Tensor:
        """This rank's term of residual + scale * (mlp(norm(hidden)) + experts(norm(hidden)))"""
        if self.adapted:
            gate_up, down = self.adapted
            residual = down(gate_up(hidden, adapters, norm=norm), adapters, residual=residual, scale=scale)
            if self.experts is None:
                return residual
        return self.kernels.feed_forward(hidden, self.mlp, self.experts, norm=norm, residual=residual, scale=scale)


class FeedForwardBlock:
    """hidden + scale * feed_forward(norm(hidden)), summed over the ranks."""

    def __init__(self, feed_forward: AnyFeedForward, norm: Norm, ranks: Ranks, scale: float = 1.0) -> None:
        self._feed_forward = feed_forward
        self._norm = norm
        self._ranks = ranks
        self._scale = scale

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        residual = self._ranks.once(hidden)
        own_term = self._feed_forward.forward(hidden, self._norm, residual, self._scale, batch.adapters)
        return self._ranks.sum(own_term)


class MLPNames(NamedTuple):
    """What a checkpoint calls an MLP's matrices. Experts that are stored one by one have `{expert}` in each."""

    gate_up: tuple[str, ...]  # one matrix that holds the gate and then the other half, or the two apart
    down: str
    suffix: str = ".weight"
    gated: bool = True  # otherwise `gate_up` names the one matrix before the activation

    def of_expert(self, expert: int) -> "MLPNames":
        gate_up = tuple(name.format(expert=expert) for name in self.gate_up)
        return self._replace(gate_up=gate_up, down=self.down.format(expert=expert))

    def are_in(self, loader: Loader) -> bool:
        return loader.has(self.of_expert(0).gate_up[0] + self.suffix)


LLAMA_MLP = MLPNames(("gate_proj", "up_proj"), "down_proj")
SEPARATE_EXPERTS = MLPNames(("experts.{expert}.gate_proj", "experts.{expert}.up_proj"), "experts.{expert}.down_proj")
STACKED_EXPERTS = MLPNames(("experts.gate_up_proj",), "experts.down_proj", suffix="")


def load_mlp(loader: Loader, width: int, inner: int, *, bias: bool = False, names: MLPNames = LLAMA_MLP) -> Dense:
    gate_up, down = _pieces(loader.ranks, names, width, inner)
    gate_up_bias = loader.biases(gate_up) if bias else None
    down_bias = loader.ranks.once(loader.biases(down)) if bias else None
    return loader.fused(gate_up, gate_up_bias, gated=names.gated), loader.fused(down, down_bias)


def load_stacked_mlp(loader: Loader, width: int, inner: int, stack: tuple[int, ...], names: MLPNames) -> Dense:
    """The matrices have the leading dimensions `stack`."""
    gate_up, down = _pieces(loader.ranks, names, width, inner, stack)
    return loader.fused(gate_up, gated=names.gated), loader.fused(down)


def load_expert_stack(loader: Loader, width: int, inner: int, count: int, names: MLPNames) -> MLP:
    """The matrices of `count` experts, whether they are stored one by one or stacked."""
    if "{expert}" in names.down:
        experts = [_pieces(loader.ranks, names.of_expert(expert), width, inner) for expert in range(count)]
        gate_ups, downs = zip(*experts, strict=True)
        return MLP(loader.stacked(gate_ups, gated=names.gated), loader.stacked(downs))
    gate_up, down = load_stacked_mlp(loader, width, inner, (count,), names)
    return MLP(gate_up.matrix, down.matrix)


def _pieces(
    ranks: Ranks, names: MLPNames, width: int, inner: int, stack: tuple[int, ...] = ()
) -> tuple[list[Piece], list[Piece]]:
    """This rank's parts of the gate and the other half, and of the matrix after them."""
    own = ranks.share(inner, "an MLP width")
    if len(names.gate_up) == 2 or not names.gated:
        outputs = inner
        rows = [own]
    else:
        outputs = 2 * inner
        rows = [own, range(inner + own.start, inner + own.stop)]
    gate_up = [Piece(name, (*stack, outputs, width), rows, suffix=names.suffix) for name in names.gate_up]
    down = [Piece(names.down, (*stack, width, inner), columns=[own], suffix=names.suffix)]
    return gate_up, down
