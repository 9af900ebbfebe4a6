"""KV pages in 16 and 8 bits. torch's own conversions say what an entry must become."""

import random
from copy import copy

import pytest
import torch

from kernel_cases import operands
from kernel_cases.compare import REFERENCE, assert_identical, assert_near, place
from kernel_cases.histories import (
    BRIEF,
    HISTORIES,
    Sequences,
    Step,
    assert_history_agrees,
    decodes,
    nan_cache,
    prefills,
)
from kernel_cases.trees import TreeStep, random_tree

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
DTYPES = torch.float16, torch.bfloat16, E4M3, E5M2, torch.int8


def with_pages(kernels, dtype):
    if dtype == torch.bfloat16 and kernels.name == "triton" and kernels.device.type == "cpu":
        pytest.skip("the interpreter cuts bfloat16 off, where a GPU rounds")
    kernels = copy(kernels)
    kernels.kv_dtype = dtype
    return kernels


def read_back(kernels, values):
    """With a window of one, a token's result is its own stored value."""
    tokens, dim = values.shape
    layer, step = operands.attention(1, 1, dim, window=1), Step(prefill={0: tokens})
    sequences = Sequences([step])
    qkv = torch.cat([torch.zeros(tokens, 2 * dim), values], dim=1)
    arguments = (place(each, kernels) for each in (qkv, layer, sequences.advance(step)))
    return kernels.attention(*arguments, nan_cache(layer, sequences, kernels)).cpu()


def hard_to_round(dtype):
    """Values of the dtype (in 8 bits, all of them), the ties between them, and the floats beside those ties."""
    bits = torch.arange(128) if dtype.itemsize == 1 else torch.cat([torch.arange(40), torch.arange(0x3BD0, 0x3C28)])
    sizes = bits.to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype).float()
    sizes = sizes[sizes.isfinite() & ((sizes == 0) | (sizes > 1e-30))]
    ties = (sizes[:-1] + sizes[1:]) / 2
    beyond = torch.tensor([464.0, 480.0, 61440.0, 65520.0, 1e6, 1e30])
    sizes = torch.cat([sizes, ties, ties.nextafter(sizes[1:]), ties.nextafter(sizes[:-1]), beyond])
    return torch.nn.functional.pad(torch.cat([sizes, -sizes]), (0, -2 * len(sizes) % 64)).view(-1, 64)


def assert_rounds_and_saturates(kernels):
    dtype = kernels.kv_dtype
    values, most = hard_to_round(dtype), torch.finfo(dtype).max
    assert_identical(read_back(kernels, values), values.clamp(-most, most).to(dtype).float())


@pytest.mark.parametrize("dtype", DTYPES[:-1], ids=str)
def test_entries_round_to_the_nearest_and_saturate(kernels, dtype):
    assert_rounds_and_saturates(with_pages(REFERENCE, dtype))
    assert_rounds_and_saturates(with_pages(kernels, dtype))


def test_e4m3_works_on_gpus_that_lack_the_type(triton_kernels):
    kernels = with_pages(triton_kernels(), E4M3)
    kernels.has_fp8 = False
    assert_rounds_and_saturates(kernels)


def test_int8_errs_by_half_a_step_of_each_tokens_own_size(kernels):
    values = torch.randn(21, 24) * torch.logspace(-20, 20, 21)[:, None]
    values[3] = 0
    step = values.abs().amax(1, keepdim=True) / 127
    for each in REFERENCE, kernels:
        errors = (read_back(with_pages(each, torch.int8), values) - values).abs()
        assert (errors <= 0.501 * step).all()
        assert (errors > 0.4 * step).any()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_attention_agrees_with_narrow_pages(kernels, dtype):
    rope = None if dtype == torch.float16 else "halves"  # its ties are so dense that some rotated key lies on one
    assert_history_agrees(with_pages(kernels, dtype), operands.attention(6, 2, 20, rope=rope), BRIEF)


def test_scales_follow_their_keys_through_windows_and_splits(kernels):
    steps = [*prefills(1, 150), *decodes(1, (4, 2), (1, 1))]
    layer = operands.attention(2, 1, 8, window=140, qk_norm="rms")
    assert_history_agrees(with_pages(kernels, torch.int8), layer, steps)


@pytest.mark.parametrize("dtype", [torch.float16, E4M3, torch.int8], ids=str)
def test_an_accepted_path_moves_with_its_scales(kernels, dtype):
    tree = random_tree(random.Random(1), 9)
    assert tree[-1] & (tree[-1] + 1), "the path must have a gap"
    history = [TreeStep({}, prefill={1: 13}), TreeStep({1: (tree, 8)}), TreeStep({1: ([1], 0)})]
    layer, sequences = operands.attention(4, 2, 12), Sequences([each.step for each in history])
    both = with_pages(kernels, dtype), with_pages(REFERENCE, dtype)
    caches = [nan_cache(layer, sequences, each) for each in both]
    for entry in history:
        batch, kept = entry.advance(sequences)
        qkv = torch.randn(len(batch.token_rows), 8 * 12)
        results = []
        for each, cache in zip(both, caches, strict=True):
            results.append(each.attention(*(place(x, each) for x in (qkv, layer, batch)), cache))
            if batch.decode_rows:
                each.keep_layers(place(kept, each), place(batch, each), [cache])
        assert_near(*results, kernels)


@pytest.mark.slow
@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_narrow_pages_agree_over_every_history(kernels, dtype, history):
    assert_history_agrees(with_pages(kernels, dtype), operands.attention(4, 1, 64), HISTORIES[history])
