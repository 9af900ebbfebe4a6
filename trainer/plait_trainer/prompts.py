"""Where prompts come from: the model itself, or the user's file."""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from plait_router.text.chat_template import ChatTemplateError
from plait_router.text.tokenizer import Tokenizer
from plait_trainer.errors import TrainError
from plait_trainer.openings import draw_opening

MAX_HELD_OUT = 32
_MARK = "\ue000"  # stands for the user's words in a rendered template
_WHOLE_SENTENCES = re.compile(r".*[.?!\u3002\uff1f][\"']?(?=\s|$)", re.DOTALL)


@dataclass(frozen=True)
class Prompt:
    tokens: tuple[int, ...]
    start: int  # the tokens before it are only context


@dataclass(frozen=True)
class Beginning:
    """Of a prompt that the model must write to its end. `finish` takes its tokens, and if they were cut off."""

    tokens: tuple[int, ...]
    finish: Callable[[list[int], bool], Prompt | None]


class Prompts(Protocol):
    source: str  # tells one set of prompts from another
    spare: int  # how many of them may be held out

    def draw(self) -> Prompt | Beginning: ...


class OwnPrompts:
    """Given a chat template up to the user's first words, a chat model writes the rest of the user's turn.

    The method is Magpie (arXiv 2406.08464). A model without a template just goes on from the first words.
    """

    source, spare = "the model", MAX_HELD_OUT

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._before = tokenizer, ""
        if tokenizer.template:
            self._before, found, _ = tokenizer.template.render([{"role": "user", "content": _MARK}]).partition(_MARK)
            if not found:
                raise TrainError("the chat template leaves out the user's words, so the model cannot write prompts")

    def draw(self) -> Prompt | Beginning:
        tokenizer, (opening, tools) = self._tokenizer, draw_opening()
        if tokenizer.template is None:
            return Prompt(tuple(tokenizer.encode(opening or random.choice("AIT"))), 0)

        def finish(written: list[int], cut_off: bool) -> Prompt | None:
            text = (opening + tokenizer.decode(written)).strip()
            if cut_off and (whole_sentences := _WHOLE_SENTENCES.match(text)):
                text = whole_sentences[0]
            try:
                tokens = tokenizer.encode_chat([{"role": "user", "content": text}], tools=tools)
            except ChatTemplateError:
                return None
            return Prompt(tuple(tokens), max(0, len(tokens) - len(written))) if text else None

        return Beginning(tuple(tokenizer.encode(self._before + opening, add_special_tokens=False)), finish)
