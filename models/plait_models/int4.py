"""What `--quantize int4` knows without running a model: which matrices need more bits, and which inputs matter."""

from typing import NamedTuple

import torch
from torch import Tensor

from plait_kernels.quantization import GROUP, Scheme

_SPANS = 8
_ROWS_A_SPAN = 32
_MOST_IMPORTANCE = 256  # a column may be small because its input is unused


class Precision(NamedTuple):
    scheme: Scheme
    group: int


def of_attention_inputs(*, hybrid: bool) -> Precision:
    """q, k and v lose the most for their size. A hybrid has so few of them that it can afford int8."""
    return Precision("int8", GROUP) if hybrid else Precision("int4", GROUP // 2)


def sampled_rows(outputs: int) -> list[range]:
    """Those that tell a matrix's importance. Every rank reads the same ones, so that all round alike."""
    if outputs <= _SPANS * _ROWS_A_SPAN:
        return [range(outputs)]
    starts = (span * outputs // _SPANS for span in range(_SPANS))
    return [range(start, start + _ROWS_A_SPAN) for start in starts]


def guess_importance(sample: Tensor) -> Tensor:
    """[..., 1, inputs], from a matrix's `sampled_rows`. The guesses of matrices that share their inputs add up.

    A few inputs are far larger than the rest, and training gives them small weights. So a column that is smaller than
    the typical one counts for more, by the square of the ratio of their mean squares.
    """
    # In fp64, so that the order of the sum does not show.
    squares = torch.cat([span.double().square().sum(-2, keepdim=True) for span in sample.split(_ROWS_A_SPAN, -2)], -2)
    squares = squares.sum(-2, keepdim=True)
    ratios = (squares.median(-1, keepdim=True).values / squares).nan_to_num(1)
    return sample.shape[-2] * ratios.square().clamp(1, _MOST_IMPORTANCE).float()
