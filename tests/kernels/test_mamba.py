import pytest

from kernel_cases import operands
from kernel_cases.histories import (
    BRIEF,
    HISTORIES,
    assert_history_agrees,
    assert_padding_changes_no_cache,
    decodes,
    prefills,
)


@pytest.mark.parametrize("history", HISTORIES)
def test_mamba_agrees_over_a_history(kernels, history):
    assert_history_agrees(kernels, operands.mamba(2, 12, 1, 8), HISTORIES[history])


@pytest.mark.parametrize("shape", [(1, 8, 1, 8), (3, 5, 3, 7), (4, 12, 2, 20), (3, 32, 1, 128), (2, 64, 1, 128)])
def test_mamba_agrees_for_any_heads_and_groups(kernels, shape):
    assert_history_agrees(kernels, operands.mamba(*shape), BRIEF, fold="early")


@pytest.mark.parametrize("taps", [2, 3, 5])
def test_the_convolution_takes_any_number_of_taps(kernels, taps):
    assert_history_agrees(kernels, operands.mamba(1, 8, 1, 8, taps=taps), [*prefills(2, 1), *BRIEF])


@pytest.mark.parametrize("dt_limit", [(0.2, 0.5), (0.0, 0.1)])
def test_time_steps_are_clamped(kernels, dt_limit):
    assert_history_agrees(kernels, operands.mamba(2, 8, 1, 8, dt_limit=dt_limit), BRIEF)


def test_extreme_time_steps_stay_accurate(kernels):
    layer = operands.mamba(3, 8, 1, 8)
    layer.dt_bias[0], layer.dt_bias[1], layer.dt_bias[2] = 100, -30, 25
    assert_history_agrees(kernels, layer, BRIEF)


@pytest.mark.parametrize(("fold", "ring"), [("early", 8), ("late", 8), ("anywhere", 11), ("late", 20)])
def test_folds_anywhere_leave_the_outputs_unchanged_as_the_ring_wraps(kernels, fold, ring):
    steps = [*prefills(3, 6), *decodes(3, *[(4, 4), (4, 4), (1, 1), (4, 2), (3, 3)] * 2)]
    assert_history_agrees(kernels, operands.mamba(2, 8, 1, 8), steps, fold=fold, ring=ring)


def test_a_long_draft_is_verified(kernels):
    steps = [*prefills(1, 7), *decodes(1, (19, 11), (17, 17), (19, 1), (1, 1))]
    assert_history_agrees(kernels, operands.mamba(2, 8, 1, 8), steps, fold="late")


def test_padding_changes_no_state_and_no_ring(kernels):
    assert_padding_changes_no_cache(kernels, operands.mamba(4, 12, 2, 8))
