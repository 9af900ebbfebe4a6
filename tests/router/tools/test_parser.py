import json
import random

import pytest

from plait_router.tools.dialects import Tool, dialect_of
from plait_router.tools.parser import Expected, ReplyParser
from router.tools.models import TEMPLATES, TOOLS, written

KNOWN = [Tool(each["function"]["name"], each["function"]["parameters"]) for each in TOOLS]
AWKWARD = 'a: é 🙂 "quoted" \\ }] </tool_call> <|END_ACTION|>\n 7'


def parse_pieces(name, pieces, **expected):
    parser = ReplyParser(Expected(dialect_of(TEMPLATES[name]), **{"tools": KNOWN} | expected))
    reasoning, content, calls = "", "", []
    for count, piece in enumerate(pieces, 1):
        parser.feed(piece, last=count == len(pieces))
        delta = parser.take()
        reasoning, content = reasoning + delta.reasoning, content + delta.content
        for index, call in delta.calls.items():
            assert (call.name is not None) == (index == len(calls))
            calls += [[call.name, ""]] * (call.name is not None)
            calls[index][1] += call.arguments
    return reasoning, content, [tuple(call) for call in calls]


def parse(name, text, **expected):
    """The result, which is the same for every cut in two and for single characters."""
    whole = parse_pieces(name, [text], **expected)
    for pieces in [[*text, ""], *([text[:cut], text[cut:]] for cut in range(len(text) + 1))]:
        assert parse_pieces(name, pieces, **expected) == whole
    return whole


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize(
    "calls",
    [
        [("add", {"a": 2, "b": 40})],
        [("now", {})],
        [("weather", {"city": "Oslo"}), ("weather", {"city": "12"}), ("now", {})],
        [("note", {"text": AWKWARD, "tags": [{"a": ["}"]}, None]})],
    ],
    ids=["last_brace", "empty_arguments", "parallel", "awkward"],
)
def test_calls_are_whole_however_the_text_is_cut(name, calls):
    reasoning, content, found = parse(name, written(name, calls))
    assert (reasoning, content, [(function, json.loads(text)) for function, text in found]) == ("", "", calls)
    assert parse(name, written(name, calls), parallel=False)[2] == found[:1]


def test_a_cut_inside_a_unicode_escape_loses_nothing():
    text = '<tool_call>\n{"name": "note", "arguments": {"text": "a: \\u00e9"}}\n</tool_call>'
    assert parse("granite-4", text)[2] == [("note", '{"text": "a: \\u00e9"}')]


@pytest.mark.parametrize(
    ("inside", "arguments"),
    [
        ('{"name": "add", "arguments": "{\\"a\\": 1}"}', '{"a": 1}'),
        ('{"arguments": {"a": 1}, "name": "add"}', '{"a": 1}'),
        ('{ "name" : "add" , "parameters" : {"a": 1} }', '{"a": 1}'),
        ('{"name": "add", "arguments": {"a": 1}', '{"a": 1}'),
        ('{"name": "add", "arguments": {"a": 1}}}', '{"a": 1}'),
        ('{"name": "add"}', "{}"),
        ('{"name": "add", "arguments": null}', "{}"),
        ('{"name": "add", "arguments": {"a": 1', '{"a": 1\n'),
    ],
)
def test_the_slips_of_small_models_still_give_the_call(inside, arguments):
    assert parse("granite-4", f"<tool_call>\n{inside}\n</tool_call>") == ("", "", [("add", arguments)])


@pytest.mark.parametrize(
    "text",
    [
        "a < b <tool",
        "  spaces stay \n",
        "<tool_call>no JSON</tool_call>",
        '<tool_call>{"x": 1}</tool_call> on',
        "<tool_call>",
    ],
)
def test_what_is_no_call_is_content(text):
    assert parse("granite-4", text) == ("", text, [])


def test_prose_may_come_before_and_after_calls():
    text = written("granite-4", [("now", {})], "Let me look.") + "\nDone."
    assert parse("granite-4", text) == ("", "Let me look.Done.", [("now", "{}")])


def test_arguments_are_passed_on_before_the_call_ends():
    parser = ReplyParser(Expected(dialect_of(TEMPLATES["granite-4"]), KNOWN))
    parser.feed('<tool_call>\n{"name": "weather", "arguments": {"city": "Os', last=False)
    [call] = parser.take().calls.values()
    assert (call.name, call.arguments) == ("weather", '{"city": "Os')


@pytest.mark.parametrize("name", ["cohere", "granite-4.2"])
def test_a_thought_is_kept_apart_and_markers_are_removed(name):
    assert parse(name, written(name, content="Hi\n", reasoning="Greet."), tools=[]) == ("Greet.", "Hi\n", [])
    assert parse(name, written(name, [("now", {})], reasoning="Ask.")) == ("Ask.", "", [("now", "{}")])


def test_a_thought_that_the_template_opened_goes_on():
    assert parse("granite-4.2", "Hm.\n</think>\n\nYes <think>", thinking=True) == ("Hm.", "Yes <think>", [])


def test_structured_content_opens_no_call():
    text = '{"a": "<tool_call>{\\"name\\": \\"now\\"}"}'
    assert parse("granite-4", text, structured=True) == ("", text, [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "NaN", "NaN"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        (None, "[1]", [1]),
        (None, "word", "word"),
    ],
)
def test_a_bare_value_takes_its_type_from_the_schema(schema, text, value):
    tools = [Tool("f", {"properties": {"x": schema}})]
    [(_, arguments)] = parse("granite-4.2", written("granite-4.2", [("f", {"x": text})]), tools=tools)[2]
    assert json.loads(arguments) == {"x": value}


@pytest.mark.parametrize("name", TEMPLATES)
def test_damaged_replies_parse_the_same_however_they_are_cut(name):
    rng = random.Random(0)
    sound = written(name, [("note", {"text": AWKWARD, "tags": [1]}), ("now", {})], "So.", "Hm." * (name == "cohere"))
    for _ in range(300):
        text = sound
        for _ in range(rng.randint(1, 3)):
            at, source = rng.randrange(len(text) + 1), rng.randrange(len(sound))
            text = text[:at] + sound[source : source + rng.choice([0, 1, 20])] + text[at + rng.choice([0, 1, 9, 999]) :]
        assert parse_pieces(name, [*text, ""]) == parse_pieces(name, [text])
