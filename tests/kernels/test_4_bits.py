"""On the C kernels, 4-bit weights give what the reference gives with the same weights widened."""

from dataclasses import replace

import pytest
import torch

from kernel_cases import operands
from kernel_cases.compare import (
    REFERENCE,
    TOLERANCE,
    Unpacked,
    assert_identical,
    assert_near,
    assert_op_agrees,
    place,
    run,
)
from kernel_cases.emulated import C_BUILDS
from plait_kernels.quantization import Quantized, WeightFormat

pytestmark = pytest.mark.parametrize("kernels", C_BUILDS, indirect=True)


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


@pytest.mark.parametrize("dtype", ["int8", *operands.FOUR_BITS])
def test_a_row_has_the_same_bits_in_any_batch(kernels, dtype):
    x, matrix = torch.randn(19, 256), place(operands.matrix(37, 256, gated=True, dtype=dtype), kernels)
    alone = torch.cat([kernels.linear(row, matrix) for row in x.split(1)])
    for rows in range(2, 20):
        assert_identical(kernels.linear(x[:rows], matrix), alone[:rows])


@pytest.mark.parametrize(
    ("kind", "scales"),
    [
        ("nvfp4", torch.arange(256).byte()),
        ("mxfp4", torch.arange(256).byte()),
        ("int4", torch.arange(-(2**15), 2**15, 129).short().view(torch.float16).nan_to_num()),
    ],
    ids=["E4M3", "E8M0", "fp16"],
)
def test_subnormal_negative_and_nan_scales_are_widened_exactly(kernels, kind, scales):
    values = torch.full((len(scales), 8), 0x9A, dtype=torch.uint8)
    row_scales = torch.ones(len(scales), 1) if kind == "nvfp4" else None
    weight = Quantized(values, scales[:, None], WeightFormat(kind, 16), row_scales=row_scales)
    tokens = torch.arange(len(scales), dtype=torch.int32)
    assert_identical(kernels.embed(tokens, kernels.pack(weight), 0, 1.0), weight.widen())


def test_the_largest_sums_do_not_overflow(kernels):
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 128)
    weight = operands.four_bits("int4-zeros", (2, 128))
    levels = torch.tensor([[0], [255]], dtype=torch.uint8).repeat(1, 64)
    zeros = torch.tensor([[16, 16], [0, 0]], dtype=torch.uint8)
    weight = replace(weight, values=levels, scales=weight.scales.abs(), zeros=zeros)
    assert_op_agrees(kernels, "linear", x, Unpacked(weight))


def test_weights_take_no_more_memory_than_is_stored(kernels, scheme):
    weight = operands.four_bits(scheme, (64, 256))
    matrix = kernels.pack(weight)
    stored = weight.values, weight.scales, weight.zeros, weight.row_scales
    packed = matrix.data, matrix.scales, matrix.zeros, matrix.row_scales
    assert [each.nbytes for each in packed if each is not None] == [each.nbytes for each in stored if each is not None]
