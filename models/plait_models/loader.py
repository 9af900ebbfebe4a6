"""Turns named tensors into a rank's operands."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from plait_kernels.interface import Kernels
from plait_kernels.operands import Matrix, Norm
from plait_kernels.quantization import GROUP, Quantized, Scheme, quantize, to_fp8
from plait_models import int4
from plait_models.adapter_room import Adaptable, AdapterRoom
from plait_models.adapters import Adapter
from plait_models.errors import LoadError
from plait_models.layers.projection import Block, Lora, Projection
from plait_models.regrouping import join
from plait_models.sharding import Parts, Ranks, take
from plait_models.weights import Shape, Weights

log = logging.getLogger(__name__)


class Piece(NamedTuple):
    """A rank's part of one module's weight."""

    module: str
    shape: Shape  # [..., outputs, inputs], of the whole
    rows: Parts = None
    columns: Parts = None  # only if it has all the rows
    suffix: str = ".weight"


class _Rows(NamedTuple):
    weight: Tensor | Quantized  # [..., outputs, inputs], widened unless it is stored in 4 bits
    scales: Tensor | None = None  # [..., outputs, 1], if every row is stored in FP8 with one scale
    order: Tensor | None = None  # as in `Block`
    importance: Tensor | None = None  # [..., pieces, inputs], if it is to be rounded to int4

    @property
    def kind(self) -> str | None:
        return self.weight.format.kind if isinstance(self.weight, Quantized) else None


@dataclass(frozen=True)
class Loader:
    """`loader / "mlp"` reads the names under "mlp."."""

    weights: Weights
    kernels: Kernels
    ranks: Ranks
    dtype: torch.dtype  # of matrices; all else is fp32
    prefix: str = ""
    scheme: Scheme | None = None
    adapters: Sequence[Adapter] = ()
    int4_group: int = GROUP
    adapter_room: AdapterRoom | None = None  # in place of `adapters`

    def __truediv__(self, name: str | int) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def for_attention_inputs(self, *, hybrid: bool) -> Self:
        if self.scheme != "int4":
            return self
        scheme, group = int4.of_attention_inputs(hybrid=hybrid)
        return replace(self, scheme=scheme, int4_group=group)

    def has(self, name: str) -> bool:
        return self.prefix + name in self.weights.shapes

    def shape(self, name: str) -> Shape | None:
        return self.weights.shapes.get(self.prefix + name)

    def read(self, name: str, shape: Shape, dim: int = 0, parts: Parts = None) -> Tensor:
        return self.weights.read(self.prefix + name, shape, dim, parts)

    def vector(self, name: str, shape: Shape, parts: Parts = None) -> Tensor:
        return self.read(name, shape, 0, parts).to(self.kernels.device, torch.float32, copy=True).contiguous()

    def norm(self, name: str, width: int, eps: float, *, centered: bool = False) -> Norm:
        return Norm(self.vector(f"{name}.weight", (width,)), eps, centered)

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False, importance: Tensor | None = None
    ) -> Matrix:
        if self.scheme is None:
            return self.kernels.pack(weight.to(self.dtype), bias, gated=gated)
        rounded = quantize(weight.to(self.kernels.device), self.scheme, importance, self.int4_group)
        return self.kernels.pack(rounded, bias, gated=gated)

    def by_output(
        self, projections: dict[str, tuple[int, Parts]], inputs: int, *, bias: bool = False, gated: bool = False
    ) -> Projection:
        """Projections of the same input, each given as name: (outputs, this rank's outputs), fused into one."""
        pieces = [Piece(name, (rows, inputs), own) for name, (rows, own) in projections.items()]
        return self.fused(pieces, self.biases(pieces) if bias else None, gated=gated)

    def by_input(self, name: str, shape: tuple[int, int], own: Parts, *, bias: bool = False) -> Projection:
        """A projection of this rank's inputs. The ranks' results add up to the whole."""
        pieces = [Piece(name, shape, columns=own)]
        return self.fused(pieces, self.ranks.once(self.biases(pieces)) if bias else None)

    def biases(self, pieces: Sequence[Piece]) -> Tensor:
        """Those of the pieces' rows, one after another."""
        return torch.cat([self.vector(f"{piece.module}.bias", piece.shape[:1], piece.rows) for piece in pieces])

    def fused(self, pieces: Sequence[Piece], bias: Tensor | None = None, *, gated: bool = False) -> Projection:
        """The pieces' rows, one after another."""
        rows = [self._read_rows(piece) for piece in pieces]
        if len(pieces[0].shape) > 2:
            self._warn_if_widened(rows)
            return Projection(self.kernels, self._pack_rows(_join(rows, _concatenate), bias, gated=gated))
        lora = self.lora(pieces)
        runs = self._runs(rows)
        if len(runs) > 1 or runs[0].order is not None:
            blocks = self._pack_apart(runs, bias)
            return Projection(self.kernels, blocks[0].matrix, lora, gated_later=gated, blocks=blocks)
        gated_later = gated and lora is not None
        matrix = self._pack_rows(runs[0], bias, gated=gated and not gated_later)
        return Projection(self.kernels, matrix, lora, gated_later=gated_later)

    def stacked(self, experts: Sequence[Sequence[Piece]], *, gated: bool = False) -> Matrix:
        """[experts, outputs, inputs], from the pieces of experts that are stored one by one."""
        rows = [[self._read_rows(piece, of_expert=True) for piece in pieces] for pieces in experts]
        self._warn_if_widened([each for own in rows for each in own])
        rows_by_expert = [_join(rows.pop(0), _concatenate) for _ in experts]
        return self._pack_rows(_join(rows_by_expert, torch.stack), gated=gated)

    def stored_matrix(self, name: str, shape: Shape, rows: Parts) -> Matrix | None:
        """These rows of an embedding or a head, if it is stored in 4 bits, with its columns in order."""
        packed = self.weights.read_packed(self.prefix + name, shape, rows)
        return self._pack_rows(_Rows(packed.weight), gated=False) if packed and packed.order is None else None

    def lora(self, pieces: Sequence[Piece], *, embedding: bool = False) -> Lora | None:
        """Each piece's B fills its own rows and ranks. An embedding's A has a row for each token."""
        if self.adapter_room:
            parts = [
                Adaptable(self.prefix + each.module, each.shape[0], each.shape[1], each.rows, each.columns)
                for each in pieces
            ]
            return self.adapter_room.reserve(parts, embedding=embedding)
        if not self.adapters:
            return None
        downs, ups, owners = [], [], []
        for piece in pieces:
            outputs, inputs = piece.shape
            no_ranks = take(torch.zeros(outputs, 0), 0, piece.rows)  # a piece that no adapter changes keeps its rows
            own_ups = [no_ranks]
            for number, adapter in enumerate(self.adapters, start=1):
                module = self.prefix + piece.module
                if factors := adapter.factors(module, outputs, inputs, embedding=embedding, dtype=self.dtype):
                    a, b = factors
                    downs.append(take(a, 1, piece.columns))
                    own_ups.append(take(b, 0, piece.rows))
                    owners += [number] * len(a)
            ups.append(torch.cat(own_ups, dim=1))
        if not owners:
            return None
        down = torch.cat(downs).T if embedding else torch.cat(downs)
        return Lora(
            down=self.kernels.pack(down.contiguous()),
            up=self.kernels.pack(torch.block_diag(*ups).contiguous()),
            owners=torch.tensor(owners, dtype=torch.int32, device=self.kernels.device),
        )

    def _read_rows(self, piece: Piece, *, of_expert: bool = False) -> _Rows:
        module, shape, rows, columns, suffix = piece
        name = self.prefix + module + suffix
        if packed := self.weights.read_packed(name, shape, rows, columns):
            if packed.order is not None and (of_expert or len(shape) > 2):
                raise self._act_order_error(piece)
            return _Rows(packed.weight, order=packed.order)
        weight = self.weights.read(name, shape, len(shape) - (1 if columns else 2), columns or rows)
        scales = self.weights.row_scales(name)
        importance = self._importance(name, shape, columns) if self.scheme == "int4" else None
        return _Rows(weight, None if scales is None else take(scales, -2, rows), importance=importance)

    def _importance(self, name: str, shape: Shape, columns: Parts) -> Tensor:
        sample = self.weights.read(name, shape, len(shape) - 2, int4.sampled_rows(shape[-2]))
        return take(int4.guess_importance(sample.to(self.kernels.device)), -1, columns)

    def _runs(self, rows: Sequence[_Rows]) -> list[_Rows]:
        """Joins the neighbours that one matrix can hold with nothing widened."""
        runs: list[list[_Rows]] = []
        for each in rows:
            if runs and self._fit_together(runs[-1][0], each):
                runs[-1].append(each)
            else:
                runs.append([each])
        return [_join(run, _concatenate) for run in runs]

    def _fit_together(self, first: _Rows, second: _Rows) -> bool:
        if first.order is not None or second.order is not None:
            return first.order is not None and second.order is not None and torch.equal(first.order, second.order)
        if self.weights.has_packed and self._stays_fp8(first) != self._stays_fp8(second):
            return False
        return first.kind == second.kind

    def _stays_fp8(self, rows: _Rows) -> bool:
        """FP8 rows of a checkpoint stay as they are if the device has FP8."""
        return rows.scales is not None and self.kernels.has_fp8 and self.scheme in (None, "fp8")

    def _pack_rows(self, rows: _Rows, bias: Tensor | None = None, *, gated: bool) -> Matrix:
        """4-bit rows stay as they are, whatever the scheme."""
        if isinstance(rows.weight, Quantized):
            return self.kernels.pack(rows.weight.map(Tensor.contiguous), bias, gated=gated)
        if self._stays_fp8(rows):
            return self.kernels.pack(to_fp8(rows.weight, rows.scales), bias, gated=gated)
        importance = None if rows.importance is None else rows.importance.sum(-2)
        return self.pack(rows.weight, bias, gated=gated, importance=importance)

    def _pack_apart(self, runs: Sequence[_Rows], bias: Tensor | None) -> tuple[Block, ...]:
        biases = [None] * len(runs) if bias is None else bias.split([each.weight.shape[0] for each in runs])
        orders = [None if each.order is None else each.order.to(self.kernels.device) for each in runs]
        matrices = [self._pack_rows(each, own, gated=False) for each, own in zip(runs, biases, strict=True)]
        return tuple(map(Block, matrices, orders))

    def _warn_if_widened(self, rows: Sequence[_Rows]) -> None:
        """Experts are one tensor, which has one format."""
        if len({each.kind for each in rows}) > 1:
            log.warning("the experts of %s differ in their formats, so none stays in 4 bits", self.prefix.rstrip("."))

    def _act_order_error(self, piece: Piece) -> LoadError:
        return LoadError(
            f"{self.weights.folder}: the expert {self.prefix}{piece.module} was quantized with act-order (desc_act), "
            "which is supported only outside experts; pass a checkpoint with desc_act false or static_groups true"
        )


def _join(rows: Sequence[_Rows], combine: Callable[[list[Tensor]], Tensor]) -> _Rows:
    """Rows of different kinds are widened."""
    packed = [each.weight for each in rows if isinstance(each.weight, Quantized)]
    if packed and len({each.kind for each in rows}) == 1:
        return _Rows(join(packed, combine), order=rows[0].order)
    weights = [each.weight.widen() if isinstance(each.weight, Quantized) else each.weight for each in rows]
    scales = [each.scales for each in rows if each.scales is not None]
    importances = [each.importance for each in rows if each.importance is not None]
    return _Rows(
        combine(weights),
        combine(scales) if len(scales) == len(rows) else None,
        importance=combine(importances) if len(importances) == len(rows) else None,
    )


def _concatenate(rows: list[Tensor]) -> Tensor:
    return torch.cat(rows, -2) if len(rows) > 1 else rows[0]
