"""Two replicas behind sglang-router and vllm-router. `make test-fleet` installs those, and prints the hit rates."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest

from small_models.literate import TEXT, save_literate
from small_models.server import Server, serve, wait_for

pytestmark = pytest.mark.skipif("FLEET_BIN" not in os.environ, reason="run `make test-fleet`")

MODEL = "small"
KEY = "the-replicas-key"
CHATS, TURNS, AT_ONCE = 32, 5, 4
ROUTERS = {"sglang-router": "sglang_router.launch_router", "vllm-router": "vllm_router.launch_router"}
# The flags of docs/replicas.md.
RECIPE = "--health-check-interval-secs 1 --health-failure-threshold 1 --retry-max-retries 10 --disable-circuit-breaker"


def replica(folders):
    flags = ["--model-id", save_literate("hybrid", folders.root), "--served-model-name", MODEL, "--api-key", KEY]
    return serve(*flags, "--prefix-cache-checkpoints", 256, "--threads", 1)


@pytest.fixture(scope="module")
def replicas(folders):
    with replica(folders) as first, replica(folders) as second:
        yield first, second


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def route(router, policy, replicas, folder):
    port = free_port()
    command = [Path(os.environ["FLEET_BIN"]) / "python", "-m", ROUTERS[router], "--policy", policy, *RECIPE.split()]
    command += ["--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1"]
    command += ["--prometheus-port", free_port(), "--worker-urls", *(each.url for each in replicas)]
    with (folder / f"{router}-{policy}.log").open("w") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, cwd=folder)
    front = Server(process, Path(log.name), f"http://127.0.0.1:{port}")

    def knows_every_replica():
        assert process.poll() is None, front.log.read_text()
        with contextlib.suppress(httpx.ConnectError):
            return sum(each["is_healthy"] for each in front.http.get("/workers").json()["workers"]) == len(replicas)

    try:
        wait_for(knows_every_replica, "the router", 120)
        yield front
    finally:
        process.kill()
        process.wait()


def is_busy(replica):
    return replica.metric("tgi_batch_current_size") > 0


def ask(server, messages, max_tokens=16, **fields):
    completions = server.client.with_options(api_key=KEY).chat.completions
    return completions.create(model=MODEL, messages=messages, max_tokens=max_tokens, temperature=0, **fields)


def hit_rate(server, replicas):
    """Of chats that no cache has seen. Each round asks them in a new order, so that taking turns is no affinity."""
    run = os.urandom(4).hex()
    order = random.Random(0)
    chats = [[{"role": "system", "content": f"{run} Answer briefly."}] for _ in range(CHATS)]

    def take_turn(number):
        chat = chats[number]
        start = 5000 * number + 200 * len(chat)
        chat.append({"role": "user", "content": TEXT[start : start + 200]})
        reply = ask(server, chat)
        chat.append({"role": "assistant", "content": reply.choices[0].message.content})

    def count(name):
        return [each.metric(f'vllm:prefix_cache_{name}_total{{engine="0",model_name="{MODEL}"}}') for each in replicas]

    hits, queries = count("hits"), count("queries")
    with ThreadPoolExecutor(AT_ONCE) as pool:
        for _ in range(TURNS):
            list(pool.map(take_turn, order.sample(range(CHATS), CHATS)))
    asked = [after - before for before, after in zip(queries, count("queries"), strict=True)]
    return (sum(count("hits")) - sum(hits)) / sum(asked), max(asked) / sum(asked)


def test_chats_keep_the_prefix_hits_that_one_replica_gives_them(replicas, tmp_path):
    rates = {("one replica", ""): hit_rate(replicas[0], replicas)}
    for router in ROUTERS:
        for policy in "round_robin", "cache_aware":
            with route(router, policy, replicas, tmp_path) as front:
                rates[router, policy] = hit_rate(front, replicas)
    for (router, policy), (rate, busiest) in rates.items():
        print(f"\n{router} {policy}: {rate:.1%} of prompt tokens cached, {busiest:.0%} on the busier replica", end="")

    alone, _ = rates["one replica", ""]
    for router in ROUTERS:
        rate, busiest = rates[router, "cache_aware"]
        assert rate > alone - 0.02
        assert rate > rates[router, "round_robin"][0] + 0.08
        assert busiest < 0.85


@pytest.mark.parametrize("router", ROUTERS)
def test_the_router_names_the_model_and_keeps_a_replica_that_refuses_bad_requests(replicas, router, tmp_path):
    question = [{"role": "user", "content": "Hello"}]
    with route(router, "cache_aware", replicas[:1], tmp_path) as front:
        assert [model.id for model in front.client.models.list()] == [MODEL]
        for _ in range(20):
            with pytest.raises(openai.BadRequestError):
                ask(front, question, max_tokens=100_000)
        assert ask(front, question).choices[0].message.content
        with pytest.raises(openai.AuthenticationError):
            front.client.chat.completions.create(model=MODEL, messages=question)


@pytest.mark.parametrize("clients", [1, 8])
@pytest.mark.parametrize("router", ROUTERS)
def test_a_replica_that_is_drained_loses_no_request(folders, replicas, router, clients, tmp_path):
    """The router retries on the replica that has the prefix. A lone client's retries must outlast a health check."""

    def answer(server, number):
        question = [{"role": "user", "content": TEXT[3000 * number : 3000 * number + 100]}]
        if number % 2:
            return ask(server, question, 300).choices[0].message.content
        chunks = list(ask(server, question, 300, stream=True))
        assert chunks[-1].choices[0].finish_reason
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    wanted = [answer(replicas[0], number) for number in range(clients)]
    has_left = threading.Event()

    def keep_asking(number):
        answers = []
        while not has_left.is_set():
            answers.append(answer(front, number))
        return [*answers, answer(front, number)]

    with (
        replica(folders) as first,
        replica(folders) as second,
        route(router, "cache_aware", [first, second], tmp_path) as front,
        ThreadPoolExecutor(clients) as pool,
    ):
        asking = pool.map(keep_asking, range(clients))
        try:
            leaving = wait_for(lambda: next(filter(is_busy, (first, second)), None), "a busy replica", 60)
            leaving.process.send_signal(signal.SIGTERM)
            assert leaving.process.wait(60) == 0
        finally:
            has_left.set()
        assert [set(answers) for answers in asking] == [{each} for each in wanted]
        while_draining = leaving.log.read_text().partition("Stopping once")[2]
    assert "POST /v1/chat/completions status=200" in while_draining
