import pytest

from plait_models.drafts import identity
from plait_server import startup
from plait_server.settings import ShardSettings
from small_models.folders import altered
from small_models.in_process import load


@pytest.fixture
def bundle(folders, tmp_path, monkeypatch):
    stamp = identity.stamp(load(folders.target("hybrid")).target, "small", "granitemoehybrid")
    altered(folders.draft("hybrid", "medusa-v2"), tmp_path / "small", config=lambda fields: fields.update(plait=stamp))
    monkeypatch.setattr(identity, "BUNDLED", tmp_path)


@pytest.mark.parametrize(
    ("name", "draft", "settings", "want"),
    [
        ("hybrid", None, {}, ("bundled MedusaV2", 4)),
        ("hybrid", None, dict(speculate=2), ("bundled MedusaV2", 2)),
        ("hybrid", None, dict(speculate=0), ("", 0)),
        ("hybrid", None, dict(bundled_draft=False), ("", 0)),
        ("cohere2", None, {}, ("", 0)),
        ("hybrid", "medusa-v2", dict(speculate=9), ("MedusaV2", 4)),
        ("hybrid", "eagle", dict(speculate=9), ("Eagle", 5)),
        ("hybrid", "eagle", dict(speculate=2), ("Eagle", 2)),
    ],
)
def test_a_shard_names_the_draft_that_it_chose_and_its_depth(folders, bundle, name, draft, settings, want):
    draft = draft and folders.draft(name, draft)
    models, info = startup.load(ShardSettings(model=folders.target(name), draft=draft, device="cpu", **settings), 0)
    assert (info.drafter, info.draft_depth) == want
    assert (models.drafter is not None) == bool(info.drafter)


def test_the_draft_scores_as_many_tokens_as_the_settings_say(folders, bundle):
    models, _ = startup.load(ShardSettings(model=folders.target("hybrid"), device="cpu", draft_vocab_size=20), 0)
    assert models.drafter.token_ids.tolist() == list(range(20))
