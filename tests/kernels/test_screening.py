"""The int8 copy of a head, against the full product of the same kernels. Results must agree to the bit."""

import pytest
import torch
import torch.nn.functional as F

from kernel_cases import operands
from kernel_cases.emulated import C_BUILDS
from plait_kernels.quantization import quantize

VOCAB = 4099  # the last panel is not full
# (temperature, top_k, top_p)
GREEDY = (0.0, 0, 1.0)
SCREENED = [GREEDY, (0.0, 900, 0.5), (1e-5, 0, 1.0), (0.7, 0, 1.0), (5.0, 0, 1.0), (1.0, 1, 1.0), (2.0, 4, 0.8)]
DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)

pytestmark = pytest.mark.parametrize("kernels", C_BUILDS, indirect=True)


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")


def shares_of_the_bound(kernels, screen, x):
    """[rows, outputs] the distance of the two logits, over its bound."""
    apart = kernels.linear(x, screen.rough).double() - kernels.linear(x, screen.exact).double()
    return apart.abs() / (x.double().norm(dim=1, keepdim=True) * screen.errors)


def what_rounding_missed(kernels, screen):
    return kernels.unpack(screen.exact).data - kernels.unpack(screen.rough).data


def samples(kernels, logits, sampling, first_token):
    cutoff = kernels.cutoff(logits, sampling)
    scores, tokens = kernels.sample(logits, sampling, first_token, cutoff)
    return cutoff.view(torch.int32).tolist(), scores.view(torch.int32).tolist(), tokens.tolist()


def exact_shares(kernels, screen, x, settings, *, first_token=0, scale=1.0):
    """Holds the samples to those of the full product, and gives the share of each row's logits that equal its."""
    sampling = operands.sampling(settings)
    full = kernels.linear(x, screen.exact, scale=scale)
    screened = kernels.screened_logits(x, screen, sampling, first_token, scale)
    assert samples(kernels, screened, sampling, first_token) == samples(kernels, full, sampling, first_token)
    return (screened.view(torch.int32) == full.view(torch.int32)).float().mean(1)


@DTYPES
@pytest.mark.parametrize("inputs", [1, 31, 70, 1024])
def test_the_bound_holds_for_heavy_tails_at_any_size(kernels, dtype, inputs):
    weight = torch.randn(200, inputs) ** 3 * torch.logspace(-42, 3, 200)[:, None]
    weight[100] = 0
    x = F.normalize(torch.randn(40, inputs) ** 5) * torch.logspace(-9, 9, 40)[:, None]
    assert shares_of_the_bound(kernels, kernels.screen(kernels.pack(weight.to(dtype))), x).max() <= 1


@DTYPES
def test_an_input_along_the_weights_rounding_nearly_reaches_the_bound(kernels, dtype):
    screen = kernels.screen(kernels.pack(torch.randn(64, 256).to(dtype)))
    shares = shares_of_the_bound(kernels, screen, what_rounding_missed(kernels, screen))
    assert shares.diagonal().min() > 0.95
    assert shares.max() <= 1


def test_the_bound_covers_inputs_that_16_bits_round_to_zero(kernels):
    weight = torch.tensor([[0.0] + [127.0] * 31])  # int8 holds these exactly
    x = torch.tensor([[32767.0] + [0.499] * 31])
    assert 0.5 < shares_of_the_bound(kernels, kernels.screen(kernels.pack(weight)), x) <= 1


def test_the_bound_covers_a_sum_that_loses_every_later_term(kernels):
    weight = torch.zeros(1, 16384)
    weight[0, 0] = 127 * 2.0**12
    weight[0, 32:] = 127
    x = weight / 127
    x[0, 32:] = 0.49  # each product is just below half of the last place of the first
    assert 0.1 < shares_of_the_bound(kernels, kernels.screen(kernels.pack(weight)), x) <= 1


@DTYPES
@pytest.mark.parametrize(("first_token", "scale"), [(0, 1.0), (50176, 0.25), (3, -7.0)])
def test_few_exact_logits_give_the_same_samples(kernels, dtype, first_token, scale):
    screen = kernels.screen(kernels.pack(torch.randn(VOCAB, 70).to(dtype)))
    x = torch.randn(20 * len(SCREENED), 70) * torch.logspace(-2, 1, 20 * len(SCREENED))[:, None]
    assert exact_shares(kernels, screen, x, 20 * SCREENED, first_token=first_token, scale=scale).max() < 0.07


@pytest.mark.parametrize("setting", SCREENED, ids=str)
def test_near_ties_and_ties_that_int8_misorders_give_the_same_samples(kernels, setting):
    weight = 0.3 * torch.randn(VOCAB, 64)
    leader = torch.randn(64)
    rivals = [5, 700, 701, 1500, 2222, 3000, VOCAB - 1]
    weight[rivals] = leader + 0.004 * torch.randn(len(rivals), 64)
    weight[4000] = weight[700]
    screen = kernels.screen(kernels.pack(weight))
    x = 300 * (leader + 0.3 * torch.randn(100, 64))
    assert exact_shares(kernels, screen, x, [setting] * 100).max() < 0.07
    rough, exact = (kernels.linear(x, matrix).argmax(1) for matrix in (screen.rough, screen.exact))
    assert (rough != exact).sum() > 10, "int8 alone must often be wrong"


@pytest.mark.parametrize("setting", [GREEDY, (0.01, 0, 1.0), (1.0, 1, 1.0)], ids=str)
@pytest.mark.parametrize("scale", [0.25, 8.0])
def test_the_winner_survives_when_two_logits_err_by_nearly_their_whole_bounds(kernels, setting, scale):
    x = torch.tensor([[0.0] + [1.0, -1.0] * 15 + [0.0]])
    levels = torch.zeros(VOCAB, 32)
    levels[:, 0] = 127  # so that every scale is 1
    levels[:, 1] = -100
    levels[[20, 90], 1] = torch.tensor([0.0, 29.0])
    levels[20] += 0.49 * x[0]  # exactly 14.7, roughly 0
    levels[90] -= 0.49 * x[0]  # exactly 14.3, roughly 29
    screen = kernels.screen(kernels.pack(levels))
    assert kernels.linear(x, screen.exact).argmax() == 20
    assert kernels.linear(x, screen.rough).argmax() == 90
    exact_shares(kernels, screen, x, [setting], scale=scale)


@pytest.mark.parametrize("setting", [(1.0, 0, 0.9), (1.0, 900, 1.0), (1.0, 2**31 - 1, 0.9)], ids=str)
def test_a_row_whose_filter_weighs_many_tokens_brings_the_full_product(kernels, setting):
    screen = kernels.screen(kernels.pack(torch.randn(VOCAB, 32)))
    assert exact_shares(kernels, screen, torch.randn(2, 32), [GREEDY, setting]).min() == 1


@pytest.mark.parametrize("size", [0.0, 1e-38, 1e-12, 1e12, 3e37, torch.inf, torch.nan])
def test_an_input_outside_the_proof_brings_the_full_product(kernels, size):
    screen = kernels.screen(kernels.pack(torch.randn(VOCAB, 32)))
    x = torch.randn(2, 32) * torch.tensor([[1.0], [size]])
    assert exact_shares(kernels, screen, x, [GREEDY] * 2).min() == 1
    assert exact_shares(kernels, screen, x[:1], [GREEDY], scale=size).min() == 1


def test_a_head_whose_tokens_all_tie_brings_the_full_product(kernels):
    screen = kernels.screen(kernels.pack(torch.randn(32) + 1e-4 * torch.randn(VOCAB, 32)))
    assert exact_shares(kernels, screen, torch.randn(1, 32), [GREEDY]).min() == 1


@pytest.mark.parametrize("value", [1e12, 3e38, -torch.inf, torch.nan])
def test_a_head_with_a_weight_outside_the_proof_gets_no_copy(kernels, value):
    weight = torch.randn(40, 32)
    weight[33, 7] = value
    assert kernels.screen(kernels.pack(weight)) is None


def test_a_quantized_head_gets_no_copy(kernels):
    assert kernels.screen(kernels.pack(quantize(torch.randn(40, 32), "int8"))) is None
