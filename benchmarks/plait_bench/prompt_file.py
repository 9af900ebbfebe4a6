"""Reads a user's prompts: plain text with one on each line, or JSONL."""

import codecs
import json
import re
from pathlib import Path
from typing import Any

from plait_bench.prompts import Prompt, user_turn
from plait_bench.settings import BenchError

# Not str.splitlines, which also breaks at characters such as U+2028 that may stand inside a JSON string.
_LINE_END = re.compile(r"\r\n|\r|\n")
# Arrays and indented objects match too, so that they are refused rather than sent line by line as text.
_JSON_START = re.compile(r'[\[{]+\s*("|$)')


def read_prompts(path: Path) -> list[Prompt]:
    # Joining files with `cat` leaves a byte order mark at the start of each part.
    lines = [line.lstrip("\ufeff").strip() for line in _LINE_END.split(_read_text(path))]
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line]
    if not numbered:
        raise BenchError(f"{path} holds no prompts")
    if path.suffix.lower() not in (".json", ".jsonl", ".ndjson") and not _JSON_START.match(numbered[0][1]):
        return [user_turn(line) for _, line in numbered]
    prompts = []
    for number, line in numbered:
        try:
            prompts.append(_from_record(json.loads(line)))
        except json.JSONDecodeError as error:
            raise BenchError(
                f"{path}, line {number}, column {error.colno}: not JSON ({error.msg}); write one object on each line"
            ) from None
        except ValueError as error:
            raise BenchError(f"{path}, line {number}: {error}") from None
    return prompts


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from None
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        number = len(_LINE_END.split(data[: error.start].decode(encoding, "replace")))
        raise BenchError(f"{path}, line {number}: not {encoding.upper()} text; save the file as UTF-8") from None
    if "\0" in text:
        raise BenchError(f"{path} is binary, or UTF-16 with no byte order mark; save it as UTF-8 text")
    return text


def _from_record(record: object) -> Prompt:
    match record:
        case {"messages": list(messages)}:
            return _from_messages(messages)
        case {"prompt": str(text)} | {"turns": [str(text), *_]} if text.strip():
            return user_turn(text)
        case {"prompt": list(ids)} if ids and all(type(token) is int and token >= 0 for token in ids):
            return {"prompt": ids}
    raise ValueError('expected an object with "prompt" (text or token ids), "messages" or "turns" that is not empty')


def _from_messages(messages: list[Any]) -> Prompt:
    if not all(isinstance(message, dict) and isinstance(message.get("role"), str) for message in messages):
        raise ValueError('each of "messages" must be an object with a "role"')
    # A saved chat ends with the answer, which is what the server is to write.
    while messages and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    if not messages:
        raise ValueError('"messages" holds nothing to answer')
    return {"messages": messages}
