"""Python's cycle collector, which stalls every stream while it runs."""

import gc


def collect_seldom() -> None:
    """What the start has built is never walked again, and a step's short-lived objects start no collection."""
    gc.freeze()
    gc.set_threshold(50_000)
