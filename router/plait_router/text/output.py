"""From accepted tokens to the text that a client sees.

Tokens go in one at a time, so the result cannot depend on how many a step accepted.
"""

import codecs
from collections.abc import Sequence

from plait_router.generation import FinishReason, Request
from plait_router.text.spelling import Spelling
from plait_router.text.tokenizer import Tokenizer


class Output:
    """The output of one completion, and the rules that end it."""

    def __init__(self, request: Request, tokenizer: Tokenizer | None, eos_token_ids: frozenset[int]) -> None:
        self._eos_token_ids = frozenset() if request.ignore_eos else eos_token_ids
        self._tokens_left = request.max_tokens
        self._decoder = _Decoder(tokenizer.spelling, request.prompt) if tokenizer else None
        self._stops = _StopFilter(request.stop)
        self._text: list[str] = []
        self._token_ids: list[int] = []

    def push(self, token: int) -> FinishReason | None:
        """Add a token. If it ends the completion, say why; no more may follow."""
        self._token_ids.append(token)
        self._tokens_left -= 1
        reason: FinishReason | None = None
        if token in self._eos_token_ids:
            reason = "eos"
        elif self._tokens_left == 0:
            reason = "length"
        if self._decoder is None:
            return reason

        text = "" if reason == "eos" else self._decoder.feed(token)
        if reason is not None:
            text += self._decoder.flush()
        text, stopped = self._stops.feed(text, last=reason is not None)
        self._text.append(text)
        return "stop_string" if stopped else reason

    def take(self) -> tuple[str, tuple[int, ...]]:
        """The text that is safe to send, and the tokens, since the last call."""
        taken = "".join(self._text), tuple(self._token_ids)
        self._text.clear()
        self._token_ids.clear()
        return taken


class _Decoder:
    """Turns tokens into whole characters, and holds the bytes of an unfinished one."""

    def __init__(self, spelling: Spelling, prompt: Sequence[int]) -> None:
        self._spelling = spelling
        self._previous = next(filter(spelling.is_visible, reversed(prompt)), None)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def feed(self, token: int) -> str:
        if not self._spelling.is_visible(token):
            return ""
        spelled = self._spelling.spell(token, self._previous)
        self._previous = token
        return self._utf8.decode(spelled)

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


class _StopFilter:
    """Passes text on up to the first stop string, and holds what may be the beginning of one."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self._held = ""

    def feed(self, text: str, last: bool) -> tuple[str, bool]:
        """Return the text to pass on, and whether a stop string follows it."""
        if not self._stops:
            return text, False
        text = self._held + text
        if matches := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            return text[: min(matches)], True
        safe = len(text) if last else self._safe_length(text)
        self._held = text[safe:]
        return text[:safe], False

    def _safe_length(self, text: str) -> int:
        for start in range(len(text)):
            tail = text[start:]
            if any(stop.startswith(tail) for stop in self._stops):
                return start
        return len(text)
