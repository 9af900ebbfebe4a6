"""The bodies that /docs fills in. They name no model and are short, so that they succeed on any server."""

from plait_router.validation.fields import Fields

Examples = dict[str, Fields]  # by their titles

_QUESTION = "Why is the sky blue?"
_OPENING = "The sky is blue because"
_MESSAGES = [{"role": "user", "content": _QUESTION}]


def _whole_and_streamed(body: Fields) -> Examples:
    return {"A whole reply": body, "A stream": body | {"stream": True}}


CHAT = _whole_and_streamed({"messages": _MESSAGES, "max_tokens": 64})
COMPLETION = _whole_and_streamed({"prompt": _OPENING, "max_tokens": 32})
RESPONSE = _whole_and_streamed({"input": _QUESTION, "max_output_tokens": 64})
GENERATE: Examples = {"A prompt": {"inputs": _OPENING, "parameters": {"max_new_tokens": 32}}}
ROOT = _whole_and_streamed(GENERATE["A prompt"])
CHAT_PROMPT: Examples = {"A chat": {"messages": _MESSAGES}}
TOKENIZE: Examples = {"A text": {"prompt": _OPENING}, **CHAT_PROMPT, "A text, in TGI's form": {"inputs": _OPENING}}
DETOKENIZE: Examples = {"Token ids": {"tokens": [40, 41, 42]}}
