"""A scripted engine behind the real app and a real uvicorn."""

import asyncio
import itertools
import json
import socket
import threading
import time
from contextlib import contextmanager

import httpx
import openai
import uvicorn

from plait_proto import shard_pb2 as pb
from plait_router.api.app import create_app
from plait_router.generation import Limits
from plait_router.metrics import Metrics
from plait_router.scheduler.sequence import SequenceState
from plait_router.scheduler.stats import Load, SchedulerStats
from plait_router.speculation.acceptance import Draft
from plait_router.text.output import Output
from plait_router.validation.settings import ApiSettings
from router.text.toy_tokenizers import EOS

MODEL = "toy/model"
LIMITS = Limits(vocab_size=400, max_input_tokens=100, max_total_tokens=160)
HELLO = [{"role": "user", "content": "Hello"}]
# The least that each route needs.
BODIES = {"/v1/completions": {"prompt": "Hello"}, "/v1/chat/completions": {"messages": HELLO}}


class FakeEngine:
    """Answers every request with `script`, through the real output pipeline, then fails or stalls."""

    eos_token_ids = frozenset({EOS})

    def __init__(self, tokenizer, limits=LIMITS):
        self.tokenizer, self.limits = tokenizer, limits
        self.reset()

    def reset(self):
        self.script = [5, 6, EOS]
        self.scripts = None  # one for each choice, in place of `script`
        self.tokens_per_step = 1  # or a function that gives each step's
        self.refusal = None
        self.failure = None
        self.is_healthy = True
        self.generations = []

    def say(self, text):
        self.script = self.tokenizer.encode(text, add_special_tokens=False)

    def check_room(self):
        pass

    def submit(self, *requests):
        if self.refusal:
            raise self.refusal
        self.generations.append(generation := FakeGeneration(self, requests))
        return generation

    async def healthy(self):
        return self.is_healthy


def scores_of(token, top):
    """The model's favourite is the token itself, and the runners-up are the ids after it."""
    tokens = list(range(token, token + top))
    logprobs = [-each / 8 for each in tokens]
    return pb.Logprobs(chosen=-token / 8, rank=1, top_tokens=tokens, top_logprobs=logprobs)


class FakeGeneration:
    def __init__(self, engine, requests):
        self.engine = engine
        self.requests, self.request = requests, requests[0]
        self.cancelled = False

    async def __aiter__(self):
        ended = 0
        for updates in itertools.zip_longest(*map(self._updates, itertools.count(), self.requests)):
            for update in filter(None, updates):
                ended += update.finish_reason is not None
                yield update
        if ended == len(self.requests):
            return
        if self.engine.failure:
            raise self.engine.failure
        await asyncio.Event().wait()

    def _updates(self, index, request):
        """A step verifies a draft of right guesses."""
        engine = self.engine
        completion = SequenceState(request, Output(request, engine.tokenizer, engine.eos_token_ids))
        if request.prompt_logprobs is not None:
            completion.prompt_logprobs = [scores_of(token, request.prompt_logprobs) for token in request.prompt[1:]]
        left = list(engine.scripts[index] if engine.scripts else engine.script)
        while left and not completion.has_ended:
            size = engine.tokens_per_step() if callable(engine.tokens_per_step) else engine.tokens_per_step
            sampled, left = left[:size], left[size:]
            scores = [] if request.logprobs is None else [scores_of(token, request.logprobs) for token in sampled]
            completion.accept(Draft.chain(sampled[:-1]), sampled, scores)
            if completion.error:
                raise completion.error
            yield completion.take_update(index)

    def cancel(self):
        self.cancelled = True


class Server:
    def __init__(self, engine, address):
        self.engine = engine
        self.address = address
        self.http = httpx.Client(base_url=f"http://{address[0]}:{address[1]}", trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.http.base_url}/v1", api_key="none", max_retries=0, timeout=5)

    def post(self, route, **fields):
        return self.http.post(route, json=BODIES[route] | fields)

    def submitted(self, route="/v1/completions", **fields):
        """The request that the engine gets for a body."""
        self.post(route, **fields).raise_for_status()
        return self.engine.generations[-1].request


def events_of(response):
    """The JSON of each event. A stream under /v1 must end with [DONE], and any other must not."""
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    *events, rest = response.text.split("\n\n")
    assert rest == ""
    if response.url.path.startswith("/v1"):
        assert events.pop() == "data: [DONE]"
    assert all(event.startswith("data: ") for event in events)
    return [json.loads(event.removeprefix("data: ")) for event in events]


def app_for(engine, **settings):
    settings.setdefault("validation_workers", 0)  # they take most of a second to start
    return create_app(engine, engine.tokenizer, ApiSettings(MODEL, **settings), Metrics(Load, SchedulerStats()))


def serve(tokenizer, limits=LIMITS, **settings):
    engine = FakeEngine(tokenizer, limits)
    return serve_app(app_for(engine, **settings), engine)


@contextmanager
def serve_app(app, engine):
    config = uvicorn.Config(app, loop="uvloop", http="httptools", log_config=None, timeout_graceful_shutdown=1)
    runner = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = Server(engine, listener.getsockname())
        thread = threading.Thread(target=runner.run, args=([listener],))
        thread.start()
        try:
            with server.http, server.openai:
                wait_until(lambda: runner.started)
                yield server
        finally:
            runner.should_exit = True
            thread.join()


def wait_until(condition):
    deadline = time.monotonic() + 5
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)
