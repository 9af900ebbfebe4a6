"""Prompts from the user's file: JSONL with chats, prompts or texts, or else running text."""

import codecs
import hashlib
import json
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from io import TextIOWrapper
from pathlib import Path

from plait_router.text.chat_template import ChatTemplateError
from plait_router.text.tokenizer import EncodingError, Tokenizer
from plait_trainer.errors import TrainError
from plait_trainer.prompts import MAX_HELD_OUT, Prompt
from plait_trainer.records import Chat, read_record
from plait_trainer.writing import MAX_PROMPT_TOKENS

_LEAST_EXAMPLES, _MOST_EXAMPLES = 10, 20_000
_LEARNED_FROM_A_CHAT = 64  # of its last tokens
_PIECE = 1000  # characters of running text
_LONGEST = 8 * MAX_PROMPT_TOKENS  # characters: the rest of a prompt would be cut off anyway
_JSON_START = re.compile(r'[\[{]+\s*("|$)')
_UNDECODED = re.compile("[\0\udc80-\udcff]")


@dataclass(frozen=True)
class _Example:
    line: int
    text: str
    templated: bool


class DataFile:
    """Every line is checked. Of a large file, a random choice is kept."""

    def __init__(self, path: Path, tokenizer: Tokenizer) -> None:
        self._path, self._tokenizer, digest, chooser = path, tokenizer, hashlib.sha256(), random.Random(0)
        self._examples: list[_Example] = []
        self.chats = self.texts = 0
        for seen, example in enumerate(self._read()):
            digest.update(example.text.encode())
            self.chats, self.texts = self.chats + example.templated, self.texts + (not example.templated)
            if seen < _MOST_EXAMPLES:
                self._examples.append(example)
            elif (place := chooser.randrange(seen + 1)) < _MOST_EXAMPLES:
                self._examples[place] = example
        self._examples = list({example.text: example for example in self._examples}.values())
        if len(self._examples) < _LEAST_EXAMPLES:
            found = "prompts" if self.chats else 'pieces of running text (write prompts as {"prompt": "..."} lines)'
            raise TrainError(
                f"{path} gives {len(self._examples)} different {found}, but {_LEAST_EXAMPLES} are needed; "
                "add more, or leave out --data to have the model write its own"
            )
        self.source = f"data {digest.hexdigest()}"
        self.spare = min(MAX_HELD_OUT, len(self._examples) // _LEAST_EXAMPLES)
        self._undrawn: list[_Example] = []

    def draw(self) -> Prompt:
        self._undrawn = self._undrawn or random.sample(self._examples, len(self._examples))
        example = self._undrawn.pop()
        try:
            tokens = self._tokenizer.encode(example.text, add_special_tokens=not example.templated)
        except EncodingError as error:
            raise TrainError(f"{self._path}, line {example.line}: {error}") from error
        # Chats often share a long opening, and are served for their answers.
        return Prompt(tuple(tokens), max(0, len(tokens) - _LEARNED_FROM_A_CHAT) if example.templated else 0)

    def _read(self) -> Iterator[_Example]:
        is_json = True if self._path.suffix.lower() in (".json", ".jsonl", ".ndjson") else None
        running, number = "", 0
        for number, line in _lines(self._path):
            if is_json is None and line.strip():
                is_json = bool(_JSON_START.match(line.strip()))
            if is_json and line.strip():
                yield from self._from_json(number, line)
            elif not is_json and len(running := running + line) >= _PIECE:
                yield from _pieces(number, running)
                running = ""
        yield from _pieces(number, running)

    def _from_json(self, number: int, line: str) -> Iterator[_Example]:
        try:
            content = read_record(json.loads(line, strict=False))
            if isinstance(content, Chat):
                examples = [_Example(number, self._render(content)[-_LONGEST:], templated=True)]
            else:
                examples = _pieces(number, content)
            for example in examples:
                example.text.encode()  # JSON can spell half a surrogate pair
        except json.JSONDecodeError as error:
            what = "a JSON array over several lines" if line.lstrip().startswith("[") else f"not JSON ({error.msg})"
            cause = f"column {error.colno}: {what}; write one object on each line"
            raise TrainError(f"{self._path}, line {number}, {cause}") from None
        except (ValueError, RecursionError, ChatTemplateError) as error:
            raise TrainError(f"{self._path}, line {number}: {error}") from None
        yield from examples

    def _render(self, chat: Chat) -> str:
        if self._tokenizer.template:
            return self._tokenizer.template.render(chat.messages, chat.tools)
        return "\n\n".join(message["content"] for message in chat.messages)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open("rb") as raw:
            wide = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            text = TextIOWrapper(raw, "utf-16", "replace") if wide else TextIOWrapper(raw, "utf-8", "surrogateescape")
            for number, line in enumerate(text, 1):
                if _UNDECODED.search(line):
                    raise TrainError(f"{path}, line {number}: not UTF-8 text; unpack the file or save it as UTF-8")
                yield number, line.lstrip("\ufeff")  # joining files with `cat` leaves one at the start of each
    except OSError as error:
        raise TrainError(f"cannot read {path}: {error.strerror}") from None


def _pieces(line: int, text: str) -> list[_Example]:
    """Parts of about equal length."""
    size = -(-len(text) // max(1, len(text) // _PIECE)) or 1
    parts = (text[at : at + size] for at in range(0, len(text), size))
    return [_Example(line, part, templated=False) for part in parts if part.strip()]
