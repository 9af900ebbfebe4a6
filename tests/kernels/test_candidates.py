import pytest
import torch

from kernel_cases import operands
from kernel_cases.compare import REFERENCE, assert_identical, run

TEMPERATURES = [0.0, 1.0, 0.7, 2.0]


def settings(temperatures):
    return operands.sampling([(temperature, 0, 1.0) for temperature in temperatures])


def some_tokens(columns):
    return torch.randperm(100352)[:columns].int()


def assert_candidates_agree(kernels, logits, token_ids, sampling, count):
    scores, tokens, log_sums = run(kernels, "candidates", logits, token_ids, sampling, count)
    want_scores, want_tokens, want_log_sums = run(REFERENCE, "candidates", logits, token_ids, sampling, count)
    torch.testing.assert_close((scores, log_sums), (want_scores, want_log_sums), rtol=1e-5, atol=1e-5)
    assert_identical(tokens[scores > -torch.inf], want_tokens[scores > -torch.inf])
    assert torch.isin(tokens, token_ids).all()


@pytest.mark.parametrize(("columns", "count"), [(1, 1), (3, 4), (259, 2), (259, 3), (4099, 1), (4099, 4)])
def test_candidates_agree(kernels, columns, count):
    assert_candidates_agree(kernels, 3 * torch.randn(4, columns), some_tokens(columns), settings(TEMPERATURES), count)


def test_the_first_candidate_is_the_token_that_the_sampler_picks(kernels):
    logits, sampling, token_ids = torch.randn(8, 259), settings(2 * TEMPERATURES), torch.randperm(259).int()
    _, tokens, _ = run(kernels, "candidates", logits[:, token_ids], token_ids, sampling, 2)
    assert_identical(tokens[:, 0], run(REFERENCE, "sample", logits, sampling)[1])


def test_noise_alone_ranks_a_published_vocabulary(kernels):
    assert_candidates_agree(kernels, torch.zeros(1, 100352), some_tokens(100352), settings([1.0]), 4)


def test_the_lowest_tokens_win_ties_in_any_order_of_columns(kernels):
    logits, token_ids = torch.zeros(1, 4099), some_tokens(4099)
    _, tokens, _ = run(kernels, "candidates", logits, token_ids, settings([0.0]), 4)
    assert_identical(tokens[0], token_ids.sort().values[:4])


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_nan_and_infinities_give_valid_tokens_and_reach_no_other_row(kernels, temperature):
    logits = torch.randn(5, 2100)
    logits[0], logits[1, ::3], logits[2, :-2], logits[3, 77] = torch.nan, torch.nan, -torch.inf, torch.inf
    assert_candidates_agree(kernels, logits, some_tokens(2100), settings([temperature] * 5), 3)
