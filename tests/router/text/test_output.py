import random

import pytest

from plait_router.generation import Request
from plait_router.text.output import Output
from plait_router.text.tokenizer import Tokenizer
from router.text import toy_tokenizers as toys
from router.text.toy_tokenizers import BOS, EOS, TURN


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(toys.byte_level())


def run(tokenizer, tokens, *, take_now=lambda: True, **settings):
    """Push until the end. Returns the pieces of text taken, the ids and the finish reason."""
    request = Request(**{"prompt": (BOS,), "max_tokens": len(tokens)} | settings)
    output = Output(request, tokenizer, frozenset({EOS}))
    taken = []
    for token in tokens:
        if reason := output.push(token):
            break
        if take_now():
            taken.append(output.take())
    taken.append(output.take())
    return ["".join(token.text for token in each) for each in taken], [t.id for each in taken for t in each], reason


def ids_of(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def by_whole_decodes(backend, prompt, tokens, stop):
    """What `Output` must give, by decoding everything again after each token."""
    for count in range(1, len(tokens) + 1):
        text = backend.decode([*prompt, *tokens[:count]]).removeprefix(backend.decode(prompt))
        reason = "eos" if tokens[count - 1] == EOS else "length" if count == len(tokens) else None
        if matches := [text.index(string) for string in stop if string in text]:
            return text[: min(matches)], tokens[:count], "stop_string"
        if reason:
            return text, tokens[:count], reason
    raise AssertionError("the last token always ends the output")


@pytest.mark.parametrize("family", [toys.byte_level, toys.byte_fallback, toys.metaspace, toys.word_level])
def test_any_grouping_of_any_tokens_gives_the_whole_decode(family):
    backend = family()
    tokenizer, rng = Tokenizer(backend), random.Random(0)
    size = backend.get_vocab_size()
    # tokenizers spoils a whole run of fallback bytes for one bad byte, so those come as whole characters.
    lone = [token for token in range(size + 3) if not (backend.id_to_token(token) or "").startswith("<0x")]
    words = ["a", "b cd"] if family is toys.word_level else ["a", " b", "héllo", "🙂", "日本語", "\n", "1, 2"]
    words = [ids_of(tokenizer, word) for word in words]
    reasons = set()
    for _ in range(400):
        prompt = rng.choice([[BOS], [BOS, *words[0]], [*words[1], TURN]])
        tokens = [t for _ in range(rng.randint(1, 12)) for t in rng.choice([rng.choice(words), [rng.choice(lone)]])]
        tokens = [*(tokens or words[0]), *rng.choice([[], [EOS]])]
        text = backend.decode(tokens)
        cuts = [
            text[(start := rng.randint(0, len(text))) : start + rng.randint(1, 6)] for _ in range(rng.randint(0, 3))
        ]
        stop = tuple(cut + rng.choice(["", "never"]) for cut in cuts if cut and "\ufffd" not in cut)
        expected = by_whole_decodes(backend, prompt, tokens, stop)
        for take_now in (lambda: True, lambda: False, lambda: rng.random() < 0.4):
            pieces, ids, reason = run(tokenizer, tokens, take_now=take_now, prompt=tuple(prompt), stop=stop)
            assert ("".join(pieces), ids, reason) == expected
        reasons.add(reason)
    assert reasons == {"eos", "length", "stop_string"}


def test_eos_counts_as_a_token_but_has_no_text_even_when_it_is_not_special(tokenizer):
    hello, world = ids_of(tokenizer, "Hello world")
    output = Output(Request(prompt=(BOS,), max_tokens=2), tokenizer, frozenset({world}))
    assert [output.push(hello), output.push(world)] == [None, "eos"]
    assert [token[:2] for token in output.take()] == [(hello, "Hello"), (world, "")]


def test_ignore_eos_runs_to_the_limit(tokenizer):
    tokens = ids_of(tokenizer, "Hello</s> world")
    assert run(tokenizer, tokens, ignore_eos=True) == (["Hello", "", " world"], tokens, "length")


def test_the_stop_string_that_starts_first_wins(tokenizer):
    pieces, _, reason = run(tokenizer, ids_of(tokenizer, "Tuesday, Wednesday"), stop=("dn", "ednes"))
    assert ("".join(pieces), reason) == ("Tuesday, W", "stop_string")


def test_a_held_beginning_is_released_as_soon_as_it_cannot_be_a_stop(tokenizer):
    pieces, _, _ = run(tokenizer, ids_of(tokenizer, "4, 5, 7, 2"), stop=("5, 6",))
    assert pieces == ["4", ",", " ", "", "5, 7", ",", " 2"]


def test_a_stop_string_does_not_reach_back_into_the_prompt(tokenizer):
    prompt = tuple(ids_of(tokenizer, "Hello"))
    assert run(tokenizer, ids_of(tokenizer, " world"), prompt=prompt, stop=("o w",))[0] == [" world"]


def test_a_split_character_is_held_until_whole_and_replaced_if_cut_off():
    tokenizer = Tokenizer(toys.byte_fallback())
    four_bytes = ids_of(tokenizer, "🙂")[1:]
    assert run(tokenizer, four_bytes + four_bytes[:2])[0] == ["", "", "", "🙂", "", "\ufffd"]


def test_a_leading_space_is_kept_after_a_prompt_and_dropped_at_the_start():
    tokenizer = Tokenizer(toys.byte_fallback())
    word = ids_of(tokenizer, "a")
    assert run(tokenizer, word, prompt=(*word, TURN))[0] == [" a"]
    assert run(tokenizer, word, prompt=(BOS,))[0] == ["a"]


@pytest.mark.parametrize("name", ["▁a", "<0xF0>", "<turn>"])
def test_the_work_for_a_token_does_not_grow_with_the_context(name):
    class Watched:
        def __getattr__(self, attribute):
            return getattr(backend, attribute)

        def decode(self, ids):
            assert len(ids) <= 2
            return backend.decode(ids)

    backend = toys.byte_fallback()
    tokens = [backend.token_to_id(name)] * 500
    pieces, _, _ = run(Tokenizer(Watched()), tokens, prompt=tuple(tokens), stop=(" a a b",))
    assert max(map(len, pieces)) <= len(" a a b")


def test_without_a_tokenizer_there_are_ids_and_no_text():
    assert run(None, [7, 8, EOS, 9]) == (["", "", ""], [7, 8, EOS], "eos")
    assert run(None, [7, 8]) == (["", ""], [7, 8], "length")
