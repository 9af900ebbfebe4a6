"""The grammar of a whole reply: a thought, then tool calls or an answer, in a model's dialect."""

import json
from collections.abc import Callable

from plait_router.structured.grammar import Grammar, Schema
from plait_router.structured.matcher import GrammarError
from plait_router.tools.dialects import CallSyntax, Tool
from plait_router.tools.parser import Expected, json_types

SpecialToken = Callable[[str], int | None]  # the id of a marker that no text matches
_STRING_RULES = {"pattern", "format", "minLength", "maxLength"}


def reply_grammar(expected: Expected, answer: Grammar | None, must_call: bool, special: SpecialToken) -> Grammar:
    """Without `answer`, any text is one."""
    writer, dialect = _Writer(special), expected.dialect
    branches = []
    if dialect.calls and expected.tools:
        calls = writer.calls(dialect.calls, expected)
        branches.append(calls if must_call or answer else f"TEXT? {calls}")
    if not must_call:
        body = writer.part(answer) if answer else "TEXT?"
        opening, closing = (f"{writer.mark(marker)}?" for marker in dialect.answer) if dialect.answer else ("", "")
        branches.append(f"{opening} {body} {closing}")
    thought = ""
    if dialect.thinking:
        opening, rest = writer.mark(dialect.thinking[0]), f"{writer.text_until(dialect.thinking[1])} BREAK?"
        thought = rest if expected.thinking else f"({opening} {rest})?"
    return writer.grammar(f"{thought} ({' | '.join(branches)})")


class _Writer:
    def __init__(self, special: SpecialToken) -> None:
        self._special = special
        self._rules = [r"TEXT: /(?s:.+)/", r"BREAK: /\n{1,2}/", r"GAP: /[ \n]{1,12}/"]
        self._parts: dict[str, Grammar] = {}

    def grammar(self, start: str) -> Grammar:
        return Grammar("\n".join([f"start: {start}", *self._rules]), self._parts)

    def part(self, grammar: Grammar) -> str:
        self._parts[name := f"part_{len(self._parts)}"] = grammar
        return f"@{name}"

    def mark(self, marker: str) -> str:
        token = self._special(marker) if marker else None
        return json.dumps(marker) if token is None else f"<[{token}]>"

    def text_until(self, marker: str) -> str:
        if self._special(marker) is not None:
            return f"TEXT? {self.mark(marker)}"
        return self._rule(f"/(?s:.*)/ {json.dumps(marker)}", "[lazy]")

    def calls(self, syntax: CallSyntax, expected: Expected) -> str:
        write = self._xml_call if syntax.layout == "xml" else lambda tool: self._json_call(tool, syntax)
        call = self._rule(" | ".join(f"({write(tool)})" for tool in expected.tools))
        opening, closing = map(self.mark, syntax.marks)
        if syntax.layout == "array":
            more = f'("," GAP? {call})*' if expected.parallel else ""
            return f'{opening} "[" GAP? {call} {more} GAP? "]" {closing}'
        block = self._rule(f'{opening} "\\n" {call} "\\n" {closing}')
        return f'{block} ("\\n" {block})*' if expected.parallel else block

    def _json_call(self, tool: Tool, syntax: CallSyntax) -> str:
        opening = (
            json.dumps(f'{{"{syntax.id_key}": "') + " /[0-9]{1,4}/ " + json.dumps('", ') if syntax.id_key else '"{"'
        )
        head = f'"{syntax.name_key}": {json.dumps(tool.name)}, "{syntax.arguments_key}": '
        # A function takes no arguments but those that it lists, unless its schema says so.
        listed = "properties" in tool.parameters and not tool.parameters.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
        schema = {"type": "object", **({"additionalProperties": False} if listed else {}), **tool.parameters}
        arguments = Grammar.json(schema, strict=tool.strict)
        return f'{opening} {json.dumps(head)} {self.part(arguments)} "}}"'

    def _xml_call(self, tool: Tool) -> str:
        properties, required = tool.parameters.get("properties", {}), tool.parameters.get("required", [])
        if not isinstance(properties, dict) or not isinstance(required, list):
            raise GrammarError(
                f"the parameters of {tool.name} need an object of properties and a list of required ones"
            )
        elements = []
        for key, schema in properties.items():
            element = json.dumps(f"<parameter={key}>\n") + f' {self._xml_value(tool, key, schema)} "\\n"'
            elements.append(element if key in required else f"({element})?")
        return " ".join([json.dumps(f"<function={tool.name}>\n"), *elements, '"</function>"'])

    def _xml_value(self, tool: Tool, key: str, schema: object) -> str:
        closing = "\n</parameter>"
        rules: Schema = schema if isinstance(schema, dict) else {}
        if "string" not in json_types(rules):
            definitions = {name: tool.parameters[name] for name in ("$defs", "definitions") if name in tool.parameters}
            return f"{self.part(Grammar.json({**definitions, **rules}, strict=tool.strict))} {json.dumps(closing)}"
        if isinstance(choices := rules.get("enum"), list) and choices:
            return f"({' | '.join(json.dumps(f'{choice}{closing}') for choice in choices)})"
        if tool.strict and (unmet := _STRING_RULES & rules.keys()):
            raise GrammarError(f"this model writes strings bare, so {min(unmet)} cannot be enforced on {key}")
        return self.text_until(closing)

    def _rule(self, body: str, attributes: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name
