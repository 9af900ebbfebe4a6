"""Turns named tensors into a rank's operands."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from plait_kernels.interface import Kernels
from plait_kernels.operands import Matrix, Norm
from plait_models.sharding import Ranks
from plait_models.weights import Shape, Weights

Parts = Sequence[range] | None


@dataclass(frozen=True)
class Loader:
    """`loader / "mlp"` reads the names under "mlp."."""

    weights: Weights
    kernels: Kernels
    ranks: Ranks
    dtype: torch.dtype  # of matrices; all else is fp32
    prefix: str = ""

    def __truediv__(self, name: str | int) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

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

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        return self.kernels.pack(weight.to(self.dtype), bias, gated=gated)

    def by_output(
        self, projections: dict[str, tuple[int, Parts]], inputs: int, *, bias: bool = False, gated: bool = False
    ) -> Matrix:
        """Projections of the same input, each given as name: (outputs, this rank's outputs), fused into one."""
        weights = [self.read(f"{name}.weight", (rows, inputs), 0, own) for name, (rows, own) in projections.items()]
        biases = [self.vector(f"{name}.bias", (rows,), own) for name, (rows, own) in projections.items() if bias]
        fused = torch.cat(weights) if len(weights) > 1 else weights[0]
        return self.pack(fused, torch.cat(biases) if bias else None, gated=gated)

    def by_input(self, name: str, shape: tuple[int, int], own: Parts, *, bias: bool = False) -> Matrix:
        """A projection of this rank's inputs. The ranks' results add up to the whole."""
        stored_bias = self.vector(f"{name}.bias", shape[:1]) if bias else None
        return self.pack(self.read(f"{name}.weight", shape, 1, own), self.ranks.once(stored_bias))
