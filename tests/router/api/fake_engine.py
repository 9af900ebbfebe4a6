"""A scripted engine behind the real app and a real uvicorn."""

import asyncio
import socket
import threading
import time
from contextlib import contextmanager

import httpx
import openai
import uvicorn

from plait_router.api.app import create_app
from plait_router.generation import Limits, Update, Usage
from plait_router.text.output import Output
from router.text.toy_tokenizers import EOS

MODEL = "toy/model"
LIMITS = Limits(vocab_size=400, max_input_tokens=100, max_total_tokens=160)
HELLO = [{"role": "user", "content": "Hello"}]
# The least that each route needs.
BODIES = {"/v1/completions": {"prompt": "Hello"}, "/v1/chat/completions": {"messages": HELLO}}


class FakeEngine:
    """Answers every request with `script`, through the real output pipeline, then fails or stalls."""

    limits = LIMITS

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.reset()

    def reset(self):
        self.script = [5, 6, EOS]
        self.tokens_per_step = 1
        self.refusal = None
        self.failure = None
        self.is_healthy = True
        self.generations = []

    def say(self, text):
        self.script = self.tokenizer.encode(text, add_special_tokens=False)

    def submit(self, request):
        if self.refusal:
            raise self.refusal
        self.generations.append(generation := FakeGeneration(self, request))
        return generation

    async def healthy(self):
        return self.is_healthy


class FakeGeneration:
    def __init__(self, engine, request):
        self.engine = engine
        self.request = request
        self.cancelled = False

    async def __aiter__(self):
        output = Output(self.request, self.engine.tokenizer, frozenset({EOS}))
        for count, token in enumerate(self.engine.script, 1):
            reason = output.push(token)
            if reason or count % self.engine.tokens_per_step == 0:
                yield Update(*output.take(), reason, Usage(len(self.request.prompt), count, 2, 1))
            if reason:
                return
        if self.engine.failure:
            raise self.engine.failure
        await asyncio.Event().wait()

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


@contextmanager
def serve(tokenizer):
    engine = FakeEngine(tokenizer)
    app = create_app(engine, tokenizer, MODEL)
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
