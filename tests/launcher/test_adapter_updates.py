"""vLLM's routes that load and unload adapters, on a real server whose shard is a thread."""

import contextlib
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file, save_file

from plait import hub
from plait_router.api import preparation
from plait_router.loop.executor import ShardError
from plait_server.step.runner import Runner
from small_models.adapters import adapted_greedy
from small_models.server import serve_in_process, token_ids, wait_for
from small_models.targets import NEW_TOKENS, PROMPTS, greedy

MODEL = "hybrid"
LONG = max(range(len(PROMPTS)), key=lambda at: len(PROMPTS[at]))


def serving(folders, api=None, **settings):
    settings = dict(dtype="float32", max_batch_size=8, max_batch_total_tokens=2048, speculate=0) | settings
    return serve_in_process(folders.target(MODEL), api, **settings)


@pytest.fixture(scope="module")
def shared_server(folders):
    with serving(folders, allow_runtime_lora_updating=True, max_loras=2, max_lora_rank=5, run_ahead=True) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    for name in listed(shared_server):
        unload(shared_server, name)


@pytest.fixture
def places(folders):
    return {each: folders.adapter(MODEL, each) for each in ("everything", "some")}


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as threads:
        yield threads


@pytest.fixture
def paused(monkeypatch):
    """Within it, the shard launches no step, so requests stay open."""
    going = threading.Event()
    going.set()
    launch = Runner.launch
    monkeypatch.setattr(Runner, "launch", lambda *arguments: going.wait() and launch(*arguments))

    @contextlib.contextmanager
    def pause():
        going.clear()
        try:
            yield
        finally:
            going.set()

    return pause


def load(server, name, place, **fields):
    return server.http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(place), **fields})


def unload(server, name, **options):
    return server.http.post("/v1/unload_lora_adapter", json={"lora_name": name}, **options)


def listed(server):
    return [card["id"] for card in server.http.get("/v1/models").json()["data"][1:]]


def answers(server, name):
    return token_ids(server.complete_all(PROMPTS, NEW_TOKENS, model=name))


def open_streams(server, name):
    """A stream's headers come once the engine has its request."""
    return [server.complete(prompt, NEW_TOKENS, model=name, stream=True) for prompt in PROMPTS]


def read(streams):
    return [[token for chunk in stream for token in chunk.choices[0].token_ids] for stream in streams]


def refusal(reply, status=400):
    assert reply.status_code == status, reply.text
    return reply.json()["error"]["message"]


def changed(place, folder, *, config=None, fill=None):
    shutil.copytree(place, folder)
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | (config or {})))
    if fill:
        tensors = load_file(place / "adapter_model.safetensors")
        filled = {name: torch.full_like(each, fill) for name, each in tensors.items() if "lora_A" in name}
        save_file(tensors | filled, folder / "adapter_model.safetensors")
    return folder


def test_an_adapter_loaded_under_load_gives_the_tokens_of_peft(server, places, paused):
    load(server, "first", places["some"])
    with paused():
        streams = [*open_streams(server, "tgi"), *open_streams(server, "first")]
        reply = load(server, "second", places["everything"])
        streams += open_streams(server, "second")
    assert (reply.status_code, reply.text) == (200, "Success: LoRA adapter 'second' added successfully.")
    assert read(streams) == [*greedy(MODEL), *adapted_greedy(MODEL, "some"), *adapted_greedy(MODEL, "everything")]
    assert listed(server) == ["first", "second"]
    assert server.client.models.retrieve("second").parent == server.client.models.list().data[0].id


def test_an_unload_refuses_new_requests_and_waits_for_queued_and_running_ones(server, places, paused, pool):
    load(server, "mine", places["some"])
    with paused():
        streams = [stream for _ in range(3) for stream in open_streams(server, "mine")]  # more than the batch
        unloading = pool.submit(unload, server, "mine")
        wait_for(lambda: not listed(server), "the name to go")
        with pytest.raises(openai.NotFoundError):
            server.complete([1], 1, model="mine")
        assert "cannot be found" in refusal(unload(server, "mine"), 404)
        assert not unloading.done()
    assert unloading.result().text == "Success: LoRA adapter 'mine' removed successfully."
    assert read(streams) == 3 * list(adapted_greedy(MODEL, "some"))


@pytest.mark.parametrize("others", [0, 1], ids=["a free slot", "no free slot"])
def test_a_load_in_place_leaves_open_requests_their_weights(server, places, paused, others):
    for name in ["mine", "other"][: 1 + others]:
        load(server, name, places["everything"])
    assert "load_inplace" in refusal(load(server, "mine", places["some"]))
    with paused():
        streams = open_streams(server, "mine")
        assert load(server, "mine", places["some"], load_inplace=True).status_code == 200
        streams += open_streams(server, "mine")
    assert read(streams) == [*adapted_greedy(MODEL, "everything"), *adapted_greedy(MODEL, "some")]


def test_a_name_loaded_again_never_hits_the_old_prefixes(server, places):
    def cached_tokens(adapter):
        reply = server.complete(PROMPTS[LONG], NEW_TOKENS, model="mine")
        assert token_ids([reply]) == [adapted_greedy(MODEL, adapter)[LONG]]
        return reply.usage.prompt_tokens_details.cached_tokens

    load(server, "mine", places["some"])
    assert cached_tokens("some") == 0 < max(cached_tokens("some"), cached_tokens("some"))
    load(server, "mine", places["everything"], load_inplace=True)
    assert cached_tokens("everything") == 0
    unload(server, "mine")
    load(server, "mine", places["some"])
    assert cached_tokens("some") == 0


def test_a_bad_adapter_gets_a_400_and_disturbs_no_stream(server, folders, places, paused, tmp_path):
    some = places["some"]
    truncated = changed(some, tmp_path / "truncated")
    (truncated / "adapter_model.safetensors").write_bytes((some / "adapter_model.safetensors").read_bytes()[:-9])
    high = changed(some, tmp_path / "high")
    save_file({"base_model.model.lm_head.lora_A.weight": torch.zeros(6, 4)}, high / "adapter_model.safetensors")
    bad = {
        "neither a folder nor a hub id": tmp_path / "missing",
        "has no adapter_config.json": folders.target(MODEL),
        f"{truncated}/adapter_model.safetensors is truncated": truncated,
        "has rank 6, but the limit is 5; raise --max-lora-rank": high,
        "is for another model": folders.adapter("granite", "everything"),
        "uses use_dora": changed(some, tmp_path / "dora", config={"use_dora": True}),
        "not finite": changed(some, tmp_path / "nan", fill=torch.nan),
        "not a plain regular expression": changed(some, tmp_path / "pattern", config={"alpha_pattern": {"(": 1}}),
    }
    load(server, "mine", some)
    with paused():
        streams = [*open_streams(server, "tgi"), *open_streams(server, "mine")]
        for cause, place in bad.items():
            for name in "new", "mine":
                assert cause in refusal(load(server, name, place, load_inplace=True))
    assert read(streams) == [*greedy(MODEL), *adapted_greedy(MODEL, "some")]
    assert listed(server) == ["mine"]
    assert answers(server, "mine") == adapted_greedy(MODEL, "some")


def test_an_adapter_that_overflows_or_backtracks_costs_others_nothing(server, places, paused, tmp_path):
    backtracking = {"alpha_pattern": {"(.*)*(.*)*x": 1}}
    huge = changed(places["some"], tmp_path / "huge", config=backtracking, fill=3e38)
    assert load(server, "huge", huge).status_code == 200
    with paused():
        spoiled = open_streams(server, "huge")
        streams = open_streams(server, "tgi")
    assert read(streams) == greedy(MODEL)
    read(spoiled)
    assert server.metric("plait_shard_failures_total") == 0


def test_a_slow_download_stalls_nothing_and_outlasts_its_client(server, places, monkeypatch):
    arrived = threading.Event()
    monkeypatch.setattr(hub, "fetch_adapter", lambda *_: arrived.wait() and places["some"])
    try:
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/v1/load_lora_adapter", json={"lora_name": "slow", "lora_path": "a/b"}, timeout=0.2)
        assert answers(server, "tgi") == greedy(MODEL)
        assert listed(server) == []
    finally:
        arrived.set()
    wait_for(lambda: listed(server) == ["slow"], "the load", 30)
    assert answers(server, "slow") == adapted_greedy(MODEL, "some")


def test_an_unload_outlasts_its_client_and_its_slot_is_not_written_before_its_requests_end(server, places, paused):
    for name in "old", "other":
        load(server, name, places["some"])
    assert "raise --max-loras" in refusal(load(server, "new", places["everything"]))
    with paused():
        streams = open_streams(server, "old")
        with pytest.raises(httpx.ReadTimeout):
            unload(server, "old", timeout=0.2)
        wait_for(lambda: listed(server) == ["other"], "the name to go", 30)
        assert load(server, "new", places["everything"]).status_code == 200
        streams += open_streams(server, "new")
    assert read(streams) == [*adapted_greedy(MODEL, "some"), *adapted_greedy(MODEL, "everything")]


def test_a_request_that_is_being_checked_gets_the_new_version_or_a_404(server, places, monkeypatch):
    run = preparation.Task.run

    def complete_around(change):
        monkeypatch.setattr(preparation.Task, "run", lambda *arguments: (change(), run(*arguments))[1])
        return server.complete(PROMPTS[0], NEW_TOKENS, model="mine", user="x" * preparation.INLINE_BYTES)

    load(server, "mine", places["some"])
    reply = complete_around(lambda: load(server, "mine", places["everything"], load_inplace=True))
    assert token_ids([reply]) == adapted_greedy(MODEL, "everything")[:1]
    with pytest.raises(openai.NotFoundError, match="has just been unloaded"):
        complete_around(lambda: unload(server, "mine"))


def test_names_that_clash_or_would_break_a_log_or_a_label_are_refused(server, folders, places):
    for name in "", "tgi", str(folders.target(MODEL)), "a\nb", "a\x1b[2J", "a,b", " a", "a" * 257, None, 5:
        assert refusal(load(server, name, places["some"])).startswith("lora_name: ")
    for place in "", "a\0b", "a\nb":
        assert refusal(load(server, "mine", place)).startswith("lora_path: ")
    odd = 'org/"ünïcode" \\ <b>{x}'
    assert load(server, odd, places["some"]).status_code == 200
    assert listed(server) == [odd]
    assert answers(server, odd) == adapted_greedy(MODEL, "some")
    families = {each.name: each.samples for each in text_string_to_metric_families(server.http.get("/metrics").text)}
    [info] = families["vllm:lora_requests_info"]
    assert (info.labels["running_lora_adapters"], info.labels["max_lora"]) == (odd, "2")
    assert {each.labels.get("lora_name") for each in families["vllm:generation_tokens"]} == {None, odd}


def test_a_restart_brings_back_the_weights_that_were_loaded_whatever_their_files_hold(
    folders, places, tmp_path, monkeypatch
):
    first, gone, later = (changed(places["some"], tmp_path / name) for name in ("first", "gone", "later"))
    settings = dict(allow_runtime_lora_updating=True, lora_adapters=f"first={first},gone={gone}")
    with serving(folders, {"api_key": "none"}, **settings) as server:
        assert load(server, "later", later).status_code == unload(server, "gone").status_code == 401
        server.http.headers["x-api-key"] = "none"
        assert unload(server, "gone").status_code == load(server, "later", later).status_code == 200
        shutil.rmtree(gone)
        for folder in first, later:
            shutil.copytree(places["everything"], folder, dirs_exist_ok=True)
        launch = Runner.launch

        def fail_once(runner, request):
            if request.number == 3:
                monkeypatch.setattr(Runner, "launch", launch)
                raise RuntimeError("a planted fault")
            return launch(runner, request)

        monkeypatch.setattr(Runner, "launch", fail_once)
        assert answers(server, "later") == answers(server, "first") == adapted_greedy(MODEL, "some")
        assert server.metric("plait_shard_failures_total") == 1
        assert listed(server) == ["first", "later"]


def test_without_the_flag_there_are_no_routes_and_the_limits_apply_only_if_given(folders, places):
    both = ",".join(f"{name}={place}" for name, place in places.items())
    with serving(folders, lora_adapters=both) as server:
        assert load(server, "mine", places["some"]).status_code == unload(server, "some").status_code == 404
    for limit, message in ({"max_loras": 1}, "raise --max-loras"), ({"max_lora_rank": 4}, "some has rank 5"):
        with pytest.raises(ShardError, match=message), serving(folders, lora_adapters=both, **limit):
            pass
