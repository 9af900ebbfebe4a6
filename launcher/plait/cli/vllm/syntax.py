"""Reads the words of a command line, or a config file, in each of the ways that vLLM lets one write a flag."""

import json
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml

from plait.errors import Fatal

Arity = Literal["none", "optional", "one", "many"]
Flags = dict[str, bool | list[str]]  # a switch is on or off, and any other flag has its values

_OPPOSITES = {"--enable-": "--disable-", "--disable-": "--enable-"}
_NUMBER_TAGS = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"
_MULTIPLIERS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


class Meaning(NamedTuple):
    """What one spelling of a flag stands for."""

    name: str
    arity: Arity
    is_on: bool = True  # a switch
    adds_up: bool = False  # if it is repeated; otherwise the last one counts
    keys: tuple[str, ...] = ()  # the place that it sets in a flag's JSON object


Vocabulary = Mapping[str, Meaning]


@dataclass
class CommandLine:
    flags: Flags = field(default_factory=dict)  # by the name of their meaning
    others: list[str] = field(default_factory=list)  # unknown flags and bare words, in their order
    spellings: dict[str, str] = field(default_factory=dict)  # how each flag was written, for messages


class _ConfigLoader(yaml.SafeLoader):
    """A flag's value stays as it is written. YAML would read the revision 1.10 as 1.1, and the key 0123 as 83."""

    def construct_document(self, node: yaml.Node) -> Any:
        for _, value in node.value if isinstance(node, yaml.MappingNode) else ():
            for each in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                if each.tag in _NUMBER_TAGS:
                    each.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_document(node)


def read_words(words: Sequence[str], vocabulary: Vocabulary) -> CommandLine:
    line = CommandLine()
    left = deque(word for word in words if word != "--")
    while left:
        word = left.popleft()
        typed, attached = _split_value(word)
        meaning = _look_up(typed, vocabulary)
        if meaning is None:
            line.others.append(word)
            continue
        line.spellings[meaning.name] = typed.partition(".")[0].replace("_", "-")
        if meaning.arity == "none":
            if attached is not None:
                raise Fatal(f"{typed} takes no value")
            line.flags[meaning.name] = meaning.is_on
        else:
            values = [attached] if attached is not None else _take_values(typed, meaning.arity, left, vocabulary)
            _store(line.flags, meaning, values)
    return line


def read_config(path: Path, vocabulary: Vocabulary) -> CommandLine:
    """A YAML file whose keys are flags without their dashes."""
    try:
        with path.expanduser().open("rb") as file:  # from a stream, an error quotes no line, which may hold a key
            entries = yaml.load(file, _ConfigLoader) or {}
    except OSError as error:
        raise Fatal(f"cannot read --config {path}: {error.strerror}") from error
    except yaml.YAMLError as error:
        raise Fatal(f"--config {path} is not valid YAML: {error}") from error
    if not isinstance(entries, dict):
        raise Fatal(f"--config {path} must hold flags and their values, such as `max-model-len: 8192`")
    words = [word for key, value in entries.items() for word in _words_of_entry(str(key), value, path, vocabulary)]
    return read_words(words, vocabulary)


def json_object(flag: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise Fatal(f"{flag} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise Fatal(f"{flag} must be a JSON object")
    return value


def plain_count(text: str) -> str:
    """8k is 8000, and 8K is 8192. Any other text stays as it is, for the flag's own check."""
    if match := re.fullmatch(r"(\d+\.\d+(?=[kmg])|\d+)([kmgKMG])", text.strip()):
        return str(int(float(match[1]) * _MULTIPLIERS[match[2]]))
    return text


def _split_value(word: str) -> tuple[str, str | None]:
    if match := re.fullmatch(r"(-[a-zA-Z])(\d+)", word):  # as in -p8080 and -O3
        return match[1], match[2]
    typed, equals, value = word.partition("=")
    return typed, value if equals else None


def _look_up(typed: str, vocabulary: Vocabulary) -> Meaning | None:
    flag, *keys = typed.split(".")
    flag = flag.replace("_", "-")
    if meaning := vocabulary.get(flag):
        return meaning._replace(keys=(*meaning.keys, *keys)) if meaning.arity == "one" or not keys else None
    switch = None if keys else _opposite_of(flag, vocabulary)
    return switch._replace(is_on=not switch.is_on) if switch and switch.arity == "none" else None


def _opposite_of(flag: str, vocabulary: Vocabulary) -> Meaning | None:
    if flag.startswith("--no-"):
        return _look_up(f"--{flag.removeprefix('--no-')}", vocabulary)
    for prefix, opposite in _OPPOSITES.items():
        if flag.startswith(prefix):
            return vocabulary.get(opposite + flag.removeprefix(prefix))
    return None


def _take_values(typed: str, arity: Arity, left: deque[str], vocabulary: Vocabulary) -> list[str]:
    """The first value may begin with a dash, as -1 does."""
    if not left or _look_up(_split_value(left[0])[0], vocabulary):
        if arity == "optional":
            return []
        raise Fatal(f"{typed} needs a value")
    values = [left.popleft()]
    while arity == "many" and left and not left[0].startswith("-"):
        values.append(left.popleft())
    return values


def _store(flags: Flags, meaning: Meaning, values: list[str]) -> None:
    earlier = flags.get(meaning.name)
    earlier = earlier if isinstance(earlier, list) else []
    if meaning.keys:
        whole = json_object(meaning.name, earlier[0]) if earlier else {}
        values = [json.dumps(_with_key(whole, meaning.keys, values[0]))]
    flags[meaning.name] = earlier + values if meaning.adds_up else values


def _with_key(whole: object, keys: Sequence[str], text: str) -> dict[str, Any]:
    """--flag.a.b 1 sets {"a": {"b": 1}}, and --flag.a+ x,y adds to a list."""
    members = whole if isinstance(whole, dict) else {}
    key, *deeper = keys
    if deeper:
        return members | {key: _with_key(members.get(key), deeper, text)}
    if key.endswith("+"):
        earlier = members.get(key[:-1])
        return members | {key[:-1]: (earlier if isinstance(earlier, list) else []) + text.split(",")}
    try:
        return members | {key: json.loads(plain_count(text))}
    except ValueError:
        return members | {key: text}


def _words_of_entry(key: str, value: object, path: Path, vocabulary: Vocabulary) -> Iterator[str]:
    flag = f"--{key}"
    meaning = _look_up(flag, vocabulary)
    if meaning is None:
        yield flag  # which is refused with the others that are unknown
    elif meaning.name == "--api-key" and value in (None, []):
        yield f"{flag}="  # which is refused, since a template that left it blank must not open the server
    elif value is None or (value == [] and meaning.arity == "many"):
        return
    elif meaning.arity == "none":
        if not isinstance(value, bool):
            raise Fatal(f"{key} in --config {path} must be true or false")
        yield flag if value else f"--no-{key}"
    elif meaning.arity == "optional" and isinstance(value, bool):
        return
    elif isinstance(value, list) and value and meaning.arity == "many":
        yield from (flag, *map(_as_word, value))
    elif isinstance(value, list) and value and meaning.adds_up:
        yield from (f"{flag}={_as_word(each)}" for each in value)
    else:
        yield f"{flag}={_as_word(value)}"


def _as_word(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict | list | bool) else str(value)
