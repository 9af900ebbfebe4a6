import pytest

from plait_bench.client import Round
from plait_bench.comparison import Outputs, compare, speedup, t_975
from plait_bench.figures import Spread, spread, summarize, tokens_per_step
from plait_bench.samples import Sample


def sample(first=1.0, last=2.0, tokens=11, **fields):
    return Sample(0.0, first, last, chunks=tokens, completion_tokens=tokens, **fields)


def test_throughput_is_all_tokens_over_all_the_time_of_the_rounds():
    rounds = [Round(2.0, [sample(tokens=10), sample(tokens=30)]), Round(6.0, [sample(tokens=40)])]
    assert summarize(rounds).throughput_tokens_per_s == 10.0


def test_failed_requests_are_counted_and_give_no_figures():
    summary = summarize([Round(2.0, [sample(), sample(0.1, 0.2, error="cut"), Sample(0.0, error="cut")])])
    assert (summary.requests, summary.failed, summary.errors) == (3, 2, {"cut": 2})
    assert summary.time_to_first_token_s.min == 1.0
    assert summary.time_per_output_token_s.median == 0.1
    assert summary.throughput_tokens_per_s == 5.5


def test_spread_takes_the_nearest_rank_and_skips_unknown_values():
    assert spread([None, *range(20, 0, -1)]) == Spread(median=10.5, mean=10.5, p95=19, min=1, max=20)


@pytest.mark.parametrize(
    ("accepted", "expected"), [((6, 4), 2.0), ((0, 0), 1.0), ((10, None), 2.0), ((None, None), None), ((10, 10), None)]
)
def test_tokens_per_step_pools_the_requests(accepted, expected):
    assert tokens_per_step([sample(tokens=10, accepted_tokens=count) for count in accepted]) == expected


@pytest.mark.parametrize(("degrees", "expected"), [(1, 12.706), (5, 2.571), (7, 2.365), (19, 2.093), (120, 1.980)])
def test_t_percentiles_match_the_tables(degrees, expected):
    assert t_975(degrees) == pytest.approx(expected, rel=1e-3)


def test_speedup_is_a_t_interval_on_log_ratios():
    result = speedup([(1, 1), (2, 1), (4, 1)])  # log2: mean 1, standard deviation 1
    margin = 4.303 / 3**0.5
    assert (result.ratio, result.low, result.high) == pytest.approx((2, 2 ** (1 - margin), 2 ** (1 + margin)))


def test_one_pair_gives_no_interval():
    assert speedup([(3, 1), (None, 1)]).low is None


def test_pairing_cancels_drift_and_above_one_means_the_first_is_faster():
    def rounds(slowness):
        return [Round(2.0 * t, [sample(t, 2.0 * t)]) for t in (slowness, 3 * slowness, 9 * slowness)]

    comparison = compare(rounds(1), rounds(2), repeatable=True)
    for result in (comparison.time_to_first_token, comparison.time_per_output_token, comparison.throughput):
        assert (result.ratio, result.low, result.high) == pytest.approx((2, 2, 2))


def test_a_round_with_a_failure_is_left_out_of_the_ratios():
    good, bad = Round(2.0, [sample(), sample()]), Round(0.1, [sample(), sample(error="cut")])
    result = compare([good, good], [good, bad], repeatable=True).throughput
    assert (result.ratio, result.pairs) == (1.0, 1)


@pytest.mark.parametrize(
    ("a", "b", "compared", "same"),
    [
        ({"text": "a"}, {"text": "a", "token_ids": [1]}, 1, 1),
        ({"text": "a"}, {"text": ""}, 1, 0),
        ({"token_ids": [1]}, {"token_ids": [2]}, 1, 0),
        ({"token_ids": [1]}, {"text": "a"}, 0, 0),
        ({"text": ""}, {"text": ""}, 0, 0),
        ({"text": "a"}, {"text": "a", "error": "cut"}, 0, 0),
    ],
)
def test_outputs_are_the_same_only_when_both_show_it(a, b, compared, same):
    comparison = compare([Round(1.0, [sample(**a)])], [Round(1.0, [sample(**b)])], repeatable=True)
    assert comparison.outputs == Outputs(compared, same)
