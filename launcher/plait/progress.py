"""Shows how far the loading of weights has come."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_SECONDS_BETWEEN_LINES = 3


@contextlib.contextmanager
def load_progress(*, visible: bool) -> Iterator[Callable[[int, int], None]]:
    """A line that a terminal rewrites in place; in a log, a new line every few seconds."""
    terminal, shown = sys.stderr.isatty(), time.monotonic()

    def show(done: int, total: int) -> None:
        nonlocal shown
        if visible and total and time.monotonic() - shown > (0.1 if terminal else _SECONDS_BETWEEN_LINES):
            shown = time.monotonic()
            print(f"Loading weights: {done / total:4.0%}", end="\r" if terminal else "\n", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if visible and terminal:
            print("\x1b[K", end="", file=sys.stderr, flush=True)
