import pytest

from kernel_cases import operands
from kernel_cases.histories import (
    BRIEF,
    HISTORIES,
    Step,
    assert_history_agrees,
    assert_padding_changes_no_cache,
    decodes,
    prefills,
)


@pytest.mark.parametrize("history", HISTORIES)
def test_attention_agrees_over_a_history(kernels, history):
    assert_history_agrees(kernels, operands.attention(3, 1, 12, rope="halves"), HISTORIES[history])


@pytest.mark.parametrize("shape", [(1, 1, 8), (3, 3, 12), (6, 2, 10), (5, 1, 24), (18, 1, 8), (8, 2, 64), (6, 2, 128)])
def test_attention_agrees_for_any_heads(kernels, shape):
    assert_history_agrees(kernels, operands.attention(*shape), BRIEF)


@pytest.mark.parametrize("qk_norm", [None, "rms", "centered"])
@pytest.mark.parametrize("rope", [None, "halves", "interleaved"])
def test_queries_and_keys_are_normalised_then_rotated(kernels, rope, qk_norm):
    assert_history_agrees(kernels, operands.attention(4, 2, 12, rope=rope, qk_norm=qk_norm), BRIEF[:2])


@pytest.mark.parametrize("window", [1, 2, 16, 37, 500])
def test_a_window_hides_older_keys(kernels, window):
    steps = [*prefills(1, 90, 45), *decodes(1, (4, 2), (1, 1))]
    assert_history_agrees(kernels, operands.attention(2, 1, 8, window=window, rope="interleaved"), steps)


@pytest.mark.parametrize("window", [None, 300])
def test_long_and_short_contexts_decode_together_under_a_wide_page_table(kernels, window):
    steps = [Step(prefill={0: 637, 3: 2}), Step(decode={3: (1, 1), 0: (5, 3)}), *decodes(0, (1, 1))]
    assert_history_agrees(kernels, operands.attention(1, 1, 8, window=window, rope="halves"), steps, table_width=8192)


def test_a_long_draft_is_verified(kernels):
    assert_history_agrees(kernels, operands.attention(4, 1, 8), [*prefills(1, 7), *decodes(1, (19, 11), (17, 1))])


def test_padding_changes_no_page(kernels):
    assert_padding_changes_no_cache(kernels, operands.attention(4, 2, 12, rope="halves"))
