"""Updates in OpenAI's reply formats. These are plain dicts, since a chunk is built for every token."""

import time
import uuid
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from plait_router.api.errors import unavailable
from plait_router.api.schema import GenerationBody
from plait_router.api.wire import DONE_EVENT, event
from plait_router.generation import EngineFailed, Update, Usage

_FINISH_REASONS = {None: None, "eos": "stop", "stop_string": "stop", "length": "length"}


class Reply(ABC):
    """The reply to one request, either whole or as events."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: GenerationBody, model_id: str) -> None:
        self.streamed = body.stream
        self._return_token_ids = body.return_token_ids
        self._usage_at_end = body.stream_options.include_usage
        self._usage_throughout = self._usage_at_end and body.stream_options.continuous_usage_stats
        self._started = False
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if self.streamed else self.whole_object,
            "created": int(time.time()),
            "model": model_id,
        }

    def whole(self, update: Update) -> dict[str, Any]:
        """The body of a plain reply, from one update that holds the whole completion."""
        return {**self._head, "choices": [self._choice(update)], "usage": _usage(update.usage)}

    def events(self, update: Update) -> bytes:
        """An update's chunk, and after the last update the end of the stream."""
        chunk: dict[str, Any] = {**self._head, "choices": [self._choice(update)]}
        self._started = True
        if self._usage_throughout:
            chunk["usage"] = _usage(update.usage)
        if update.finish_reason is None:
            return event(chunk)
        usage = event({**self._head, "choices": [], "usage": _usage(update.usage)}) if self._usage_at_end else b""
        return event(chunk) + usage + DONE_EVENT

    def failure_events(self, failure: EngineFailed) -> bytes:
        """Without an error event, clients would take a broken stream for a finished one."""
        return event(unavailable(failure).body()) + DONE_EVENT

    def _choice(self, update: Update) -> dict[str, Any]:
        reason = _FINISH_REASONS[update.finish_reason]
        choice = {"index": 0, **self._content(update.text), "logprobs": None, "finish_reason": reason}
        if self._return_token_ids:
            choice["token_ids"] = update.token_ids
        return choice

    @abstractmethod
    def _content(self, text: str) -> dict[str, Any]:
        """The fields of a choice that carry its text."""


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def _content(self, text: str) -> dict[str, Any]:
        return {"text": text}


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _content(self, text: str) -> dict[str, Any]:
        if self._started:  # clients concatenate deltas, so the role is sent once
            return {"delta": {"content": text}}
        return {"delta" if self.streamed else "message": {"role": "assistant", "content": text}}


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "completion_tokens_details": {
            "accepted_prediction_tokens": usage.accepted_draft_tokens,
            "rejected_prediction_tokens": usage.rejected_draft_tokens,
        },
    }
