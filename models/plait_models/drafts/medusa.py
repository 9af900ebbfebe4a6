"""Medusa heads in TGI's layouts. From the target's state at position t, head i guesses token t + 2 + i."""

import re

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from plait_models.config import Config
from plait_models.decoder import Decoder
from plait_models.drafts.head import Head
from plait_models.errors import LoadError, check_fit
from plait_models.layers.vocabulary import TokenTable
from plait_models.loader import Loader


class MedusaConfig(Config):
    medusa_num_heads: PositiveInt
    medusa_num_layers: PositiveInt = 1


class Blocks:
    """x + silu(W x + b) for several (W, b) in one matmul, split by output."""

    def __init__(self, loader: Loader, names: list[str], width: int) -> None:
        self.kernels, self.ranks, self.count = loader.kernels, loader.ranks, len(names)
        own = [self.ranks.share(width, "a hidden size")]
        self.matrix = loader.by_output({f"{name}.linear": (width, own) for name in names}, width, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        """[rows, blocks, width]"""
        projected = self.kernels.linear(x, self.matrix).unflatten(1, (self.count, -1))
        return x[:, None] + F.silu(self.ranks.join(projected, x.shape[1]))


class MedusaV2:
    """One block a head, all through the target's own lm_head."""

    def __init__(self, loader: Loader, target: Decoder, heads: int, scored: int | None) -> None:
        self.head = Head.whole(target.lm_head, target.logit_scale, scored)
        self.heads, self.lm_head, self.token_ids = heads, target.lm_head, self.head.token_ids
        self.blocks = Blocks(loader, [f"{head}.0" for head in range(heads)], target.config.hidden_size)

    def logits(self, hidden: Tensor, heads: int | None = None) -> Tensor:
        """[rows, heads, columns] of the first `heads` heads, or all."""
        states = self.blocks.forward(hidden)[:, :heads].contiguous()
        return self.head.logits(states.flatten(0, 1)).unflatten(0, states.shape[:2])


class MedusaV1:
    """Each head has its own chain of blocks and its own output matrix."""

    def __init__(self, loader: Loader, target: Decoder, heads: int, depth: int, scored: int | None) -> None:
        vocab_size, width = target.config.vocab_size, target.config.hidden_size
        self.chains = [[Blocks(loader, [f"{head}.{j}"], width) for j in range(depth)] for head in range(heads)]
        tables = [TokenTable(loader / head / depth, vocab_size, width) for head in range(heads)]
        self.outputs = [Head.whole(table, target.logit_scale, scored) for table in tables]
        self.heads, self.token_ids = heads, self.outputs[0].token_ids

    def logits(self, hidden: Tensor, heads: int | None = None) -> Tensor:
        """[rows, heads, columns] of the first `heads` heads, or all."""
        logits = []
        for chain, output in zip(self.chains[:heads], self.outputs[:heads], strict=True):
            state = hidden
            for block in chain:
                state = block.forward(state)[:, 0]
            logits.append(output.logits(state))
        return torch.stack(logits, dim=1)


def load_medusa(
    loader: Loader, config: MedusaConfig, target: Decoder, wanted: int | None, scored: int | None
) -> MedusaV1 | MedusaV2:
    """Load the first `wanted` heads, or all. The tensors say how many there are: published configs can be wrong."""
    weights, depth = loader.weights, config.medusa_num_layers
    head_of = {name: int(match[1]) for name in weights.shapes if (match := re.match(r"(\d+)\.\d+\.", name))}
    stored = max(head_of.values(), default=config.medusa_num_heads - 1) + 1
    heads = min(wanted or stored, stored)
    own_outputs = [weights.shapes[name] for name in head_of if re.fullmatch(r"\d+\.\d+\.weight", name)]
    if block := weights.shapes.get("0.0.linear.weight"):
        check_fit(weights.folder, "hidden size", block[0], target.config.hidden_size)
    medusa: MedusaV1 | MedusaV2
    if own_outputs:
        check_fit(weights.folder, "vocabulary size", own_outputs[0][0], target.config.vocab_size)
        medusa = MedusaV1(loader, target, heads, depth, scored)
    elif depth == 1:
        medusa = MedusaV2(loader, target, heads, scored)
    else:
        raise LoadError(
            f"{weights.folder}: heads that share the lm_head have 1 layer, but medusa_num_layers is {depth}"
        )
    weights.check_all_read(spare=lambda name: head_of.get(name, 0) >= heads)
    return medusa
