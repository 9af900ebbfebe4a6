"""Synthetic prompts.

They are drawn afresh in every run, whatever the seed: a server that saw them before would answer from its prefix cache.
"""

import random
from typing import Any

# The prompt's part of a request body: {"messages": [...]} for a chat, or {"prompt": [token ids]} for a completion.
Prompt = dict[str, Any]

# Short, common words, which most tokenizers keep as one token each.
_FILLER = "air bank book car city door field fire food game land light line map name paper road room star table tree"
_SUBJECTS = "bridges clocks coffee glass maps mining money printing radio sailing theatre writing"


def user_turn(text: str) -> Prompt:
    return {"messages": [{"role": "user", "content": text}]}


def text_prompt(words: int) -> Prompt:
    """A nonce, `words` words of filler, and a request for a long answer in ordinary prose."""
    nonce = random.randrange(10**8, 10**9)
    filler = random.choices(_FILLER.split(), k=words)
    subject = random.choice(_SUBJECTS.split())
    return user_turn(" ".join([str(nonce), *filler]) + f"\nIgnore that. Write a long essay on the story of {subject}.")


def token_prompt(length: int, vocab_size: int) -> Prompt:
    return {"prompt": random.choices(range(vocab_size), k=length)}


def words_for(target_tokens: int, bare_tokens: int, tokens_per_word: float) -> int:
    """How much filler brings a text prompt to `target_tokens`, when it has `bare_tokens` with none."""
    return max(0, round((target_tokens - bare_tokens) / tokens_per_word))
