"""Random histories and large sizes, which take minutes in the interpreter."""

import random

import pytest
import torch

from kernel_cases import operands
from kernel_cases.compare import assert_op_agrees
from kernel_cases.histories import BRIEF, SLOTS, Step, assert_history_agrees, decodes, prefills

pytestmark = pytest.mark.slow


def random_history(draw):
    """Each slot takes a prompt in random pieces, then decodes, and now and then starts again."""
    decoding, steps = set(), []
    for _ in range(12):
        release = tuple(slot for slot in range(SLOTS) if draw.random() < 0.1)
        decoding -= set(release)
        decode, prefill = {}, {}
        for slot in draw.sample(range(SLOTS), draw.randint(1, SLOTS)):
            if slot in decoding or draw.random() < 0.3:
                decoding.add(slot)
                tokens = draw.randint(1, 6)
                decode[slot] = tokens, draw.randint(1, tokens)
            else:
                prefill[slot] = draw.choice([1, 2, 3, 15, 16, 17, 43, 64, 65, 128])
        steps.append(Step(decode, prefill, release, padding=draw.choice([0, 0, 2])))
    return steps


@pytest.mark.parametrize("seed", range(4))
def test_attention_agrees_over_a_random_history(kernels, seed):
    draw = random.Random(seed)
    layer = operands.attention(draw.choice([2, 6, 8]), 2, 12, window=draw.choice([None, 5, 70]), rope="halves")
    assert_history_agrees(kernels, layer, random_history(draw), table_width=8192)


@pytest.mark.parametrize("seed", range(4))
def test_mamba_agrees_over_a_random_history(kernels, seed):
    draw = random.Random(seed)
    assert_history_agrees(kernels, operands.mamba(2, 20, draw.choice([1, 2]), 40), random_history(draw))


@pytest.mark.parametrize("split", range(1, 20))
def test_a_prompt_may_be_split_anywhere(kernels, split):
    steps = [*prefills(1, split, 20 - split), *decodes(1, (1, 1))]
    assert_history_agrees(kernels, operands.mamba(1, 8, 1, 8), steps)
    assert_history_agrees(kernels, operands.attention(2, 1, 8, rope="halves"), steps)


@pytest.mark.parametrize("shape", [(48, 64, 1, 128), (130, 2, 1, 4)])
def test_mamba_agrees_with_many_heads(kernels, shape):
    assert_history_agrees(kernels, operands.mamba(*shape), BRIEF[:2], fold="early", ring=20)


def test_experts_agree_for_over_a_thousand_tokens(kernels):
    x, mlp, experts = torch.randn(1100, 24), operands.mlp(24, 70), operands.experts(24, 10, 5, 2)
    assert_op_agrees(kernels, "feed_forward", x, mlp, experts, norm=operands.norm(24), residual=x)


@pytest.mark.parametrize("tokens", [1, 5])
def test_experts_agree_at_a_published_inner_width(kernels, tokens):
    x, mlp, experts = torch.randn(tokens, 40), operands.mlp(40, 1536), operands.experts(40, 768, 4, 2)
    assert_op_agrees(kernels, "feed_forward", x, mlp, experts, norm=operands.norm(40))
