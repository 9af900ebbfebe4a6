"""Splits a model's reply into reasoning, content and tool calls as it arrives."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from plait_router.tools.dialects import CallSyntax, Dialect, Tool
from plait_router.tools.reader import Reader, Reading, Sink


@dataclass
class CallDelta:
    name: str | None = None  # in a call's first delta only
    arguments: str = ""


@dataclass
class Delta:
    reasoning: str = ""
    content: str = ""
    calls: dict[int, CallDelta] = field(default_factory=dict)  # by index


@dataclass(frozen=True)
class Expected:
    """What a reply may hold."""

    dialect: Dialect
    tools: Sequence[Tool] = ()
    parallel: bool = True  # otherwise calls after the first are dropped
    thinking: bool = False  # from its start
    structured: bool = False  # a grammar holds the content, in which nothing then opens a call


class ReplyParser:
    """What is marked as a call but names no function becomes content. Arguments pass as written, valid or not."""

    def __init__(self, expected: Expected) -> None:
        self.call_count = 0
        self._expected, self._reader, self._delta = expected, Reader(), Delta()
        self._parsing = self._reply()

    def feed(self, text: str, last: bool) -> None:
        self._reader.text += text
        self._reader.ended = last
        next(self._parsing, None)

    def take(self) -> Delta:
        """What has become certain since the last call."""
        delta, self._delta = self._delta, Delta()
        return delta

    def _reply(self) -> Reading[None]:
        reader, expected, dialect = self._reader, self._expected, self._expected.dialect
        syntax = dialect.calls if expected.tools else None
        if dialect.thinking:
            opening, closing = dialect.thinking
            space = yield from reader.space()
            if expected.thinking or (yield from reader.take(opening)):
                yield from reader.space()
                yield from reader.until((closing,), self._reason, trim=(closing,))
                yield from reader.space()
            else:
                reader.at -= len(space)
        if syntax and expected.structured and not (yield from reader.sees(syntax.marks[0])):
            syntax = None
        openers = syntax.marks[:1] if syntax else ()
        while marker := (yield from reader.until((*openers, *(dialect.answer or ())), self._say, trim=openers)):
            if syntax and marker in openers:
                yield from self._calls(syntax)

    def _calls(self, syntax: CallSyntax) -> Reading[None]:
        """From an opening marker to the text after its closing one."""
        reader, start, before = self._reader, self._reader.at - len(syntax.marks[0]), self.call_count
        while True:
            yield from reader.space()
            found = yield from reader.take(*(["<function="] if syntax.layout == "xml" else "{[],"))
            if found == "{":
                yield from self._json_call(syntax)
            elif found == "<function=":
                yield from self._xml_call()
            elif not found:
                break
        yield from reader.take(syntax.marks[1])
        if self.call_count == before:
            self._say(reader.text[start : reader.at])
        else:
            while (yield from reader.space()) or (yield from reader.take("}", syntax.marks[1])):
                pass  # small models add a stray brace

    def _json_call(self, syntax: CallSyntax) -> Reading[None]:
        """The members of an object. Arguments that come before the name wait for it."""
        reader, closing = self._reader, syntax.marks[1]
        sink: Sink | None = None
        waiting, streamed = "", False
        while (yield from self._token('"')):
            reader.at -= 1
            key = _decoded((yield from self._value(closing)))
            if not (yield from self._token(":")):
                break
            yield from reader.space()
            is_arguments = key in (syntax.arguments_key, "arguments", "parameters") and not (streamed or waiting)
            if is_arguments and sink and (yield from reader.peek()) == "{":
                streamed = True
                yield from reader.json_value(sink, closing)
            elif is_arguments:
                text = (yield from self._value(closing)).strip()
                value = _decoded(text)  # Granite sometimes writes the object as a string
                waiting = value if isinstance(value, str) else "" if text == "null" else text
            else:
                value = _decoded((yield from self._value(closing)))
                if key == syntax.name_key and isinstance(value, str) and value and not sink:
                    sink = self._open_call(value)
            yield from self._token(",")
        closed = yield from self._token("}")
        if sink and not streamed:
            sink(waiting or ("{}" if closed or (yield from reader.peek()) else ""))

    def _xml_call(self) -> Reading[None]:
        reader, name = self._reader, list[str]()
        if not (yield from reader.until((">",), name.append)):
            return
        tool = next((tool for tool in self._expected.tools if tool.name == "".join(name)), None)
        properties = tool.parameters.get("properties") if tool else None
        sink, separator = self._open_call("".join(name)), ""
        sink("{")
        while (yield from self._token("<parameter=")):
            letters: list[str] = []
            yield from reader.until((">",), letters.append)
            key = "".join(letters)
            sink(f"{separator}{_encoded(key)}: ")
            separator = ", "
            yield from reader.take("\n")
            yield from self._xml_value(properties.get(key) if isinstance(properties, dict) else None, sink)
        if (yield from self._token("</function>")) or (yield from reader.peek()):
            sink("}")

    def _xml_value(self, schema: object, sink: Sink) -> Reading[None]:
        """Strings are written bare, so the schema tells `7` from `"7"`."""
        endings = "\n</parameter>", "</parameter>"
        types = json_types(schema)
        if types == {"string"}:
            sink('"')
            if (yield from self._reader.until(endings, lambda text: sink(_encoded(text)[1:-1]))):
                sink('"')
            return
        pieces: list[str] = []
        yield from self._reader.until(endings, pieces.append)
        text = "".join(pieces)
        literal = {"True": "true", "False": "false", "None": "null"}.get(text.strip(), text.strip())
        value = _decoded(literal, _INVALID)
        fits = value is not _INVALID and ("string" not in types or _KINDS[type(value)] & types)
        sink(literal if fits else _encoded(text))

    def _token(self, text: str) -> Reading[str]:
        yield from self._reader.space()
        return (yield from self._reader.take(text))

    def _value(self, closing: str) -> Reading[str]:
        pieces: list[str] = []
        yield from self._reader.json_value(pieces.append, closing)
        return "".join(pieces)

    def _open_call(self, name: str) -> Callable[[str], None]:
        """Where its arguments go."""
        index = self.call_count
        self.call_count += 1
        if index and not self._expected.parallel:
            return lambda text: None
        self._delta.calls[index] = CallDelta(name)

        def write(text: str) -> None:
            if text:
                self._delta.calls.setdefault(index, CallDelta()).arguments += text

        return write

    def _say(self, text: str) -> None:
        self._delta.content += text

    def _reason(self, text: str) -> None:
        self._delta.reasoning += text


_INVALID = object()
_KINDS: Mapping[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: set(),  # quotes are part of a bare string
    list: {"array"},
    dict: {"object"},
}


def json_types(schema: object) -> set[str]:
    """The types that a schema names itself or in its alternatives."""
    if not isinstance(schema, dict):
        return set()
    named, alternatives = schema.get("type"), schema.get("anyOf") or schema.get("oneOf")
    types = {each for each in (named if isinstance(named, list) else [named]) if isinstance(each, str)}
    return types.union(*map(json_types, alternatives if isinstance(alternatives, list) else ()))


def _decoded(text: str, otherwise: object = None) -> Any:
    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        return json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return otherwise


def _encoded(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
