"""What is known of one request, for the log and the traces. It holds no prompt, answer or key."""

import time
from dataclasses import dataclass, field

from starlette.types import Scope


@dataclass
class Record:
    """Times are seconds after the arrival."""

    arrived: float = field(default_factory=time.perf_counter)
    status: int = 499  # as in nginx, unless the client stays for a reply
    id: str | None = None
    error: str | None = None  # its code, as a message may quote the request
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    accepted_draft_tokens: int | None = None
    submitted: float | None = None
    started: float | None = None
    first_token: float | None = None
    model: str | None = None  # as the operator named it
    adapter: str | None = None

    def elapsed(self) -> float:
        return time.perf_counter() - self.arrived


def record_of(scope: Scope) -> Record:
    if "plait.record" not in scope:
        scope["plait.record"] = Record()
    return scope["plait.record"]
