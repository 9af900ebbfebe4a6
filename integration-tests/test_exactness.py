"""Tokens through the real router and shards, against transformers."""

import itertools

import pytest

from plait_router.generation import Request
from small_models.drafts import DRAFTS, replay
from small_models.in_process import generate, load, tokens_of
from small_models.server import serve, token_ids
from small_models.targets import NEW_TOKENS, PROMPTS, TARGETS, greedy

DRAFTERS = ["none", "ngram", *DRAFTS]


def cases():
    """Every combination. The quick ones have each model and each drafter."""
    for (i, name), (j, drafter), shards in itertools.product(enumerate(TARGETS), enumerate(DRAFTERS), (1, 2)):
        quick = j == (i + 3) % len(DRAFTERS) and shards == 2 - i % 2
        prefill = (1, 3, 7, 16, 256)[(i + j + shards) % 5]
        yield pytest.param(name, drafter, shards, prefill, marks=[] if quick else [pytest.mark.slow])
    yield pytest.param(
        "hybrid", "medusa-v2", 4, 5, marks=pytest.mark.slow
    )  # more shards than KV heads and Mamba groups
    yield pytest.param("hybrid-dense-rope", "eagle", 4, 5, marks=pytest.mark.slow)  # Mamba groups that straddle shards


@pytest.mark.parametrize(("name", "drafter", "shards", "prefill"), list(cases()))
def test_concurrent_requests_get_the_tokens_of_transformers(folders, name, drafter, shards, prefill):
    flags = ["--model-id", folders.target(name), "--dtype", "float32", "--num-shard", shards]
    flags += ["--max-batch-prefill-tokens", prefill, "--max-batch-size", 4, "--speculate", 3 * (drafter != "none")]
    flags += ["--speculate-policy", "fixed"]
    if drafter in DRAFTS:
        flags += ["--draft-model-id", folders.draft(name, drafter)]
    sampled = [dict(temperature=0.4, seed=3), dict(temperature=0.8, top_k=9, top_p=0.7, seed=2**40)]
    with serve(*flags) as server:
        replies = server.complete_all(PROMPTS, NEW_TOKENS)
        seeded = [server.complete(PROMPTS[2], NEW_TOKENS, **settings) for settings in sampled]

    assert token_ids(replies) == greedy(name)
    for prompt, answer, reply in zip(PROMPTS, greedy(name), replies, strict=True):
        details = reply.usage.completion_tokens_details
        want = (0, 0) if drafter == "none" else replay(name, drafter, prompt, answer, 3)[:2]
        assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == want
    unsharded = generate(load(folders.target(name)), [Request(PROMPTS[2], NEW_TOKENS, **fields) for fields in sampled])
    assert token_ids(seeded) == tokens_of(unsharded)


@pytest.mark.parametrize(("shards", "speculate"), [(2, 0), pytest.param(1, 7, marks=pytest.mark.slow)])
def test_steps_that_run_ahead_of_the_router_give_the_tokens_of_transformers(folders, shards, speculate):
    flags = ["--model-id", folders.target("hybrid"), "--dtype", "float32", "--num-shard", shards]
    with serve(*flags, "--run-ahead", "--speculate", speculate, "--max-batch-size", 3) as server:
        assert token_ids(server.complete_all(PROMPTS * 3, NEW_TOKENS)) == greedy("hybrid") * 3


def test_model_id_may_name_medusa_heads_and_all_of_them_draft(folders):
    env = {"MODEL_ID": str(folders.draft("hybrid", "medusa-v2")), "SPECULATE_POLICY": "fixed", "HOSTNAME": "box-7"}
    with serve(env=env) as server:
        reply = server.complete(PROMPTS[3], NEW_TOKENS)
    assert server.url.startswith("http://127.0.0.1:")
    assert token_ids([reply]) == [greedy("hybrid")[3]]
    details = reply.usage.completion_tokens_details
    want = replay("hybrid", "medusa-v2", PROMPTS[3], greedy("hybrid")[3], 4)[:2]
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == want


def test_without_a_compiler_the_reference_kernels_serve_and_say_so(folders):
    with serve("--model-id", folders.target("hybrid"), "--speculate", 2, env={"CC": "no-such-cc"}) as server:
        assert token_ids(server.complete_all(PROMPTS, NEW_TOKENS)) == greedy("hybrid")
        assert "'no-such-cc': No such file or directory. Using the reference kernels" in server.log.read_text()


def test_random_weights_need_only_the_config_and_do_not_depend_on_the_shard_count(folders, tmp_path):
    (tmp_path / "config.json").write_text((folders.target("hybrid") / "config.json").read_text())
    answers = []
    for shards in 1, 2:
        with serve("--model-id", tmp_path, "--random-weights", "--num-shard", shards) as server:
            answers.append(token_ids(server.complete_all(PROMPTS, 12, temperature=0.05, seed=1)))
    assert answers[0] == answers[1]
    assert len(set(itertools.chain(*answers[0]))) > 5


@pytest.mark.parametrize(
    ("name", "drafter", "shards"),
    [
        ("hybrid", "medusa-v2", 2),
        *(
            pytest.param(name, drafter, 1 + (i + j) % 2, marks=pytest.mark.slow)
            for (i, name), (j, drafter) in itertools.product(enumerate(TARGETS), enumerate(["medusa-v1", "eagle"]))
        ),
    ],
)
def test_the_default_policy_verifies_trees_and_changes_no_token(folders, name, drafter, shards):
    flags = ["--model-id", folders.target(name), "--draft-model-id", folders.draft(name, drafter), "--dtype", "float32"]
    with serve(*flags, "--num-shard", shards) as server:
        alone = [server.complete(prompt, NEW_TOKENS) for prompt in PROMPTS]
        together = server.complete_all(PROMPTS, NEW_TOKENS)
        seeded = server.complete(PROMPTS[2], NEW_TOKENS, temperature=0.4, seed=3)
    assert token_ids(alone) == token_ids(together) == greedy(name)
    assert sum(reply.usage.completion_tokens_details.accepted_prediction_tokens for reply in alone) > 0
    plain = generate(load(folders.target(name)), [Request(PROMPTS[2], NEW_TOKENS, temperature=0.4, seed=3)])
    assert token_ids([seeded]) == tokens_of(plain)
