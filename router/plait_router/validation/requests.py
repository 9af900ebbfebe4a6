"""Checks sampling settings against the model, and makes the engine's requests from them."""

from dataclasses import replace
from typing import TypeVar

from plait_router.generation import Request
from plait_router.restrictions import mask_of
from plait_router.validation.errors import ApiError
from plait_router.validation.formats import Wanted
from plait_router.validation.sampling_fields import Sampling, usable_temperature
from plait_router.validation.served_model import ServedModel, at_most, blaming

T = TypeVar("T")


def check_counts(model: ServedModel, sampling: Sampling) -> None:
    """The limits that need no template, tokenizer or grammar, and so come before them."""
    at_most(sampling.n, model.settings.max_best_of, "n", "--max-best-of")
    model.stops(sampling.stop, "stop")
    model.top(sampling.prompt_logprobs, "prompt_logprobs")
    model.top(len(sampling.logprob_token_ids), "logprob_token_ids")
    tokens_to_keep(model, sampling)


def shared_settings(model: ServedModel, sampling: Sampling, wanted: Wanted | None, *, may_only_read: bool) -> Request:
    """A request that still lacks its prompt and its length."""
    field, limit = _token_limit(sampling)
    if limit == 0 and not may_only_read and sampling.prompt_logprobs is None:
        raise ApiError("it must be at least 1, unless echo or prompt_logprobs asks for the prompt alone", field)
    if limit == 0 and sampling.logprob_token_ids:
        raise ApiError(f"it scores generated tokens, and {field} is 0", "logprob_token_ids")
    for name in "ignore_eos", "allowed_token_ids", "bad_words":
        if wanted and getattr(sampling, name):
            raise ApiError(f"it cannot be combined with {wanted.field}", name)
    model.check_tokens(sampling.stop_token_ids, "stop_token_ids")
    model.check_tokens(sampling.allowed_token_ids or (), "allowed_token_ids")
    model.check_tokens(sampling.logprob_token_ids, "logprob_token_ids")
    defaults = model.settings.defaults
    request = Request(
        prompt=(),
        max_tokens=0,
        temperature=usable_temperature(_first(sampling.temperature, defaults.temperature)),
        top_k=min(max(_first(sampling.top_k, defaults.top_k), 0), model.limits.vocab_size),
        top_p=_first(sampling.top_p, defaults.top_p),
        seed=sampling.seed,
        stop=model.stops(sampling.stop, "stop"),
        ignore_eos=sampling.ignore_eos,
        min_p=_first(sampling.min_p, defaults.min_p),
        typical_p=sampling.typical_p,
        repetition_penalty=_first(sampling.repetition_penalty, defaults.repetition_penalty),
        frequency_penalty=sampling.frequency_penalty,
        presence_penalty=sampling.presence_penalty,
        logit_bias=_logit_bias(model, sampling.logit_bias),
        min_tokens=sampling.min_tokens,
        allowed=mask_of(sampling.allowed_token_ids or ()),
        bad_words=_bad_words(model, sampling.bad_words),
        stop_token_ids=frozenset(sampling.stop_token_ids),
        include_stop=sampling.include_stop_str_in_output,
        skip_special_tokens=sampling.skip_special_tokens,
        logprob_token_ids=tuple(sampling.logprob_token_ids),
        logprobs_as_sampled=(sampling.logprobs_mode or model.settings.logprobs_mode) == "processed_logprobs",
        prompt_logprobs=model.top(sampling.prompt_logprobs, "prompt_logprobs"),
        priority=sampling.priority,
        adapter=model.adapter(sampling.model),
        adapter_name=model.adapter_name(sampling.model),
        cache_salt=sampling.cache_salt or "",
    )
    _check_some_token_is_left(model, sampling, request)
    return request


def for_prompt(
    model: ServedModel, sampling: Sampling, settings: Request, prompt: tuple[int, ...], *, cap: bool = False
) -> Request:
    """With `cap`, a token limit that does not fit is lowered rather than refused."""
    field, limit = _token_limit(sampling)
    room = model.limits.max_total_tokens - len(prompt)
    if limit is None:
        limit = min(room, max(model.settings.defaults.max_new_tokens or room, sampling.min_tokens))
    elif cap or model.settings.cap_max_tokens:
        limit = min(room, limit)
    model.check_room(len(prompt), limit, field)
    if sampling.min_tokens > limit:
        raise ApiError(f"it is {sampling.min_tokens:,}, but at most {limit:,} tokens can be generated", "min_tokens")
    return replace(settings, prompt=prompt, max_tokens=limit)


def tokens_to_keep(model: ServedModel, sampling: Sampling) -> int | None:
    """-1 keeps as much of the prompt as leaves room for the answer."""
    keep = sampling.truncate_prompt_tokens
    limits = model.limits
    field = "truncate_prompt_tokens"
    if keep == 0:
        raise ApiError("it must be at least 1, or -1 for as many as fit", field)
    if keep == -1:
        return max(1, min(limits.max_input_tokens, limits.max_total_tokens - (_token_limit(sampling)[1] or 1)))
    model.check_kept(keep or 0, field)
    return keep


def _token_limit(sampling: Sampling) -> tuple[str, int | None]:
    if sampling.max_completion_tokens is not None:
        return "max_completion_tokens", sampling.max_completion_tokens
    return "max_tokens", sampling.max_tokens


def _first(chosen: T | None, default: T) -> T:
    return default if chosen is None else chosen


def _logit_bias(model: ServedModel, bias: dict[str, float]) -> dict[int, float]:
    for key in bias:
        if not (key.isascii() and key.isdigit() and len(key) < 10):
            raise ApiError(f"the key {key[:20]!r} is not a token id", "logit_bias")
    model.check_tokens([int(key) for key in bias], "logit_bias")
    return {int(key): value for key, value in bias.items() if value}


def _bad_words(model: ServedModel, words: list[str]) -> tuple[tuple[int, ...], ...]:
    """Each word has other tokens after a space than at the start of a line."""
    with blaming("bad_words"):
        forms = (
            form
            for word in words
            for form in (word.lstrip() or word, " " + word.lstrip())
            if form != " " or word == " "
        )
        spelled = {tuple(model.tokenizer_for("bad_words").encode(form, add_special_tokens=False)) for form in forms}
    return tuple(word for word in sorted(spelled) if word and max(word) < model.limits.vocab_size)


def _check_some_token_is_left(model: ServedModel, sampling: Sampling, request: Request) -> None:
    at_risk = {word[-1] for word in request.bad_words}
    if request.min_tokens:
        at_risk |= request.stop_token_ids | (frozenset() if request.ignore_eos else model.eos_token_ids)
    if all(token in at_risk for token in sampling.allowed_token_ids or range(model.limits.vocab_size)):
        field = next(name for name in ("allowed_token_ids", "bad_words", "min_tokens") if getattr(sampling, name))
        raise ApiError("with bad_words and min_tokens, it may leave no token to choose", field)
