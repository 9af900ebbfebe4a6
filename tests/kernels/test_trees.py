import random

import pytest
import torch

from kernel_cases import operands
from kernel_cases.compare import REFERENCE, assert_identical, place
from kernel_cases.histories import Sequences, Step, nan_cache, op_and_width
from kernel_cases.trees import TreeStep, assert_trees_follow_their_paths, nodes_of, random_tree, random_tree_history
from plait_kernels.batch import MAX_NODES
from plait_kernels.cpu.backend import CpuKernels
from plait_server.cache.kinds import pools_of

MIXERS = {
    "attention": lambda: operands.attention(3, 1, 20, rope="halves"),
    "window": lambda: operands.attention(2, 2, 8, rope="halves", window=3),
    "mamba": lambda: operands.mamba(4, 12, 2, 8),
    "delta_net": lambda: operands.delta_net(4, 12, 2, 8),
}


@pytest.fixture(params=["reference", "c", "triton"])
def kernels(request):
    if request.param == "triton":
        return request.getfixturevalue("triton_kernels")()
    return CpuKernels() if request.param == "c" else REFERENCE


@pytest.mark.parametrize(("heads", "kv_heads", "window"), [(3, 1, None), (2, 2, 3), (2, 1, 70)])
def test_each_node_attends_to_its_own_path(kernels, heads, kv_heads, window):
    layer = operands.attention(heads, kv_heads, 12, rope="halves", window=window)
    assert_trees_follow_their_paths(kernels, layer, random_tree_history(heads + kv_heads, 3, 125), table_width=64)


@pytest.mark.parametrize(("fold", "taps"), [("late", 4), ("anywhere", 2)])
def test_each_node_follows_the_recurrence_along_its_own_path(kernels, fold, taps):
    layer = operands.mamba(2, 12, 1, 8, taps=taps)
    assert_trees_follow_their_paths(kernels, layer, random_tree_history(taps, 4, 29), fold=fold)


@pytest.mark.parametrize(("fold", "taps", "conv_bias"), [("late", 4, 0.0), ("anywhere", 2, 4.0)])
def test_each_node_follows_the_delta_rule_along_its_own_path(kernels, fold, taps, conv_bias):
    layer = operands.delta_net(2, 12, 1, 8, taps=taps, conv_bias=conv_bias)
    assert_trees_follow_their_paths(kernels, layer, random_tree_history(taps, 4, 70), fold=fold)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("op", ["attention", "mamba", "delta_net"])
def test_long_histories_of_trees_follow_their_paths(kernels, op, seed):
    draw = random.Random(seed)
    if op == "attention":
        window = draw.choice([None, 1, 2, 5, 16, 64])
        layer = operands.attention(draw.choice([2, 6, 10]), 2, 20, rope="halves", window=window)
    else:
        layer = getattr(operands, op)(4, 40, draw.choice([1, 2]), 20, taps=draw.randint(2, 5))
    history = random_tree_history(seed, 10, draw.randint(50, 130))
    assert_trees_follow_their_paths(kernels, layer, history, table_width=draw.choice([None, 8192]))


@pytest.mark.parametrize("mixer", ["attention", "mamba"])
def test_keeping_paths_that_are_in_place_and_empty_rows_changes_no_cache(kernels, mixer):
    tree = [0b1, 0b11, 0b111, 0b1001]
    entry = TreeStep({0: (tree, 2), 2: (tree, 0)}, padding=2)
    sequences = Sequences([entry.step])
    cache = nan_cache(MIXERS[mixer](), sequences, kernels)
    pools = [pool.normal_() for pool in pools_of(cache)]
    before, (batch, kept) = [pool.clone() for pool in pools], entry.advance(sequences)
    kernels.keep(place(kept, kernels), place(batch, kernels), cache)
    assert_identical(pools, before)


@pytest.mark.parametrize("prompt", [5, 111, 124, 127])  # trees cross pages, and the spans of attend.c
@pytest.mark.parametrize("mixer", MIXERS)
def test_in_c_a_node_has_the_same_bits_as_its_path_run_as_a_chain(mixer, prompt):
    kernels, layer, tree = CpuKernels(), MIXERS[mixer](), random_tree(random.Random(prompt), MAX_NODES)
    op, width = op_and_width(layer)
    first, entry = Step(prefill={0: prompt}), TreeStep({0: (tree, 0)})
    earlier, inputs = torch.randn(prompt, width), torch.randn(MAX_NODES, width)

    def after_the_prompt(advance, inputs):
        sequences = Sequences([first, entry.step])
        cache = nan_cache(layer, sequences, kernels)
        getattr(kernels, op)(earlier, layer, sequences.advance(first), cache)
        return getattr(kernels, op)(inputs, layer, advance(sequences), cache)

    got = after_the_prompt(lambda sequences: entry.advance(sequences)[0], inputs)
    for path in map(nodes_of, tree):
        chain = Step(decode={0: (len(path), 1)})
        assert_identical(got[path], after_the_prompt(lambda s, chain=chain: s.advance(chain), inputs[path]))
