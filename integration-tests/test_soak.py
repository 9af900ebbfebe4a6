"""200 clients that disconnect, send bad requests and overload the server, while shards are killed.

`make soak` runs it for 10 minutes with five kills.
"""

import asyncio
import json
import os
import random
import statistics
import time
from collections import Counter

import aiohttp
import psutil

from small_models.in_process import load
from small_models.server import serve, wait_for
from small_models.traffic import related_requests

SECONDS, KILLS = (int(os.environ.get(name, usual)) for name, usual in (("SOAK_SECONDS", 30), ("SOAK_KILLS", 1)))
BAD = [b"{", b"[]", b'{"prompt": [999]}', b'{"prompt": [1], "n": 0}', json.dumps({"prompt": [1] * 500}).encode()]


async def ask(session, rng, request, answer):
    """How it ended. Any wrong answer or unexpected status raises."""
    fields = {
        name: getattr(request, name) for name in ("prompt", "max_tokens", "temperature", "seed", "frequency_penalty")
    }
    body = fields | dict(ignore_eos=True, return_token_ids=True, stream=rng.random() < 0.7)
    async with session.post("/v1/completions", json=body) as response:
        if response.status == 429:
            await asyncio.sleep(int(response.headers["Retry-After"]) * rng.uniform(1, 2))
            return "overloaded"
        assert response.status == 200, await response.text()
        text = await response.text()
    *events, done = text.split("data: ")[1:] if body["stream"] else [text, "[DONE]"]
    assert [token for event in events for token in json.loads(event)["choices"][0]["token_ids"]] == answer
    assert done.strip() == "[DONE]"
    return "answered"


async def client(session, rng, cases, until, counts):
    while time.monotonic() < until:
        if (roll := rng.random()) < 0.05:
            async with session.post("/v1/completions", data=rng.choice(BAD)) as response:
                assert response.status in (400, 429)
                counts["bad" if response.status == 400 else "overloaded"] += 1
            continue
        try:
            async with asyncio.timeout(rng.uniform(0, 0.5) if roll < 0.2 else None):
                outcome = await ask(session, rng, *rng.choice(cases))
        except TimeoutError:
            outcome = "left"
        counts[outcome] += 1


async def soak(server, cases):
    counts, memory, rng = Counter(), [], random.Random(0)
    router, began = psutil.Process(server.process.pid), time.monotonic()
    connector, patient = aiohttp.TCPConnector(limit=0, keepalive_timeout=3), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(server.url, connector=connector, timeout=patient) as session:
        until = began + SECONDS
        clients = asyncio.gather(*(client(session, random.Random(n), cases, until, counts) for n in range(200)))
        while not clients.done():
            await asyncio.wait([clients], timeout=0.5)
            elapsed = time.monotonic() - began
            assert elapsed < SECONDS + 200, "a request was never answered"
            async with session.get("/health") as health:
                if health.status != 200:
                    continue
            memory.append([each.memory_info().rss >> 20 for each in (router, *server.shards)])
            if counts["kills"] < KILLS and elapsed > SECONDS * (counts["kills"] + 0.7) / (KILLS + 1):
                rng.choice(server.shards).kill()
                counts["kills"] += 1
        await clients
    return counts, memory


def test_every_admitted_request_is_answered_correctly_and_nothing_leaks(folders):
    cases = list(zip(*related_requests(load(folders.target("hybrid")), 120), strict=True))
    flags = ["--model-id", folders.target("hybrid"), "--draft-model-id", folders.draft("hybrid", "eagle")]
    flags += ["--dtype", "float32", "--num-shard", 2, "--max-concurrent-requests", 64, "--max-batch-size", 24]
    with serve(*flags, "--max-batch-total-tokens", 400, "--max-total-tokens", 128) as server:
        counts, memory = asyncio.run(soak(server, cases))
        gauges = "tgi_queue_size", "tgi_batch_current_size", "tgi_batch_current_max_tokens"
        wait_for(lambda: not any(map(server.metric, gauges)), "the pools to empty", 10)
        counts["preemptions"] = server.metric("plait_preemptions_total")
        assert server.metric("plait_shard_failures_total") == counts["kills"] == KILLS
        assert "Traceback" not in server.log.read_text()
    quarter = len(memory) // 4
    early, late = (
        [*map(statistics.median, zip(*part, strict=True))]
        for part in (memory[quarter : 2 * quarter], memory[-quarter:])
    )
    print(f"{dict(counts)}; MiB of the router and the shards, in the second quarter {early} and the last {late}")
    assert all(counts[outcome] > 0 for outcome in ("answered", "overloaded", "left", "bad", "preemptions"))
    assert all(after < 1.05 * before for before, after in zip(early, late, strict=True))
