"""Starts `plait serve`, and times steps and first tokens through its router."""

import asyncio
import contextlib
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from plait_bench.client import Request, open_session, send_round
from plait_bench.prompts import token_prompt
from plait_bench.settings import BenchError, Server, Settings

PROMPT, SHORT, LONG = 128, 32, 288  # tokens of the requests that time a step


@contextlib.contextmanager
def serving(flags: Sequence[object]) -> Iterator[tuple[str, float]]:
    """The URL, and the seconds that the start took."""
    command, began = [sys.executable, "-m", "plait", "serve", "--port", "0", *map(str, flags)], time.perf_counter()
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while not (found := re.search(r"Serving .* at (http://\S+)\s", Path(log.name).read_text())):
                if process.poll() is not None:
                    raise BenchError(f"the server did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.05)
            yield found[1], time.perf_counter() - began
        finally:
            process.terminate()


class Timer:
    """All in seconds, after one run that is not counted."""

    def __init__(self, url: str, vocab_size: int) -> None:
        self._server, self._vocab_size = Server(f"{url}/v1", "tgi"), vocab_size

    def step(self, batch: int) -> float:
        """The difference between long and short answers leaves out the prefill."""
        self._round(batch, PROMPT, SHORT)
        extra = (self._round(batch, PROMPT, LONG) - self._round(batch, PROMPT, SHORT) for _ in range(3))
        return statistics.median(extra) / (LONG - SHORT)

    def first_token(self, prompt: int) -> float:
        self._round(1, prompt, 1)
        return statistics.median(self._round(1, prompt, 1) for _ in range(5))

    def _round(self, batch: int, prompt: int, answer: int) -> float:
        async def send() -> float:
            async with open_session(settings := Settings(temperature=1)) as session:
                requests = [Request(token_prompt(prompt, self._vocab_size), answer) for _ in range(batch)]
                answered = await send_round(session, self._server, requests, batch, settings)
            if answered.errors:
                raise BenchError(f"a request failed: {answered.errors[0]}")
            return answered.duration_s

        return asyncio.run(send())
