"""A projection, and what LoRA adapters add to it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from plait_kernels.interface import Kernels
from plait_kernels.operands import Matrix, Norm


@dataclass(frozen=True, eq=False)
class Lora:
    """B A x for all adapters at once, with their ranks side by side. A token's other adapters are masked out.

    So any mix of adapters is two products of fixed shapes, which a graph can hold.
    """

    down: Matrix  # A
    up: Matrix  # B, times each adapter's scaling
    owners: Tensor  # [ranks] int32: the adapter of each, from 1
    users: set[int] | None = None  # the adapters that change this projection, if it may be skipped without any

    @property
    def is_idle(self) -> bool:
        return self.users is not None and not self.users

    def add(self, kernels: Kernels, low: Tensor, adapters: Tensor, residual: Tensor | None, scale: float) -> Tensor:
        """residual + scale * B low, where `low` is A x and `adapters` has each token's."""
        own_low = low.masked_fill(adapters[:, None] != self.owners, 0)  # a product would spread an overflow as NaN
        return kernels.linear(own_low, self.up, residual=residual, scale=scale)


class Block(NamedTuple):
    """Some rows of a projection."""

    matrix: Matrix
    order: Tensor | None  # [columns] the input that each column reads, if GPTQ's act-order has moved them


@dataclass(frozen=True, eq=False)
class Projection:
    kernels: Kernels
    matrix: Matrix
    lora: Lora | None = None
    gated_later: bool = False  # the matrix is not gated, as the adapters' part must be added first
    blocks: tuple[Block, ...] = ()  # in place of `matrix`, if the rows differ in format or the columns are out of order

    @property
    def is_one_product(self) -> bool:
        """Its `matrix` is all of it."""
        return self.lora is None and not self.blocks

    def __call__(
        self,
        x: Tensor,
        adapters: Tensor | None = None,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        """As `Kernels.linear`. A gated one takes no residual and no scale."""
        residual = self._add_adapters(x, adapters, norm, residual, scale)
        if self.blocks:
            y = self._by_block(partial(self.kernels.linear, scale=scale), x, norm, residual)
        else:
            y = self.kernels.linear(x, self.matrix, norm=norm, residual=residual, scale=scale)
        if self.gated_later:
            gate, up = y.chunk(2, dim=1)
            return F.silu(gate) * up
        return y

    def mixer_input(self, x: Tensor, adapters: Tensor | None, norm: Norm | None) -> Tensor:
        """As `Kernels.mixer_input`."""
        adapted = self._add_adapters(x, adapters, norm, None, 1.0)
        if self.blocks:
            return self._by_block(self.kernels.mixer_input, x, norm, adapted)
        return self.kernels.mixer_input(x, self.matrix, norm=norm, residual=adapted)

    def _by_block(self, op: Callable[..., Tensor], x: Tensor, norm: Norm | None, residual: Tensor | None) -> Tensor:
        if norm is not None and any(block.order is not None for block in self.blocks):
            x = self.kernels.norm(x.float(), norm)
            norm = None
        results = []
        start = 0
        for matrix, order in self.blocks:
            own_x = x if order is None else x.index_select(1, order)
            own_residual = None if residual is None else residual[:, start : start + matrix.outputs].contiguous()
            results.append(op(own_x, matrix, norm=norm, residual=own_residual))
            start += matrix.outputs
        return torch.cat(results, dim=1) if len(results) > 1 else results[0]

    def _add_adapters(
        self, x: Tensor, adapters: Tensor | None, norm: Norm | None, residual: Tensor | None, scale: float
    ) -> Tensor | None:
        if self.lora is None or adapters is None or self.lora.is_idle:
            return residual
        low = self.kernels.linear(x, self.lora.down, norm=norm)
        return self.lora.add(self.kernels, low, adapters, residual, scale)
