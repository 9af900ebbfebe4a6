"""A step's inputs. They reach the device as one int32 buffer, whose layout follows from the step's shape alone."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from plait_kernels.batch import Batch, Prefill
from plait_kernels.operands import Sampling
from plait_server.sequences import Row

_FLOATS = ("temperature", "top_p")


@dataclass(frozen=True)
class Shape:
    """All that the host knows while it launches a step. Steps of one shape can share a CUDA graph."""

    rows: int
    tokens: int
    samples: int
    drafting_rows: int
    width: int  # most tokens in a decode row
    draft_size: int
    filtered: bool  # some row has top-k or top-p
    prefills: tuple[Prefill, ...] = ()

    @property
    def sections(self) -> dict[str, int]:
        return {
            **dict.fromkeys(("tokens", "next_tokens", "token_rows"), self.tokens),
            **dict.fromkeys(("slots", "starts", "folded", "fold_to"), self.rows),
            **dict.fromkeys(("sample_at", "guesses", "positions"), self.samples),
            **dict.fromkeys(("temperature", "top_k", "top_p", "seed_low", "seed_high"), self.samples),
            **dict.fromkeys(("first_samples", "draft_slots", "draft_rows"), self.drafting_rows),
            "offsets": self.rows + 1,
            "draft_offsets": self.drafting_rows + 1,
        }


@dataclass(frozen=True)
class Inputs:
    shape: Shape
    tokens: Tensor  # [tokens]
    next_tokens: Tensor  # [tokens] the token after each, where a prompt gives it
    batch: Batch
    sample_at: Tensor  # [samples] the tokens that are sampled after
    sampling: Sampling
    guesses: Tensor  # [samples] the draft's token for each sample; -1 for a row's last
    first_samples: Tensor  # [drafting_rows]
    draft_batch: Batch  # one token for each drafting row; the drafter fills in the starts


def shape_of(rows: Sequence[Row]) -> Shape:
    """Decode rows must come first."""
    offsets = list(accumulate((len(row.tokens) for row in rows), initial=0))
    return Shape(
        rows=len(rows),
        tokens=offsets[-1],
        samples=sum(row.samples for row in rows),
        drafting_rows=sum(row.next_draft_depth > 0 for row in rows),
        width=max((len(row.tokens) for row in rows if row.decoding), default=1),
        draft_size=max(row.next_draft_depth for row in rows),
        filtered=any(row.filtered for row in rows),
        prefills=tuple(
            Prefill(offset, len(row.tokens), row.slot, row.start)
            for offset, row in zip(offsets, rows, strict=False)
            if not row.decoding
        ),
    )


def pack(rows: Sequence[Row], shape: Shape) -> Tensor:
    """The buffer for these rows, padded to the shape."""
    lists: dict[str, list[float]] = defaultdict(list)
    for index, row in enumerate(rows):
        _add_row(lists, index, row)
    tokens, drafting = len(lists["tokens"]), len(lists["draft_slots"])
    lists["draft_rows"] += range(drafting)
    lists["draft_offsets"] += range(drafting)
    lists["sample_at"] += range(tokens, shape.tokens)
    padding = {"token_rows": -1, "draft_rows": -1, "guesses": -1, "offsets": tokens, "draft_offsets": drafting}

    words: list[float] = []
    for name, size in shape.sections.items():
        values = lists[name]
        words += np.array(values, np.float32).view(np.uint32).tolist() if name in _FLOATS else values
        words += [padding.get(name, 0)] * (_aligned(size) - len(values))
    return torch.from_numpy(np.array(words, np.int64).astype(np.int32))


def _add_row(lists: dict[str, list[float]], index: int, row: Row) -> None:
    count, offset, settings = len(row.tokens), len(lists["tokens"]), row.settings
    lists["offsets"].append(offset)
    lists["slots"].append(row.slot)
    lists["starts"].append(row.start)
    lists["folded"].append(row.folded)
    lists["fold_to"].append(row.fold_to)
    lists["tokens"] += row.tokens
    lists["next_tokens"] += [*row.tokens[1:], row.next_token]
    lists["token_rows"] += [index] * count
    if row.next_draft_depth:
        lists["first_samples"].append(len(lists["sample_at"]))
        lists["draft_slots"].append(row.slot)
    for i in range(count - row.samples, count):
        lists["sample_at"].append(offset + i)
        lists["guesses"].append(row.tokens[i + 1] if i + 1 < count else -1)
        lists["positions"].append(row.start + i + 1)
        lists["temperature"].append(settings.temperature)
        lists["top_k"].append(settings.top_k)
        lists["top_p"].append(settings.top_p)
        lists["seed_low"].append(settings.seed & 0xFFFFFFFF)
        lists["seed_high"].append(settings.seed >> 32)


def unpack(buffer: Tensor, shape: Shape, page_table: Tensor) -> Inputs:
    """Views of the buffer."""
    sections = shape.sections
    pieces = buffer.split_with_sizes([part for size in sections.values() for part in (size, _aligned(size) - size)])
    view = dict(zip(sections, pieces[::2], strict=True))
    for name in _FLOATS:
        view[name] = view[name].view(torch.float32)
    by_row = (view[name] for name in ("offsets", "slots", "starts", "folded", "fold_to", "token_rows"))
    offsets, slots, starts, folded, fold_to, token_rows = by_row
    unused = view["draft_slots"]  # drafts have no Mamba layers
    return Inputs(
        shape=shape,
        tokens=view["tokens"],
        next_tokens=view["next_tokens"],
        batch=Batch(offsets, slots, starts, folded, fold_to, token_rows, page_table, shape.width, shape.prefills),
        sample_at=view["sample_at"],
        sampling=Sampling(*(view[name] for name in Sampling.__dataclass_fields__)),
        guesses=view["guesses"],
        first_samples=view["first_samples"],
        draft_batch=Batch(
            view["draft_offsets"], view["draft_slots"], unused, unused, unused, view["draft_rows"], page_table, 1, ()
        ),
    )


def _aligned(size: int) -> int:
    """Sections start at multiples of 16 bytes, or Triton would compile a kernel for each alignment."""
    return -(-size // 4) * 4
