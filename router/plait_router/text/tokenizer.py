"""Text to tokens, as the checkpoint's tokenizer does it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate

import tokenizers

from plait_router.text.chat_template import ChatTemplate, ChatTemplateError, Conversation, Tools
from plait_router.text.spelling import Spelling

_SLICE = 2**16  # characters


class EncodingError(Exception):
    """The vocabulary cannot express a text."""


class TextTooLong(Exception):
    """A text has far more tokens than allowed, so they were not all counted."""


class Tokenizer:
    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        eos_token_id: int | None = None,
        template: ChatTemplate | None = None,
        named_templates: Mapping[str, ChatTemplate] | None = None,
        special_tokens: Mapping[str, str] | None = None,
    ) -> None:
        """`named_templates` are by purpose, as `tool_use`, and `special_tokens` by role, as `bos_token`."""
        # Settings left over from training would silently cut or pad a prompt.
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self.eos_token_id, self.special_tokens = eos_token_id, special_tokens or {}
        self.template = template
        self.templates = {**(named_templates or {}), **({"default": template} if template else {})}
        self.vocab_size = max(backend.get_vocab().values(), default=-1) + 1
        self.spelling = Spelling(backend)

    def serialize(self) -> str:
        return str(self._backend.to_str())

    def token_id(self, name: str) -> int | None:
        return self._backend.token_to_id(name)

    def encode(self, text: str, add_special_tokens: bool = True, limit: int | None = None) -> list[int]:
        """Encoding takes hundreds of times a text's size in memory, so with a limit a long text is sized up first."""
        self._size_up(text, limit)
        with _encoding():  # the batch call releases the GIL, which the plain one does not, and skips the offsets
            return list(self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def encode_end(self, text: str, add_special_tokens: bool, count: int) -> list[int]:
        """The last `count` tokens. Of a long text, only so much is read that the cut is far from them."""
        size = _SLICE
        while len(tokens := self.encode(text[-size:], add_special_tokens)) < count + 1024 and size < len(text):
            size *= 2
        return tokens[-count:]

    def encode_with_spans(self, text: str, add_special_tokens: bool, limit: int) -> list[tuple[int, int, int]]:
        """Each token, with the start and the end of its characters."""
        self._size_up(text, limit)
        with _encoding():
            [encoding] = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        return [(token, *span) for token, span in zip(encoding.ids, encoding.offsets, strict=True)]

    def _size_up(self, text: str, limit: int | None) -> None:
        if limit is not None and len(text) > _SLICE:
            pieces = (len(self.encode(text[at : at + _SLICE], False)) for at in range(0, len(text), _SLICE))
            if any(count > 2 * limit for count in accumulate(pieces)):  # twice, since cuts add a few tokens
                raise TextTooLong

    def decode(self, tokens: list[int], skip_special_tokens: bool = True) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens))

    def encode_chat(self, messages: Conversation, limit: int | None = None, tools: Tools | None = None) -> list[int]:
        if self.template is None:
            raise ChatTemplateError("this model has no default chat template; use /v1/completions")
        # A template writes its own BOS.
        return self.encode(self.template.render(messages, tools), add_special_tokens=False, limit=limit)


@contextmanager
def _encoding() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # tokenizers raises nothing narrower
        raise EncodingError(f"the tokenizer cannot encode this text: {error}") from error
