"""The output head of a draft, which may score only a part of the vocabulary."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from plait_kernels.operands import Matrix
from plait_models.layers.vocabulary import TokenTable


@dataclass(frozen=True, eq=False)
class Head:
    table: TokenTable
    matrix: Matrix  # the rows of the table that are scored
    token_ids: Tensor  # [columns] int32, the target's token for each of this rank's logits
    scale: float

    @classmethod
    def whole(cls, table: TokenTable, scale: float, scored: int | None) -> Self:
        """Scores the first `scored` tokens, or all. A rank past them keeps one, so that every rank has a guess."""
        own, matrix = table.tokens, table.matrix
        if scored is not None and scored < own.stop:
            own = own[: max(1, scored - own.start)]
            matrix = table.kernels.leading(matrix, len(own))
        token_ids = torch.arange(own.start, own.stop, dtype=torch.int32, device=table.kernels.device)
        return cls(table, matrix, token_ids, scale)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.table.kernels.linear(hidden, self.matrix, scale=self.scale)
