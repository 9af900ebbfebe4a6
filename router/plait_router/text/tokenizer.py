"""A checkpoint's tokenizer, read from the files that transformers saves."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import tokenizers

from plait_router.text.chat_template import ChatTemplate, ChatTemplateError, Conversation, Tools
from plait_router.text.spelling import Spelling

_SLICE = 2**16  # characters


class TokenizerError(Exception):
    """A tokenizer file is damaged."""


class EncodingError(Exception):
    """The vocabulary cannot express a text."""


class TextTooLong(Exception):
    """A text has far more tokens than allowed, so they were not all counted."""


class Tokenizer:
    def __init__(
        self, backend: tokenizers.Tokenizer, eos_token_id: int | None = None, template: ChatTemplate | None = None
    ) -> None:
        # Settings left over from training would silently cut or pad a prompt.
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self.template = template
        self.eos_token_id = eos_token_id
        self.spelling = Spelling(backend)

    def encode(self, text: str, add_special_tokens: bool = True, limit: int | None = None) -> list[int]:
        """Encoding takes hundreds of times a text's size in memory, so with a limit a long text is sized up first."""
        if limit is not None and len(text) > _SLICE:
            pieces = (len(self.encode(text[at : at + _SLICE], False)) for at in range(0, len(text), _SLICE))
            if any(count > 2 * limit for count in accumulate(pieces)):  # twice, since cuts add a few tokens
                raise TextTooLong
        try:
            # The batch call releases the GIL, which the plain one does not, and skips the offsets.
            [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        except Exception as error:  # tokenizers raises nothing narrower
            raise EncodingError(f"the tokenizer cannot encode this text: {error}") from error
        return list(encoding.ids)

    def decode(self, tokens: list[int]) -> str:
        """The text without special tokens."""
        return str(self._backend.decode(tokens))

    def encode_chat(self, messages: Conversation, limit: int | None = None, tools: Tools | None = None) -> list[int]:
        if self.template is None:
            raise ChatTemplateError("this model has no default chat template; use /v1/completions")
        # A template writes its own BOS.
        return self.encode(self.template.render(messages, tools), add_special_tokens=False, limit=limit)


def load_tokenizer(folder: Path) -> Tokenizer | None:
    """Load a checkpoint's tokenizer. A checkpoint without one serves token ids only."""
    vocabulary_path, config_path = folder / "tokenizer.json", folder / "tokenizer_config.json"
    if not vocabulary_path.exists():
        return None
    with _reading(vocabulary_path):
        backend = tokenizers.Tokenizer.from_file(str(vocabulary_path))
    with _reading(config_path):
        config = _read_object(config_path)
        special_tokens = _special_tokens(config)
    if "added_tokens_decoder" not in config:  # older checkpoints name their special tokens in a file of their own
        with _reading(legacy_path := folder / "special_tokens_map.json"):
            special_tokens |= _special_tokens(_read_object(legacy_path))
    with _reading(config_path):
        _add_missing_tokens(backend, config, list(special_tokens.values()))
    eos_token_id = backend.token_to_id(special_tokens["eos_token"]) if "eos_token" in special_tokens else None
    return Tokenizer(backend, eos_token_id, _load_template(folder, special_tokens))


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    """The tokens with a role, such as `bos_token`. Each is stored as a string or as an object."""
    extra = config.get("extra_special_tokens")
    entries = config | extra if isinstance(extra, dict) else config
    return {
        role: token["content"] if isinstance(token, dict) else token
        for role, token in entries.items()
        if role.endswith("_token") and token != "" and isinstance(token, str | dict)
    }


def _add_missing_tokens(backend: tokenizers.Tokenizer, config: dict[str, Any], special_tokens: list[str]) -> None:
    """Fine-tunes often declare new tokens in the config alone, and transformers honours that."""
    known = {added.content for added in backend.get_added_tokens_decoder().values()}
    for _, entry in sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
        if entry["content"] not in known:
            known.add(entry["content"])
            options = ("single_word", "lstrip", "rstrip", "normalized", "special")
            backend.add_tokens(
                [tokenizers.AddedToken(entry["content"], **{name: entry[name] for name in options if name in entry})]
            )
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    listed = [token for token in extra if isinstance(token, str)] if isinstance(extra, list) else []
    backend.add_special_tokens([token for token in special_tokens + listed if token not in known])


def _load_template(folder: Path, special_tokens: dict[str, str]) -> ChatTemplate | None:
    for name in ("chat_template.jinja", "tokenizer_config.json", "chat_template.json"):
        with _reading(path := folder / name):
            if (source := _template_source(path)) is not None:
                return ChatTemplate(source, special_tokens)
    return None


def _template_source(path: Path) -> str | None:
    if path.suffix == ".jinja":
        return path.read_text(encoding="utf-8") if path.exists() else None
    source = _read_object(path).get("chat_template")
    if isinstance(source, list):  # Cohere ships several templates, by name
        source = {entry["name"]: entry["template"] for entry in source}
    if isinstance(source, dict):
        source = source.get("default")
    if source is not None and not isinstance(source, str):
        raise ValueError("chat_template is not a string")
    return source


def _read_object(path: Path) -> dict[str, Any]:
    """The JSON object in an optional file."""
    content = json.loads(path.read_bytes()) if path.exists() else {}
    if not isinstance(content, dict):
        raise ValueError("it does not hold a JSON object")
    return content


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Blame the file for whatever goes wrong. tokenizers raises plain `Exception`s."""
    try:
        yield
    except Exception as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise TokenizerError(f"cannot load {path}: {cause}") from error
