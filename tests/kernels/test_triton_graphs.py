"""Steps are captured once and replayed with other contents."""

from dataclasses import fields, replace

import pytest
import torch

from kernel_cases import operands
from kernel_cases.compare import REFERENCE, assert_identical, assert_near, place, run
from kernel_cases.graphs import capture, record
from kernel_cases.histories import Sequences, Step, nan_cache, op_and_width
from kernel_cases.trees import TreeStep
from plait_kernels.batch import Prefill
from plait_server.cache.kinds import pools_of


def overwrite(static, contents):
    for field in fields(static):
        if isinstance(tensor := getattr(static, field.name), torch.Tensor):
            tensor.copy_(getattr(contents, field.name))


@pytest.mark.parametrize("op", ["attention", "mamba"])
def test_a_mixer_captured_on_padding_replays_real_rows(triton_kernels, op):
    kernels = triton_kernels()
    layer = operands.attention(2, 1, 8, rope="halves") if op == "attention" else operands.mamba(2, 8, 1, 8)
    prompts = Step(prefill={0: 150, 3: 2})
    steps = [  # three rows and five tokens each
        Step(decode={0: (3, 2), 3: (1, 1), 1: (1, 1)}),
        Step(decode={3: (3, 3)}, padding=2),
        Step(decode={1: (2, 1), 0: (2, 2)}, padding=1),
    ]
    sequences, width = Sequences([prompts, *steps], fold="early"), op_and_width(layer)[1]
    cache, reference_cache = nan_cache(layer, sequences, kernels), nan_cache(layer, sequences, REFERENCE)
    placed = place(layer, kernels)
    batch, inputs = sequences.advance(prompts), torch.randn(152, width)
    getattr(kernels, op)(place(inputs, kernels), placed, place(batch, kernels), cache)
    getattr(REFERENCE, op)(inputs, layer, batch, reference_cache)

    empty = replace(sequences.advance(Step(padding=3)), token_rows=torch.full((5,), -1).int(), decode_width=3)
    static_batch, static_inputs = place(empty, kernels), place(torch.zeros(5, width), kernels)
    graph, out = capture(lambda: getattr(kernels, op)(static_inputs, placed, static_batch, cache), kernels.device)
    for step in steps:
        batch, inputs = sequences.advance(step), torch.randn(5, width)
        overwrite(static_batch, batch)
        static_inputs.copy_(inputs)
        graph.replay()
        real = batch.token_rows >= 0
        assert_near(out.cpu()[real], getattr(REFERENCE, op)(inputs, layer, batch, reference_cache)[real], kernels)


@pytest.mark.parametrize("op", ["attention", "mamba"])
def test_a_mixer_captured_with_room_for_a_prompt_replays_shorter_ones(triton_kernels, op):
    kernels = triton_kernels()
    layer = operands.attention(2, 1, 8, rope="halves") if op == "attention" else operands.mamba(2, 8, 1, 8)
    steps = [  # two decode rows each
        Step(prefill={0: 70}, padding=2),
        Step(decode={0: (1, 1)}, prefill={1: 1}, padding=1),
        Step(decode={0: (1, 1)}, prefill={1: 33}, padding=1),
        Step(decode={1: (1, 1), 0: (1, 1)}, prefill={2: 78}),
    ]
    sequences, width = Sequences(steps, table_width=8192), op_and_width(layer)[1]
    cache, reference_cache = nan_cache(layer, sequences, kernels), nan_cache(layer, sequences, REFERENCE)

    def filled(batch):
        token_rows = torch.cat([batch.token_rows, torch.full((80,), -1).int()])[:80]
        return replace(batch, token_rows=token_rows, decode_width=1, prefills=(Prefill(2, 80, -1, -1),))

    static_batch = place(filled(sequences.advance(Step(padding=3))), kernels)
    placed, static_inputs = place(layer, kernels), place(torch.zeros(80, width), kernels)
    graph, out = capture(lambda: getattr(kernels, op)(static_inputs, placed, static_batch, cache), kernels.device)
    graph.replay()
    assert all(pool.isnan().all() for pool in pools_of(cache))
    for step in steps:
        batch = sequences.advance(step)
        inputs = torch.randn(count := int(batch.offsets[-1]), width)
        overwrite(static_batch, filled(batch))
        static_inputs.fill_(torch.nan)[:count] = inputs
        graph.replay()
        assert_near(out[:count], getattr(REFERENCE, op)(inputs, layer, batch, reference_cache), kernels)


@pytest.mark.parametrize("op", ["attention", "mamba"])
def test_a_mixer_and_its_keep_captured_on_padding_replay_trees(triton_kernels, op):
    kernels = triton_kernels()
    layer = operands.attention(2, 1, 8, rope="halves") if op == "attention" else operands.mamba(2, 8, 1, 8)
    history = [  # three rows and six tokens each
        TreeStep({0: ([0b1, 0b11, 0b101, 0b1101], 3), 3: ([0b1], 0), 1: ([0b1], 0)}),
        TreeStep({0: ([0b1, 0b11, 0b111, 0b1001], 3)}, padding=2),
        TreeStep({1: ([0b1, 0b11, 0b101], 2), 0: ([0b1, 0b11], 1)}, padding=1),
    ]
    sequences, width = Sequences([entry.step for entry in history]), op_and_width(layer)[1]
    cache, reference_cache = nan_cache(layer, sequences, kernels), nan_cache(layer, sequences, REFERENCE)

    def step(kernels, inputs, layer, batch, kept, cache):
        out = getattr(kernels, op)(inputs, layer, batch, cache)
        kernels.keep(kept, batch, cache)
        return out

    empty, kept = TreeStep({}, padding=3).advance(sequences)
    empty = replace(empty, token_rows=torch.full((6,), -1).int(), lineage=torch.zeros(6).int(), decode_width=4)
    static_inputs, placed, static_batch, static_kept = (
        place(operand, kernels) for operand in (torch.zeros(6, width), layer, empty, kept)
    )
    graph, out = capture(lambda: step(kernels, static_inputs, placed, static_batch, static_kept, cache), kernels.device)
    for entry in history:
        (batch, kept), inputs = entry.advance(sequences), torch.randn(6, width)
        overwrite(static_batch, batch)
        static_inputs.copy_(inputs)
        static_kept.copy_(kept)
        graph.replay()
        real = batch.token_rows >= 0
        assert_near(out.cpu()[real], step(REFERENCE, inputs, layer, batch, kept, reference_cache)[real], kernels)


def test_candidates_captured_greedy_replay_with_noise(triton_kernels):
    kernels = triton_kernels()
    logits, token_ids, sampling = torch.randn(2, 259), torch.randperm(259).int(), operands.sampling([(1.0, 0, 1.0)] * 2)
    static = [place(operand, kernels) for operand in (logits, token_ids, replace(sampling, temperature=torch.zeros(2)))]
    graph, (_, tokens, _) = capture(lambda: kernels.candidates(*static, 3), kernels.device)
    overwrite(static[-1], sampling)
    graph.replay()
    assert_identical(tokens.cpu(), REFERENCE.candidates(logits, token_ids, sampling, 3)[1])


@pytest.mark.parametrize("tokens", [1, 3, 20])
def test_projections_and_experts_replay_with_other_tokens(triton_kernels, tokens):
    kernels = triton_kernels()
    weights = operands.matrix(30, 24), operands.norm(24), operands.mlp(24, 9), operands.experts(24, 7, 5, 2)

    def forward(kernels, ids, table, norm, mlp, experts):
        x = kernels.feed_forward(kernels.embed(ids, table, 0, 12.0), mlp, experts, norm=norm)
        return kernels.linear(kernels.norm(x, norm), table)

    ids, placed = place(torch.zeros(tokens).int(), kernels), [place(weight, kernels) for weight in weights]
    graph, out = capture(lambda: forward(kernels, ids, *placed), kernels.device)
    ids.random_(1, 30)
    graph.replay()
    assert_near(out, forward(REFERENCE, ids.cpu(), *(place(weight, REFERENCE) for weight in weights)), kernels)


def test_a_sampler_captured_greedy_replays_with_filters(triton_kernels):
    kernels = triton_kernels()
    logits, static = place(torch.zeros(2, 259), kernels), place(operands.sampling([(0.0, 0, 1.0)] * 2), kernels)
    graph, (_, tokens) = capture(
        lambda: kernels.sample(logits, static, 0, kernels.cutoff(logits, static)), kernels.device
    )
    sampling = operands.sampling([(1.0, 3, 1.0), (2.0, 0, 0.1)])
    overwrite(static, sampling)
    host_logits = logits.normal_().cpu()
    graph.replay()
    cutoff = run(REFERENCE, "cutoff", host_logits, sampling)
    assert_identical(tokens.cpu(), run(REFERENCE, "sample", host_logits, sampling, 0, cutoff)[1])


@pytest.mark.parametrize(("tokens", "dense", "routed"), [(1, 2, 4), (4, 2, 4), (5, 2, 4), (256, 3, 4), (257, 3, 9)])
def test_feed_forward_takes_the_documented_launches(triton_kernels, tokens, dense, routed):
    kernels = triton_kernels()
    x, norm, mlp, experts = (
        place(operand, kernels)
        for operand in (torch.zeros(tokens, 24), operands.norm(24), operands.mlp(24, 9), operands.experts(24, 7, 5, 2))
    )
    assert len(record(lambda: kernels.feed_forward(x, mlp, None, norm=norm, residual=x))[0].nodes) == dense
    assert len(record(lambda: kernels.feed_forward(x, mlp, experts, norm=norm, residual=x))[0].nodes) == routed


@pytest.mark.parametrize(("op", "launches"), [("attention", 5), ("mamba", 4)])
def test_a_mixer_verifies_a_draft_in_the_documented_launches(triton_kernels, op, launches):
    kernels, step = triton_kernels(), Step(decode={0: (4, 1)})
    layer = place(operands.attention(2, 1, 8) if op == "attention" else operands.mamba(2, 8, 1, 8), kernels)
    sequences = Sequences([step], table_width=8192)
    batch, cache = place(sequences.advance(step), kernels), nan_cache(layer, sequences, kernels)
    x, norm, into, back = (
        place(operand, kernels)
        for operand in (
            torch.zeros(4, 16),
            operands.norm(16),
            operands.matrix(op_and_width(layer)[1], 16),
            operands.matrix(16, 16),
        )
    )

    def mixer():
        y = getattr(kernels, op)(kernels.linear(x, into, norm=norm), layer, batch, cache)
        return kernels.linear(y, back, norm=norm if op == "mamba" else None, residual=x)

    assert len(record(mixer)[0].nodes) == launches
