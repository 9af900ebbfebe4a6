"""What clients ask for, as llguidance's grammars."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from plait_router.structured.matcher import GrammarError

Schema = Mapping[str, Any]

# Enough for indented JSON. Without a bound, a greedy model that wants to write prose writes whitespace for ever.
_WHITESPACE = r" |\r?\n[ \t]{0,40}"
_RULE = re.compile(r"^[ \t]*[^\s:|#\"/][^\n:]*:", re.MULTILINE)
MAX_RULES = 1000  # compiling can take the square of their number, and cannot be stopped


@dataclass(frozen=True)
class Grammar:
    source: str | Schema  # Lark, or a JSON schema
    parts: Mapping[str, "Grammar"] = field(default_factory=dict)  # which the Lark names as @part; they have none

    @classmethod
    def json(cls, schema: Schema, *, strict: bool = True) -> Self:
        """Unless `strict`, keywords that cannot be enforced are passed over rather than refused."""
        options = {"whitespace_pattern": _WHITESPACE, "lenient": not strict, "coerce_one_of": not strict}
        return cls({**schema, "x-guidance": options})

    @classmethod
    def regex(cls, pattern: str) -> Self:
        r"""As in a schema's patterns, \d is an ASCII digit."""
        return cls(f"start: /{regex_to_lark(pattern, 'd')}/" if pattern else 'start: ""')

    @classmethod
    def choice(cls, texts: Sequence[str]) -> Self:
        return cls(f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, texts))}")

    @classmethod
    def ebnf(cls, text: str) -> Self:
        """From Lark or GBNF."""
        if "%llguidance" in text:
            raise GrammarError("%llguidance options are not supported")
        if (rules := len(_RULE.findall(text))) > MAX_RULES:
            raise GrammarError(f"it has {rules:,} rules but the limit is {MAX_RULES:,}")
        try:
            return cls(any_to_lark(text))
        except Exception as error:  # the converter raises nothing narrower
            raise GrammarError(f"it is neither Lark nor GBNF: {str(error)[:200]}") from None

    def serialize(self) -> str:
        named = {"main": self, **self.parts}
        kinds = {
            name: "lark_grammar" if isinstance(each.source, str) else "json_schema" for name, each in named.items()
        }
        return json.dumps({"grammars": [{"name": name, kinds[name]: each.source} for name, each in named.items()]})
