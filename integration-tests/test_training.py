"""`plait train`, then `plait serve` with what it wrote."""

import json
import subprocess

import pytest

from small_models.literate import PASSAGES, TEXT, is_greedy, save_literate, tokenizer
from small_models.server import PLAIT, serve, token_ids, wait_for


@pytest.mark.parametrize(
    ("name", "kind", "own_data", "shards"),
    [
        ("hybrid", "medusa", False, 1),
        ("hybrid", "eagle", True, 2),
        ("cohere2", "medusa", True, 1),
        ("cohere2", "eagle", False, 1),
    ],
)
def test_a_trained_draft_is_accepted_and_changes_no_token(folders, tmp_path, name, kind, own_data, shards):
    model, draft = save_literate(name, folders.root), tmp_path / "draft"
    command = [*PLAIT, "train", kind, "--model-id", model, "--output", draft, "--minutes", "0.12"]
    if own_data:
        (tmp_path / "manual.txt").write_text(TEXT[100_000:])
        command += ["--data", tmp_path / "manual.txt"]
    if name == "cohere2" and kind == "eagle":
        with subprocess.Popen(command) as killed:
            wait_for(lambda: killed.poll() is not None or any(draft.glob("*/checkpoint.safetensors")), "a checkpoint")
            killed.kill()
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert ("Resuming" in result.stderr) == (name == "cohere2" and kind == "eagle")
    assert "held-out prompts" in result.stdout
    stamp = json.loads((draft / "config.json").read_text())["plait"]
    assert (stamp["format_version"], stamp["target"]["name"]) == (1, str(model))

    prompts = [tokenizer().encode(passage).ids for passage in PASSAGES]
    with serve("--model-id", model, "--draft-model-id", draft, "--num-shard", shards) as server:
        replies = server.complete_all(prompts, 48)
        # One prompt token and a high temperature leave n-grams nothing to copy, so these hits are the draft model's.
        short = [server.complete([token], 5, temperature=0.7, seed=token) for token in range(260, 300)]
        assert "whose weights are not this model's" not in server.log.read_text()
    assert all(is_greedy(name, prompt, answer) for prompt, answer in zip(prompts, token_ids(replies), strict=True))
    assert sum(reply.usage.completion_tokens_details.accepted_prediction_tokens for reply in short) >= 3


def test_a_bad_line_ends_the_command_with_one_line_and_leaves_no_folder(folders, tmp_path):
    (tmp_path / "chats.jsonl").write_text('{"prompt": "fine"}\n{"prompt": broken}\n')
    flags = ["--model-id", save_literate("cohere2", folders.root), "--data", "chats.jsonl", "--output", "draft"]
    result = subprocess.run([*PLAIT, "train", "medusa", *flags], capture_output=True, text=True, cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert result.stderr.startswith("error: chats.jsonl, line 2, column 12: not JSON")
    assert not (tmp_path / "draft").exists()
