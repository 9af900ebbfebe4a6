"""The real app over a scripted engine, behind a proxy that strips a path prefix."""

import asyncio
import math

from starlette.responses import Response

from plait_router.generation import Limits
from router.api.fake_engine import FakeEngine, FakeGeneration, app_for
from router.chat.models import tokenizer_of
from router.text.toy_tokenizers import EOS

HOST = "plait.test"  # not localhost, so the page has no secure context, as on a LAN
PREFIX = "/team/llm"
ROOMY = Limits(400, 99_999, 100_000)


class PacedEngine(FakeEngine):
    """An answer waits after `allowed_steps`, until a test raises that."""

    def __init__(self):
        super().__init__(tokenizer_of("granite-4.2"), ROOMY)

    def reset(self):
        super().reset()
        self.limits = ROOMY
        self.allowed_steps = math.inf
        self.tokens_per_step = 4
        self.answer("Hello.")

    def answer(self, text):
        self.say(text)
        self.script.append(EOS)

    def submit(self, *requests):
        if self.refusal:
            raise self.refusal
        self.generations.append(generation := _PacedGeneration(self, requests))
        return generation


class _PacedGeneration(FakeGeneration):
    async def __aiter__(self):
        steps = 0
        async for update in super().__aiter__():
            while steps >= self.engine.allowed_steps:
                await asyncio.sleep(0.005)
            steps += 1
            yield update


class Proxy:
    def __init__(self, engine):
        self.engine = engine
        self._plain_app = app_for(engine)  # building one takes a quarter of a second
        self.reset()

    def reset(self):
        self.app = self._plain_app
        self.strays = []  # the paths that were asked for outside the prefix

    def restart(self, **settings):
        self.app = app_for(self.engine, **settings)

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return
        if scope["path"].startswith(f"{PREFIX}/"):
            await self.app(scope | {"path": scope["path"].removeprefix(PREFIX)}, receive, send)
        else:
            self.strays.append(scope["path"])
            await Response(status_code=404)(scope, receive, send)
