"""4-bit weights give what the reference gives with the same weights widened."""

import pytest
import torch

from kernel_cases import operands
from kernel_cases.compare import REFERENCE, TOLERANCE, assert_identical, assert_near, assert_op_agrees, place, run
from plait_kernels.cpu.backend import CpuKernels


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels()


@pytest.fixture(params=list(operands.FOUR_BITS))
def scheme(request):
    return request.param


def width(scheme, groups):
    return groups * operands.FOUR_BITS[scheme][0].group


def inputs_of_16_bits(tokens, inputs):
    """The C kernels round inputs to 16 bits of their block's largest. These lose nothing by it."""
    levels = torch.randint(-32767, 32768, (tokens, inputs))
    levels[:, ::16] = 32767 * torch.randn(tokens, inputs // 16).sign()
    return levels * (2.0 ** torch.randint(-16, -13, (tokens, inputs))).repeat_interleave(32, 1)[:, :inputs]


@pytest.mark.parametrize(("tokens", "groups", "outputs"), [(1, 1, 5), (5, 3, 33), (29, 5, 40)])
@pytest.mark.parametrize("gated", [False, True])
def test_projections(kernels, scheme, tokens, groups, outputs, gated):
    inputs = width(scheme, groups)
    matrix = operands.matrix(outputs, inputs, bias=True, gated=gated, dtype=scheme)
    x = inputs_of_16_bits(tokens, inputs)
    assert_op_agrees(kernels, "linear", x, matrix, residual=torch.randn(tokens, outputs), scale=0.3)


@pytest.mark.parametrize("tokens", [1, 20])
def test_experts(kernels, scheme, tokens):
    """The inner activations cannot be chosen to fit 16 bits, so a row is compared as a whole."""
    outer, inner = width(scheme, 1), width(scheme, 3)
    weights = operands.mlp(outer, inner, dtype=scheme), operands.experts(outer, inner, 5, 2, dtype=scheme)
    x = torch.randn(tokens, outer)
    options = dict(norm=operands.norm(outer), residual=x, scale=0.3)
    got, want = (run(each, "feed_forward", x, *weights, **options) for each in (kernels, REFERENCE))
    assert (got - want).norm(dim=1).div(want.norm(dim=1)).max() < TOLERANCE[kernels.cache_dtype] + 2**-14


def test_an_embedding(kernels, scheme):
    tokens = torch.arange(40, dtype=torch.int32)
    assert_op_agrees(kernels, "embed", tokens, operands.matrix(35, width(scheme, 3), dtype=scheme), 3, 2.0)


@pytest.mark.parametrize("gated", [False, True])
def test_unpacking_gives_the_widened_weights(kernels, scheme, gated):
    matrix = operands.matrix(21, width(scheme, 3), gated=gated, stack=(2,), dtype=scheme)
    assert_identical(kernels.unpack(place(matrix, kernels)).data.cpu(), matrix.weight.widen())


def test_the_leading_outputs(kernels, scheme):
    x, matrix = torch.randn(3, width(scheme, 3)), operands.matrix(50, width(scheme, 3), dtype=scheme)
    got = kernels.linear(place(x, kernels), kernels.leading(place(matrix, kernels), 21))
    assert_near(got, run(REFERENCE, "linear", x, matrix)[:, :21], kernels)


def test_a_token_of_zeros_or_nan_changes_no_other(kernels, scheme):
    x, matrix = torch.randn(7, 128), operands.matrix(20, 128, dtype=scheme)
    want = run(kernels, "linear", x, matrix)
    x[1], x[2, 40], want[1], want[2] = 0, torch.nan, 0, torch.nan
    assert_identical(run(kernels, "linear", x, matrix), want)
