"""Each Triton variant, on 4-bit weights, gives what the reference gives with the same weights widened."""

from dataclasses import replace

import pytest
import torch

from kernel_cases import operands
from kernel_cases.compare import REFERENCE, assert_identical, assert_near, assert_op_agrees, place, run
from kernel_cases.interpreted import early_starts
from plait_kernels.quantization import Quantized, WeightFormat

LINEAR = [("vector", 1), ("fused", 7), ("split", 20), ("cublas", 3)]
EXPERTS = [("few", 2), ("merged", 6), ("grouped", 6)]
SCHEMES = list(operands.FOUR_BITS)
INPUTS = 384  # three of the largest group, so that a product's last step is not whole


def crossed(variants):
    """Every variant and every scheme has a quick case. The other pairs are slow."""
    for i, variant in enumerate(variants):
        for j, scheme in enumerate(SCHEMES):
            yield pytest.param(*variant, scheme, marks=() if j % len(variants) == i else pytest.mark.slow)


@pytest.mark.parametrize(("name", "tokens", "scheme"), list(crossed(LINEAR)))
def test_projections(with_variant, name, tokens, scheme):
    matrix = operands.matrix(13, INPUTS, bias=True, gated=True, dtype=scheme)
    options = dict(norm=operands.norm(INPUTS), residual=torch.randn(tokens, 13), scale=0.3)
    assert_op_agrees(with_variant("linear", name), "linear", torch.randn(tokens, INPUTS) + 0.5, matrix, **options)


@pytest.mark.parametrize(("name", "tokens", "scheme"), list(crossed(EXPERTS)))
def test_experts(with_variant, name, tokens, scheme):
    width = operands.FOUR_BITS[scheme][0].group
    inner = 3 * width if width < 64 else width
    weights = operands.mlp(width, width, bias=True, dtype=scheme), operands.experts(width, inner, 4, 3, dtype=scheme)
    x = torch.randn(tokens, width)
    assert_op_agrees(with_variant("experts", name), "feed_forward", x, *weights, norm=operands.norm(width), residual=x)


@pytest.mark.parametrize(("shared", "routed"), [("int8", "int4"), ("int4", "int8"), (None, "int4")])
def test_the_shared_mlp_may_have_another_format_than_the_experts(triton_kernels, shared, routed):
    weights = shared and operands.mlp(32, 64, dtype=shared), operands.experts(32, 32, 3, 2, dtype=routed)
    assert_op_agrees(triton_kernels(), "feed_forward", torch.randn(1, 32), *weights, norm=operands.norm(32))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_embedding_and_unpacking_give_the_widened_weights(triton_kernels, scheme):
    kernels, table = triton_kernels(), operands.matrix(9, INPUTS, dtype=scheme)
    assert_op_agrees(kernels, "embed", torch.arange(14, dtype=torch.int32), table, 3, 2.0)
    stack = operands.matrix(5, INPUTS, gated=True, stack=(2,), dtype=scheme)
    assert_identical(kernels.unpack(place(stack, kernels)).data.cpu(), stack.weight.widen())


@pytest.mark.parametrize("kind", ["nvfp4", "mxfp4"])
def test_every_finite_scale_is_decoded(triton_kernels, kind):
    scales = torch.tensor([code for code in range(250) if kind == "mxfp4" or code != 0x7F], dtype=torch.uint8)[:, None]
    values = torch.randint(256, (len(scales), 8), dtype=torch.uint8)
    row_scales = torch.ones(len(scales), 1) if kind == "nvfp4" else None
    weight = Quantized(values, scales, WeightFormat(kind, 16), row_scales=row_scales)
    kernels = triton_kernels()
    tokens = torch.arange(len(scales), dtype=torch.int32, device=kernels.device)
    assert torch.equal(kernels.embed(tokens, kernels.pack(weight), 0, 1.0).cpu(), weight.widen())


@pytest.mark.parametrize("size", [1e-9, 1e9])
@pytest.mark.parametrize("scheme", ["int4-zeros", "mxfp4"])
def test_one_token_keeps_its_precision_at_any_likely_size(triton_kernels, scheme, size):
    """Its products are computed far below their true size."""
    kernels, x, matrix = triton_kernels(), torch.randn(1, 128), operands.matrix(8, 128, dtype=scheme)
    assert_near(run(kernels, "linear", x * size, matrix) / size, run(REFERENCE, "linear", x, matrix), kernels)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this looks into the interpreter")
def test_only_weights_are_read_before_a_dependent_kernel_waits(triton_kernels):
    kernels = triton_kernels()
    best = kernels.selector.best
    kernels.selector.best = lambda site: replace(best(site), dependent=True)
    mlp, experts = operands.mlp(64, 64, dtype="int4-zeros"), operands.experts(64, 32, 3, 2, dtype="nvfp4")
    mlp, experts, norm = (place(each, kernels) for each in (mlp, experts, operands.norm(64)))
    with early_starts(mlp, experts, norm) as starts:
        kernels.feed_forward(torch.randn(1, 64), mlp, experts, norm=norm)
    assert starts.early_loads and not starts.faults
