"""Whole generations with and without the int8 copy of the head."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from kernel_cases import operands
from plait_kernels.cpu.backend import CpuKernels
from plait_models.sharding import Ranks
from plait_router.generation import Request
from plait_server.checking.suite import SHORT, Suite
from plait_server.checking.verify import run_case
from plait_server.settings import ShardSettings
from plait_server.startup import loading
from server.test_adapters import with_adapters
from small_models.adapters import adapted_greedy
from small_models.in_process import generate, load, tokens_of
from small_models.micro import limits
from small_models.targets import NEW_TOKENS, PROMPTS, greedy

GREEDY = [Request(prompt, NEW_TOKENS) for prompt in PROMPTS]


@pytest.fixture(autouse=True)
def approximated(monkeypatch):
    """For each call of `screened_logits`, whether it spared the full product."""
    calls = []
    screened_logits = CpuKernels.screened_logits

    def watched(kernels, x, screen, sampling, first_token, scale):
        logits = screened_logits(kernels, x, screen, sampling, first_token, scale)
        full = kernels.linear(x, screen.exact, scale=scale)
        calls.append(not torch.equal(logits, full))
        return logits

    monkeypatch.setattr(CpuKernels, "screened_logits", watched)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", mock.Mock(return_value="AVX2"))
    return calls


@pytest.mark.parametrize(("name", "drafter"), [("hybrid", "eagle"), ("cohere2", None)])
def test_screening_keeps_greedy_and_seeded_tokens(folders, approximated, name, drafter):
    settings = [{"temperature": 0.7}, {"temperature": 2.0, "top_k": 2, "top_p": 0.9}]
    requests = GREEDY + [replace(request, seed=5, **each) for request in GREEDY[:2] for each in settings]
    models = load(folders.target(name), drafter and folders.draft(name, drafter), 3)
    want = tokens_of(generate(models, requests, draft_size=3))
    models.target.screen_head()
    assert tokens_of(generate(models, requests, draft_size=3)) == want
    assert want[: len(GREEDY)] == greedy(name)
    assert sum(approximated) > 0.9 * len(approximated)


def test_a_later_shard_screens_under_the_noise_of_its_own_tokens(folders, approximated):
    """Scores are compared, since rough logits alone would nearly always give the right token."""
    torch.manual_seed(0)
    target = load(folders.target("granite"), ranks=Ranks(rank=1, size=2)).target
    target.screen_head()
    hidden = torch.randn(50, target.config.hidden_size)
    sampling = operands.sampling([(3.0, 0, 1.0)] * 50)
    got, want = (
        target.kernels.sample(logits, sampling, target.lm_head.tokens.start)
        for logits in (target.logits_to_sample(hidden, None, sampling), target.logits(hidden))
    )
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert approximated == [True]


@pytest.mark.parametrize(
    "setting", [{"logprobs": 2}, {"repetition_penalty": 1.5}, {"temperature": 1.0, "min_p": 0.1}], ids=str
)
def test_a_request_that_reads_other_logits_is_not_screened(folders, approximated, setting):
    models = load(folders.target("granite"))
    models.target.screen_head()
    generate(models, [Request(PROMPTS[1], 3, seed=1, **setting)])
    assert not approximated


def test_an_adapter_that_changes_the_head_is_not_screened(folders, approximated):
    models = with_adapters(folders, "granite")
    models.target.screen_head()
    updates = generate(models, [replace(request, adapter=1) for request in GREEDY])
    assert tokens_of(updates) == adapted_greedy("granite", "everything")
    assert not approximated


@pytest.mark.parametrize("wanted", [True, False])
def test_a_shard_screens_unless_it_is_told_not_to(folders, approximated, wanted):
    settings = ShardSettings(model=folders.target("granite"), device="cpu", head_screening=wanted)
    generate(loading.load(settings, rank=0)[0], [Request(PROMPTS[1], 3)])
    assert approximated == [True] * 3 * wanted


def test_the_check_finds_a_screen_that_rules_out_the_winner(folders, approximated):
    models = load(folders.target("granite"))
    models.target.screen_head()
    suite = Suite.of(models, limits(slots=3))
    [call] = [call for call in suite.calls if call.op == "screened_logits"]
    cases = replace(suite, calls=[call]).cases(SHORT)
    approximated.clear()
    assert [run_case(make_case()).fault for make_case in cases] == [None] * 3
    assert all(approximated)
    call.layers[0]["screen"].errors.neg_()
    assert all(run_case(make_case()).fault for make_case in cases)
