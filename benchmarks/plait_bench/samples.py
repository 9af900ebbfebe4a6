"""Turns the recorded bytes of one streamed response into a sample. No I/O and no clock."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Recording:
    """One response as it came off the socket. Times are seconds."""

    started: float  # since the round began
    pieces: list[tuple[float, bytes]] = field(default_factory=list)  # timed from `started`
    error: str | None = None


@dataclass
class Sample:
    """One request. Saved whole in the JSON report, so the field names are part of that format."""

    started_s: float  # since the round began; the other times count from here
    first_token_s: float | None = None
    last_token_s: float | None = None
    longest_gap_s: float = 0.0
    chunks: int = 0  # those that carried output
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    accepted_tokens: int | None = None
    rejected_tokens: int | None = None
    finish_reason: str | None = None
    error: str | None = None
    text: str = ""
    token_ids: list[int] | None = None

    @property
    def tokens(self) -> int:
        """Output tokens. Chunks stand in only when the server sent no usage: one chunk may hold several tokens."""
        return self.chunks if self.completion_tokens is None else self.completion_tokens

    @property
    def time_per_token_s(self) -> float | None:
        """None when there is no interval to time: one token, or all the output at once."""
        if self.first_token_s is None or self.last_token_s is None or min(self.tokens, self.chunks) < 2:
            return None
        return (self.last_token_s - self.first_token_s) / (self.tokens - 1) or None


def read_sample(recording: Recording) -> Sample:
    sample = Sample(recording.started)
    for stamp, name, value in _sse_fields(recording.pieces):
        if name not in (b"data", b"error") or value in (b"", b"[DONE]"):
            continue
        try:
            event: Any = json.loads(value) if name == b"data" else {"error": value}
            if event.get("error") or event.get("object") == "error":
                sample.error = f"error event: {error_text(value)}"
                return sample
            for choice in event.get("choices") or []:
                _add_choice(sample, choice, stamp)
            if event.get("usage"):
                _add_usage(sample, event["usage"])
        except (AttributeError, TypeError, ValueError):
            sample.error = recording.error or f"malformed event: {error_text(value)}"
            return sample
    if recording.error:
        sample.error = recording.error
    elif sample.finish_reason is None:
        sample.error = "the stream ended without a finish reason"
    elif sample.finish_reason in ("abort", "error"):
        sample.error = f"the stream ended with the finish reason {sample.finish_reason!r}"
    return sample


def error_text(body: bytes) -> str:
    """One short line from an error body, be it OpenAI's JSON or a proxy's HTML."""
    text = body.decode(errors="replace")
    try:
        parsed = json.loads(text)
    except ValueError:
        parsed = None
    match parsed:
        case {"error": {"message": str(message)}} | {"error": str(message)} | {"message": str(message)}:
            text = message
    return " ".join(text.split())[:200]


def _sse_fields(pieces: list[tuple[float, bytes]]) -> Iterator[tuple[float, bytes, bytes]]:
    """The name and value of each line, with the time at which its last byte came."""
    stamp, pending = 0.0, b""
    for stamp, piece in pieces:
        *lines, pending = (pending + piece).split(b"\n")
        for line in lines:
            name, _, value = line.partition(b":")
            yield stamp, name, value.strip()
    name, _, value = pending.partition(b":")
    yield stamp, name, value.strip()


def _add_choice(sample: Sample, choice: dict[str, Any], stamp: float) -> None:
    delta = choice.get("delta") or {}
    text = (delta.get("reasoning_content") or delta.get("reasoning") or "") + (delta.get("content") or "")
    text += choice.get("text") or ""
    for call in delta.get("tool_calls") or []:
        function = call.get("function") or {}
        text += (function.get("name") or "") + (function.get("arguments") or "")
    if ids := choice.get("token_ids"):
        sample.token_ids = sample.token_ids or []
        sample.token_ids += ids
    if text or ids:
        sample.text += text
        sample.chunks += 1
    elif not choice.get("finish_reason") or sample.finish_reason:
        return
    # The finish counts as a token's arrival even with no text, since usage counts the end-of-sequence token.
    sample.finish_reason = choice.get("finish_reason") or sample.finish_reason
    if sample.last_token_s is None:
        sample.first_token_s = stamp
    else:
        sample.longest_gap_s = max(sample.longest_gap_s, stamp - sample.last_token_s)
    sample.last_token_s = stamp


def _add_usage(sample: Sample, usage: dict[str, Any]) -> None:
    def count(source: dict[str, Any] | None, name: str) -> int | None:
        value = (source or {}).get(name)
        return None if value is None else int(value)

    sample.prompt_tokens = count(usage, "prompt_tokens")
    sample.completion_tokens = count(usage, "completion_tokens")
    sample.cached_tokens = count(usage.get("prompt_tokens_details"), "cached_tokens")
    sample.accepted_tokens = count(usage.get("completion_tokens_details"), "accepted_prediction_tokens")
    sample.rejected_tokens = count(usage.get("completion_tokens_details"), "rejected_prediction_tokens")
