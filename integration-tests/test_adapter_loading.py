"""Adapters that are loaded into real shard processes, while they serve."""

import contextlib
import os
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from small_models.adapters import adapted_greedy
from small_models.server import PLAIT, serve, token_ids
from small_models.targets import NEW_TOKENS, PROMPTS, greedy

pytestmark = pytest.mark.slow

ALLOWED = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}


def load(server, name, place, **fields):
    return server.http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(place), **fields})


def answers(server, name, **fields):
    return token_ids(server.complete_all(PROMPTS, NEW_TOKENS, model=name, **fields))


@contextlib.contextmanager
def under_load(server):
    """The base model's answers must stay right all along."""
    stop = threading.Event()

    def keep_asking():
        while not stop.is_set():
            assert answers(server, "tgi") == greedy("hybrid")

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(keep_asking)
        try:
            yield
        finally:
            stop.set()
        asking.result()


def test_on_stages_of_shards_a_load_is_all_or_nothing_and_outlasts_a_killed_shard(folders, tmp_path):
    good = shutil.copytree(folders.adapter("hybrid", "everything"), tmp_path / "good")
    bad = shutil.copytree(good, tmp_path / "bad")
    tensors = load_file(good / "adapter_model.safetensors")
    tensors["base_model.model.lm_head.lora_B.weight"] *= torch.nan  # which only the last stage reads
    save_file(tensors, bad / "adapter_model.safetensors")
    flags = ["--model-id", folders.target("hybrid"), "--draft-model-id", folders.draft("hybrid", "eagle")]
    flags += ["--pipeline-stages", 2, "--num-shard", 2, "--dtype", "float32", "--max-loras", 1]
    with serve(*flags, env=ALLOWED) as server, under_load(server):
        assert load(server, "mine", folders.adapter("hybrid", "some")).status_code == 200
        refused = load(server, "mine", bad, load_inplace=True)
        assert refused.status_code == 400 and "values in lm_head that are not finite" in refused.text
        assert answers(server, "mine", user="so long that a worker checks it" * 99) == adapted_greedy("hybrid", "some")

        assert load(server, "mine", good, load_inplace=True).status_code == 200
        assert answers(server, "mine") == adapted_greedy("hybrid", "everything")
        assert server.metric("plait_shard_failures_total") == 0
        shutil.rmtree(good)
        server.shards[1].kill()
        assert load(server, "mine", bad, load_inplace=True).status_code == 503
        assert answers(server, "mine") == adapted_greedy("hybrid", "everything")
        assert server.metric("plait_shard_failures_total") == 1


def test_a_router_sends_adapters_to_a_shard_that_others_have_started(folders, tmp_path):
    first, later = (
        shutil.copytree(folders.adapter("hybrid", each), tmp_path / each) for each in ("some", "everything")
    )
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    env = ALLOWED | {"SHARD_SECRET": "only the test knows this"}
    model = ["--model-id", folders.target("hybrid")]
    flags = [*model, "--dtype", "float32", "--shard-port", port, "--lora-adapters", f"first={first}"]
    with subprocess.Popen([*PLAIT, "shard", *map(str, flags)], env=os.environ | env) as node:
        try:
            with serve(*model, "--shards", f"127.0.0.1:{port}", env=env, command="router") as server:
                assert load(server, "later", later).status_code == 200
                for folder in first, later:
                    shutil.rmtree(folder)
                psutil.Process(node.pid).children()[0].kill()
                assert answers(server, "first") == adapted_greedy("hybrid", "some")
                assert answers(server, "later") == adapted_greedy("hybrid", "everything")
        finally:
            node.terminate()
