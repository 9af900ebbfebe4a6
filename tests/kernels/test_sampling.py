import pytest
import torch

from kernel_cases import operands
from kernel_cases.compare import REFERENCE, assert_identical, run

# (temperature, top_k, top_p)
UNFILTERED = [(1.0, 0, 1.0), (0.0, 0, 1.0), (0.6, 0, 1.0), (2.0, 0, 1.0), (1e-5, 0, 1.0)]
FILTERED = {
    "top_k": [(1.0, 1, 1.0), (1.0, 2, 1.0), (0.5, 50, 1.0), (1.0, 259, 1.0), (1.0, 2**31 - 1, 1.0)],
    "top_p": [(1.0, 0, 0.0), (1.0, 0, 1e-6), (0.7, 0, 0.45), (1.5, 0, 0.9), (1e-5, 0, 0.93)],
    "both": [(1.0, 40, 0.8), (2.0, 5, 0.97), (1.0, 1, 0.0), (0.3, 200, 0.55)],
    "neither": [(0.0, 5, 0.5), (0.0, 0, 1.0), (1.0, 0, 1.0)],
}


def assert_samples_agree(kernels, *args):
    (scores, tokens), (want_scores, want_tokens) = run(kernels, "sample", *args), run(REFERENCE, "sample", *args)
    assert_identical(tokens, want_tokens)
    torch.testing.assert_close(scores, want_scores, rtol=1e-5, atol=1e-5)


def assert_cutoffs_agree(kernels, logits, settings):
    sampling = operands.sampling(settings)
    assert_identical(run(kernels, "cutoff", logits, sampling), run(REFERENCE, "cutoff", logits, sampling))


@pytest.mark.parametrize(("vocab", "first_token"), [(1, 0), (7, 0), (259, 0), (129, 130), (9001, 50176)])
def test_a_seed_gives_the_reference_token(kernels, vocab, first_token):
    logits = torch.randn(2 * len(UNFILTERED), vocab)
    assert_samples_agree(kernels, logits, operands.sampling(2 * UNFILTERED), first_token)


def test_noise_alone_picks_the_reference_token_from_a_published_vocabulary(kernels):
    assert_samples_agree(kernels, torch.zeros(2, 100352), operands.sampling([(1.0, 0, 1.0)] * 2))


@pytest.mark.parametrize("settings", [None, [(0.0, 0, 1.0)] * 3], ids=["no settings", "temperature 0"])
def test_the_lowest_token_wins_a_greedy_tie(kernels, settings):
    logits = torch.randn(3, 9001) - 20
    logits[0, [9000, 4100, 4101]] = logits[1, [17, 3, 8200]] = logits[2] = -1.5
    scores, tokens = run(kernels, "sample", logits, settings and operands.sampling(settings), 10)
    assert (tokens.tolist(), scores.tolist()) == ([4110, 13, 10], [-1.5] * 3)


@pytest.mark.parametrize("sampled", [False, True])
def test_only_logits_that_reach_the_cutoff_are_sampled(kernels, sampled):
    logits = 0.1 * torch.randn(6, 259)
    cutoff = logits.sort(descending=True).values[range(6), [0, 1, 4, 30, 258, 0]]
    cutoff[5] = 100  # as on a shard that holds none of the kept tokens
    assert_samples_agree(kernels, logits, operands.sampling([(1.0, 0, 1.0)] * 6) if sampled else None, 7, cutoff)


def test_masked_tokens_are_never_sampled(kernels):
    logits = torch.full((3, 9001), -torch.inf)
    logits[:, [5, 8999]] = torch.randn(3, 2)
    assert_samples_agree(kernels, logits, operands.sampling(UNFILTERED[:3]))


@pytest.mark.parametrize("vocab", [259, 9001])
def test_rows_with_nan_give_a_valid_token_and_reach_no_other_row(kernels, vocab):
    logits, sampling = torch.randn(5, vocab), operands.sampling([(1.0, 5, 0.9), (0.0, 0, 1.0)] * 2 + [(1.0, 9, 0.8)])
    logits[:2], logits[2:4, ::3] = torch.nan, torch.nan
    _, tokens = run(kernels, "sample", logits, sampling, 100, run(kernels, "cutoff", logits, sampling))
    _, want = run(REFERENCE, "sample", logits, sampling, 100, run(REFERENCE, "cutoff", logits, sampling))
    assert ((tokens >= 100) & (tokens < 100 + vocab)).all()
    assert tokens[4] == want[4]


@pytest.mark.parametrize("filters", FILTERED)
@pytest.mark.parametrize("logits", ["spread", "negative", "tied", "masked"])
def test_cutoff_agrees(kernels, filters, logits):
    spread = 3 * torch.randn(len(FILTERED[filters]), 259)
    cases = {
        "spread": spread,
        "negative": spread - 40,
        "tied": (spread / 2).round(),
        "masked": spread.masked_fill(torch.arange(259) % 9 > 0, -torch.inf),
    }
    assert_cutoffs_agree(kernels, cases[logits], FILTERED[filters])


@pytest.mark.parametrize("vocab", [1, 7, 20011])
def test_cutoff_agrees_for_any_vocabulary(kernels, vocab):
    assert_cutoffs_agree(kernels, 3 * torch.randn(3, vocab), [(1.0, 50, 1.0), (1.0, 0, 0.9), (0.8, 900, 0.7)])


def test_no_rows_give_empty_results(kernels):
    assert_samples_agree(kernels, torch.empty(0, 259), None)
