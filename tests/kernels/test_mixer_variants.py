"""Each variant of the mixers and of the cutoff, and each value of their tiles, against the reference."""

import tomllib
from dataclasses import replace
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

from kernel_cases import operands
from kernel_cases.compare import REFERENCE, assert_identical, assert_near, place, run
from kernel_cases.graphs import capture, record
from kernel_cases.histories import (
    BRIEF,
    Sequences,
    Step,
    assert_history_agrees,
    decodes,
    ints,
    mixer_inputs,
    nan_cache,
    op_and_width,
    prefills,
)
from plait_kernels.batch import Batch, Prefill
from plait_server.cache.kinds import pools_of

pytest.importorskip("triton")

from plait_kernels.cuda import conv, cutoff, ssm_chunks
from plait_kernels.cuda.backend import CATALOG
from plait_kernels.variants import Variant

slow = pytest.mark.slow
ONE_TOKEN = [
    Step(prefill={0: 2}),
    Step(decode={0: (1, 1), 3: (1, 1)}),
    *decodes(0, *[(1, 1)] * 6),
    Step(decode={3: (1, 1), 0: (1, 1)}),
]
LONG_PROMPTS = [Step(prefill={1: 257, 2: 1}), Step(prefill={2: 128, 1: 70}, padding=1), *prefills(1, 2)]
FILTERS = [(1.0, 50, 1.0), (1.0, 0, 0.9), (0.8, 900, 0.7)]


def other_tiles(*ops):
    """Warps and stages mean nothing to the interpreter."""
    catalog = {
        op: entries for path in CATALOG.glob("*.toml") for op, entries in tomllib.loads(path.read_text()).items()
    }
    return [
        pytest.param(op, entry["variant"], {tile: size}, id=f"{op}-{entry['variant']}-{tile}={size}")
        for op in ops
        for entry in catalog[op]
        for tile, sizes in entry.get("tiles", {}).items()
        for size in sizes[1:]
        if torch.cuda.is_available() or tile not in ("warps", "stages")
    ]


def assert_cutoffs_agree(kernels, logits, settings):
    sampling = operands.sampling(settings)
    assert_identical(run(kernels, "cutoff", logits, sampling), run(REFERENCE, "cutoff", logits, sampling))


@pytest.mark.parametrize("name", ["fused_step", "step", pytest.param("ring", marks=slow)])
def test_one_token_rows_agree_as_the_ring_wraps_and_folds(with_variant, backwards, name):
    kernels = with_variant("mamba_decode", name, torch.float16)
    layer = replace(operands.mamba(1, 8, 1, 8), a=torch.tensor([-0.5]))
    assert_history_agrees(kernels, layer, ONE_TOKEN, ring=6, fold="late")


def test_programs_that_share_b_and_c_convolve_them_alike_in_any_order(with_variant, backwards):
    kernels = with_variant("mamba_decode", "fused_step", channels=4)
    assert_history_agrees(kernels, operands.mamba(2, 5, 1, 7, taps=2), decodes(1, *[(1, 1)] * 3), ring=4, fold="late")


@slow
@pytest.mark.parametrize("fold", ["early", "late", "anywhere"])
@pytest.mark.parametrize("name", ["fused_step", "step"])
def test_one_token_rows_agree_with_groups_and_states_of_16_bits(with_variant, name, fold):
    kernels = with_variant("mamba_decode", name, torch.float16, torch.float16)
    assert_history_agrees(kernels, operands.mamba(4, 20, 2, 12), ONE_TOKEN, ring=7, fold=fold)


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.float32, marks=slow)], ids=str)
def test_the_chunked_scan_agrees_and_resumes(with_variant, backwards, dtype):
    kernels = with_variant("mamba_prefill", "chunked", dtype)
    assert_history_agrees(kernels, operands.mamba(1, 12, 1, 8), [Step(prefill={1: 140, 2: 1}), *prefills(1, 3)])


@slow
@pytest.mark.parametrize("shape", [(4, 12, 2, 40), (3, 80, 3, 7), (18, 2, 1, 4), (2, 64, 1, 128)])
def test_the_chunked_scan_agrees_for_any_heads_and_groups(with_variant, monkeypatch, shape):
    monkeypatch.setattr(ssm_chunks, "ROWS_PER_PASS", 1)
    assert_history_agrees(with_variant("mamba_prefill", "chunked"), operands.mamba(*shape), LONG_PROMPTS)


def test_many_short_prompts_take_little_more_memory_than_one_long_one(with_variant, monkeypatch):
    kernels, layer = with_variant("mamba_prefill", "chunked", torch.float16), operands.mamba(2, 64, 1, 128)
    sizes, new_empty = [], torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *a, **o: sizes.append(out := new_empty(*a, **o)) or out)
    sequences = Sequences(BRIEF)
    cache, inputs = nan_cache(layer, sequences, kernels), mixer_inputs(kernels, 8192, op_and_width(layer)[1])

    def allocated(rows):
        sizes.clear()
        column = ints([0] * rows)
        batch = Batch(ints([0] * (rows + 1)), *[column] * 6, 0, (Prefill(0, 8192 // rows, -1, -1),) * rows)
        placed = [place(operand, kernels) for operand in (inputs, layer, batch)]
        record(lambda: kernels.mamba(*placed, cache))
        return sum(tensor.nbytes for tensor in sizes)

    assert allocated(512) < 1.1 * allocated(1) < 2.5 * inputs.nbytes


def graph_batch(batch, decode_rows, prefill_rows, tokens):
    """The batch as a graph has it: with empty rows of both kinds, and with bounds in place of the prefill rows."""
    counts, split = batch.offsets.diff().tolist(), batch.decode_rows

    def fill(values, junk):
        prompts = [value for prompt in values[split:] for value in (junk, prompt)]
        return (values[:split] + [junk] * decode_rows)[:decode_rows] + (prompts + [junk] * prefill_rows)[:prefill_rows]

    counts = fill(counts, 0)
    token_rows = ([row for row, count in enumerate(counts) for _ in range(count)] + [-1] * tokens)[:tokens]
    columns = [
        ints(fill(column.tolist(), junk))
        for column, junk in [(batch.slots, 0), (batch.starts, 3), (batch.folded, 0), (batch.fold_to, 2)]
    ]
    bounds = (Prefill(5, 0, -1, -1),) * (prefill_rows - 1) + (Prefill(0, tokens, -1, -1),)
    return Batch(ints([0, *accumulate(counts)]), *columns, ints(token_rows), batch.page_table, 4, bounds)


@pytest.mark.parametrize(
    ("op", "name"),
    [
        ("attention_decode", "split"),
        pytest.param("attention_decode", "whole", marks=slow),
        ("mamba_prefill", "chunked"),
        pytest.param("mamba_prefill", "serial", marks=slow),
    ],
)
def test_a_graph_holds_several_prompts_and_empty_rows_beside_drafts(with_variant, monkeypatch, op, name):
    monkeypatch.setattr(ssm_chunks, "ROWS_PER_PASS", 4)
    tiles = {"chunk": 16} if op == "mamba_prefill" else {"queries": 16}
    kernels = with_variant(op, name, **tiles)
    layer = operands.mamba(1, 8, 1, 8) if op == "mamba_prefill" else operands.attention(1, 1, 8, rope="halves")
    steps = [  # at most five decode tokens, though two rows of four would make eight
        Step(decode={3: (2, 2)}, prefill={0: 3, 1: 17}),
        Step(decode={0: (4, 2), 3: (1, 1)}, prefill={2: 1, 1: 18}),
    ]
    sequences, (method, width) = Sequences(steps, table_width=16), op_and_width(layer)
    cache, reference_cache = nan_cache(layer, sequences, kernels), nan_cache(layer, sequences, REFERENCE)
    static = place(graph_batch(sequences.advance(Step(padding=1)), 2, 5, 24), kernels)
    placed, static_inputs = place(layer, kernels), place(torch.zeros(24, width), kernels)
    graph, out = capture(lambda: getattr(kernels, method)(static_inputs, placed, static, cache), kernels.device)
    for step in steps:
        batch = sequences.advance(step)
        inputs = torch.randn(count := int(batch.offsets[-1]), width)
        for field, tensor in vars(graph_batch(batch, 2, 5, 24)).items():
            if isinstance(tensor, torch.Tensor):
                getattr(static, field).copy_(tensor)
        static_inputs.fill_(torch.nan)[:count] = inputs
        graph.replay()
        assert_near(out[:count], getattr(REFERENCE, method)(inputs, layer, batch, reference_cache), kernels)


@pytest.mark.parametrize("name", ["fused_step", pytest.param("step", marks=slow)])
def test_one_token_rows_replay_beside_empty_ones(with_variant, name):
    kernels, layer = with_variant("mamba_decode", name), operands.mamba(1, 8, 1, 8)
    steps = [Step(decode={0: (1, 1)}, padding=1), Step(decode={2: (1, 1), 0: (1, 1)})]
    sequences, width = Sequences(steps, fold="early"), op_and_width(layer)[1]
    cache, reference_cache = nan_cache(layer, sequences, kernels), nan_cache(layer, sequences, REFERENCE)
    static = place(replace(sequences.advance(Step(padding=2)), decode_width=1), kernels)
    placed, static_inputs = place(layer, kernels), place(torch.full((2, width), torch.nan), kernels)
    graph, out = capture(lambda: kernels.mamba(static_inputs, placed, static, cache), kernels.device)
    graph.replay()
    assert all(pool.isnan().all() for pool in pools_of(cache))
    for step in steps:
        batch, inputs = sequences.advance(step), torch.randn(len(step.decode), width)
        for field in "offsets", "slots", "starts", "folded", "fold_to":
            getattr(static, field).copy_(getattr(batch, field))
        static_inputs[: len(inputs)] = inputs
        graph.replay()
        assert_near(out[: len(inputs)], REFERENCE.mamba(inputs, layer, batch, reference_cache), kernels)


def test_the_convolution_runs_without_mamba(triton_kernels):
    kernels, weight, inputs = triton_kernels(), torch.randn(4, 10), torch.randn(9, 17)
    ring = place(torch.full((4, 6, 10), torch.nan), kernels)
    convolution = conv.Convolution(place(weight, kernels), None, ring, first_column=5)
    steps = [*prefills(2, 6), *decodes(2, (3, 3))]
    sequences = Sequences(steps)
    got = [
        conv.convolve(place(part, kernels), convolution, place(sequences.advance(step), kernels), Variant("any"))
        for step, part in zip(steps, inputs.split(6), strict=True)
    ]
    want = F.silu(F.conv1d(F.pad(inputs[:, 5:15].T, (3, 0)), weight.T[:, None], groups=10)).T
    assert_near(torch.cat(got), want, kernels)


def test_the_cutoff_takes_four_launches(triton_kernels):
    kernels = triton_kernels()
    logits, sampling = place(torch.zeros(3, 100352), kernels), place(operands.sampling(FILTERS), kernels)
    assert len(record(lambda: kernels.cutoff(logits, sampling))[0].nodes) == 4


@pytest.mark.parametrize(("name", "room"), [("bracket", 300), ("bracket", 2), ("radix", 0)])
def test_cutoffs_agree_whether_or_not_the_bracket_is_gathered(with_variant, monkeypatch, backwards, name, room):
    monkeypatch.setattr(cutoff, "GATHERED", room)
    kernels = with_variant("cutoff", name, columns=256)
    assert_cutoffs_agree(kernels, torch.randn(2, 300), [(1.0, 0, 0.9), (0.8, 90, 0.7)])


@slow
@pytest.mark.parametrize("name", ["bracket", "radix"])
@pytest.mark.parametrize("logits", ["equal", "flat", "wide", "biased", "one", "zeros"])
def test_cutoffs_agree_where_even_edges_say_little(with_variant, name, logits):
    settings = [*FILTERS, (1.0, 0, 0.0), (1e-5, 3, 0.5), (30.0, 0, 0.99), (1.0, 2999, 0.999), (1.0, 3000, 0.5)]
    spread = torch.randn(len(settings), 3000)
    cases = {
        "equal": torch.full_like(spread, 7.0),
        "flat": 20 + 1e-5 * spread,
        "wide": 1e4 * spread,
        "biased": spread.masked_fill(torch.arange(3000) > 20, -1e30),
        "one": spread.masked_fill(torch.arange(3000) != 1500, -torch.inf),
        "zeros": (0.3 * spread).round(),
    }
    assert_cutoffs_agree(with_variant("cutoff", name), cases[logits], settings)


@slow
@pytest.mark.parametrize(("op", "name", "tiles"), other_tiles("mamba_decode", "mamba_prefill"))
def test_each_tile_of_mamba_agrees(with_variant, op, name, tiles):
    steps = LONG_PROMPTS if op == "mamba_prefill" else BRIEF if name == "ring" else ONE_TOKEN[:4]
    assert_history_agrees(with_variant(op, name, torch.float16, **tiles), operands.mamba(2, 72, 1, 72), steps)


@slow
@pytest.mark.parametrize(("op", "name", "tiles"), other_tiles("attention_decode", "attention_prefill"))
def test_each_tile_of_attention_agrees(with_variant, op, name, tiles):
    kernels, layer = with_variant(op, name, torch.float16, **tiles), operands.attention(3, 1, 24, rope="halves")
    assert_history_agrees(kernels, layer, [*prefills(2, 270), *BRIEF], table_width=512)


@slow
@pytest.mark.parametrize(("op", "name", "tiles"), other_tiles("cutoff", "sample", "candidates"))
def test_each_tile_of_the_samplers_agrees(with_variant, op, name, tiles):
    logits, sampling = 3 * torch.randn(3, 5000), operands.sampling(FILTERS)
    args = (logits, torch.randperm(5000).int(), sampling, 3) if op == "candidates" else (logits, sampling)
    torch.testing.assert_close(run(with_variant(op, name, **tiles), op, *args), run(REFERENCE, op, *args))
