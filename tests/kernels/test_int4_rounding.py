"""How `quantize` chooses the scales of int4."""

import pytest
import torch

from plait_kernels import quantization
from plait_kernels.quantization import INT8_FORMAT, WeightFormat, quantize


@pytest.fixture
def weight():
    return torch.randn(3, 41, 128, generator=torch.Generator().manual_seed(0))


def plainly_rounded(weight, group):
    """As in Q4_0, the weight of the largest size takes the level -8."""
    groups = weight.unflatten(-1, (-1, group))
    scales = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / -8
    return ((groups / scales).round().clamp(-8, 7) * scales).flatten(-2)


@pytest.mark.parametrize(("group", "share"), [(16, 0.77), (32, 0.82), (128, 0.87)])
def test_no_group_does_worse_than_by_plain_rounding_and_the_whole_does_better(weight, group, share):
    importance = torch.randn(3, 128, generator=torch.Generator().manual_seed(1)).exp()

    def errors(rounded):
        return ((rounded - weight).square() * importance[:, None]).unflatten(-1, (-1, group)).sum(-1)

    rounded = quantize(weight, "int4", importance, group)
    assert rounded.format == WeightFormat("int4", group)
    ours, plain = errors(rounded.widen()), errors(plainly_rounded(weight, group))
    assert (ours <= 1.01 * plain).all()  # a scale is rounded to bf16
    assert ours.sum() < share * plain.sum()


def test_each_matrix_of_a_stack_spares_its_own_important_input(weight):
    importance = 1 + 1000 * torch.eye(3, 128)
    errors = (quantize(weight, "int4", importance).widen() - weight).square().mean(1)
    assert (errors.diagonal() < 0.3 * errors.median()).all()


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_the_levels_do_not_depend_on_a_groups_size_and_zeros_stay_zeros(weight, size):
    factors = torch.tensor([size, 0, 1, 1]).log2().round().exp2().repeat_interleave(32)
    assert torch.equal(quantize(weight * factors, "int4").widen(), quantize(weight, "int4").widen() * factors)


def test_a_slice_is_rounded_as_in_the_whole_whatever_the_pieces(weight, monkeypatch):
    importance = torch.rand(3, 128, generator=torch.Generator().manual_seed(1))
    whole = quantize(weight, "int4", importance).widen()
    monkeypatch.setattr(quantization, "_PIECE_ON_A_CPU", 7 * 96)
    assert torch.equal(quantize(weight[:, 4:, 32:], "int4", importance[:, 32:]).widen(), whole[:, 4:, 32:])


def test_the_weight_is_left_as_it_was():
    weight = torch.linspace(-1, 2, 32)[None]
    quantize(weight, "int4")
    assert torch.equal(weight[0], torch.linspace(-1, 2, 32))


def test_rows_that_are_not_whole_groups_get_int8(weight):
    assert quantize(weight[..., :48], "int4").format == INT8_FORMAT
