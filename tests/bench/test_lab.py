"""The measurements behind `make bench-gpu`, on the CPU."""

import json
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from typer.testing import CliRunner

from plait_lab import agent_replay, fake_shard
from plait_models.checkpoint import Checkpoint
from small_models.server import serve, serve_in_process
from small_models.talking import save_talking

pytest.importorskip("triton")

from plait_lab import on_device
from plait_lab.__main__ import app
from plait_lab.costs import Load, Tracer
from plait_lab.stages import runner

SHAPES = Path(__file__).parents[2] / "benchmarks/shapes"


@pytest.mark.parametrize("name", ["granite-4.0-h-tiny", "command-r7b"])
def test_a_long_prompt_reads_every_matrix_of_transformers_once(name):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(SHAPES / name))
    weights = sum(each.numel() for label, each in model.named_parameters() if each.ndim > 1 and "conv" not in label)
    assert Tracer(Checkpoint.open(SHAPES / name)).cost(Load(1, 0, 1024)).weight_bytes == pytest.approx(2 * weights)


def test_a_step_of_h_tiny_takes_the_documented_launches():
    cost = Tracer(Checkpoint.open(SHAPES / "granite-4.0-h-tiny")).cost(Load(1, 288))
    assert cost.launches == 36 * 7 + 4 * 9 + 5  # the embedding, the last norm, the head and two to sample
    assert cost.flops == pytest.approx(cost.weight_bytes, rel=0.05)  # two for each weight of two bytes


def run_in_this_process(command, environment, seconds, say):
    _, _, module, *arguments = command
    with mock.patch.object(sys, "argv", [module, *arguments]):
        runpy.run_module(module, run_name="__main__")
    return 0


def test_the_benchmark_prints_a_share_and_the_experts(folders, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "run_with_deadline", run_in_this_process)
    monkeypatch.setattr(on_device, "_VECTOR", 1 << 20)
    monkeypatch.setitem(on_device._SQUARES, "cpu", (128, torch.float32))
    arguments = ["bench", str(folders.target("hybrid")), "--device", "cpu", "--stages", "table"]
    arguments += ["--batch", "1", "--prompt", "9", "--output", str(tmp_path)]
    with mock.patch("signal.signal"):
        done = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    top_k = Checkpoint.open(folders.target("hybrid")).fields["num_experts_per_tok"]
    assert re.search(rf"\| Step, batch 1 \| [\d.]+ \| [\d.]+ \| \d+% \| {top_k}.0 \|", done.stdout)
    step = json.loads((tmp_path / "results.json").read_text())["stages"]["table"]["figures"][0]
    assert (step["label"], step["distinct_experts"]) == ("Step, batch 1", top_k)


def test_the_router_serves_from_the_fake_shard(folders):
    shard, port = fake_shard.start(fake_shard.FakeShard(0.001, 50), 0)
    flags = ["--model-id", folders.target("llama"), "--shards", f"127.0.0.1:{port}", "--shard-secret", "x" * 16]
    with serve(*flags, command="router") as server:
        assert len(server.complete([1, 2], 40).choices[0].token_ids) == 40
    shard.stop(None)


def test_host_time_is_that_of_steps_with_drafts(folders):
    arguments = ["host-time", str(folders.target("granite")), "--draft", str(folders.draft("granite", "medusa-v2"))]
    with mock.patch("plait_lab.host_time.settle_memory"):
        done = CliRunner().invoke(app, [*arguments, "--batch", "8", "--steps", "5"], catch_exceptions=False)
    rows, router_ms, shard_ms, guesses, tokens = map(float, re.findall(r"[\d.]+", done.stdout.splitlines()[-1]))
    assert rows == 8 and min(router_ms, shard_ms) > 0
    assert 1 < tokens < 1 + guesses


def test_the_agent_replay_gains_from_an_edit_that_it_has_seen_before(folders, monkeypatch):
    monkeypatch.setattr(agent_replay, "_FUNCTIONS", [save_talking] * 2)
    monkeypatch.setattr(agent_replay, "_EDITS", ["Shorten it."])
    monkeypatch.setattr(agent_replay, "_MOST_TOKENS", 24)
    with serve_in_process(save_talking(folders.root), speculate=3, speculate_policy="fixed", threads=1) as server:
        apart, together = (agent_replay.replay(server.url, share_text=each) for each in (False, True))
    assert (apart.answers, apart.tokens) == (together.answers, together.tokens)
    assert together.steps < apart.steps <= apart.tokens
