import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from plait_router.generation import EngineFailed, Overloaded
from router.api.fake_engine import BODIES, HELLO, MODEL, FakeEngine, app_for, wait_until

plain_and_streamed = pytest.mark.parametrize("stream", [False, True])


def raw_request(route, **fields):
    body = json.dumps(BODIES[route] | fields)
    return f"POST {route} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


@plain_and_streamed
@pytest.mark.parametrize("script", [[], [5, 6]], ids=["before_any_token", "midway"])
def test_a_disconnect_cancels_a_generation_that_has_nothing_to_send(server, route, stream, script):
    server.engine.script = script
    with socket.create_connection(server.address) as connection:
        connection.sendall(raw_request(route, stream=stream))
        wait_until(lambda: server.engine.generations)
        server.http.get("/health")
        [generation] = server.engine.generations
        assert not generation.cancelled
    wait_until(lambda: generation.cancelled)


@plain_and_streamed
def test_a_client_that_leaves_at_once_holds_no_place(server, route, stream):
    server.engine.script = []
    request = raw_request(route, stream=stream)
    for sent in (request, request[:-5]):
        with socket.create_connection(server.address) as connection:
            connection.sendall(sent)
    server.http.get("/health")
    wait_until(lambda: all(generation.cancelled for generation in server.engine.generations))


def test_a_stream_whose_headers_cannot_be_sent_is_cancelled():
    engine = FakeEngine(None)
    messages = [{"type": "http.request", "body": b'{"prompt": [7], "stream": true}'}]

    async def receive():
        return messages.pop() if messages else await asyncio.Event().wait()

    async def send(message):
        raise BrokenPipeError

    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": [], "query_string": b""}
    with pytest.raises(BrokenPipeError):
        asyncio.run(app_for(engine)(scope, receive, send))
    assert [generation.cancelled for generation in engine.generations] == [True]


def test_a_token_reaches_the_client_before_the_next_exists(server):
    server.engine.say("Hello")
    with server.openai.chat.completions.create(model=MODEL, messages=HELLO, stream=True) as stream:
        assert next(stream).choices[0].delta.content == "Hello"
        assert stream.response.headers["x-accel-buffering"] == "no"


@plain_and_streamed
def test_an_overloaded_engine_gives_429_and_a_time_to_retry(server, route, stream):
    server.engine.refusal = Overloaded(128)
    response = server.post(route, stream=stream)
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert response.json()["error"]["message"] == str(server.engine.refusal)


@plain_and_streamed
def test_a_failed_engine_gives_503(server, route, stream):
    server.engine.refusal = EngineFailed("shard 0 is gone")
    response = server.post(route, stream=stream)
    assert (response.status_code, response.json()["error"]["message"]) == (503, "shard 0 is gone")


@plain_and_streamed
def test_a_failure_midway_raises_in_the_client(server, stream):
    server.engine.say("Hello")
    server.engine.failure = EngineFailed("shard 0 is gone")
    with pytest.raises(openai.APIError, match="shard 0 is gone") as raised:
        list(server.openai.chat.completions.create(model=MODEL, messages=HELLO, stream=stream))
    assert stream or raised.value.status_code == 503


def test_other_requests_are_served_while_a_long_prompt_is_tokenized(server, monkeypatch):
    started, may_finish = threading.Event(), threading.Event()

    def slow_encode(text, add_special_tokens, limit):
        started.set()
        assert may_finish.wait(5)
        return [7]

    monkeypatch.setattr(server.engine.tokenizer, "encode", slow_encode)
    with ThreadPoolExecutor(1) as pool:
        long_request = pool.submit(server.post, "/v1/completions", prompt="Hello " * 1000)
        assert started.wait(5)
        assert server.post("/v1/completions", prompt=[7]).status_code == 200
        may_finish.set()
        assert long_request.result().status_code == 200
