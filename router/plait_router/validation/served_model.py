"""The checks that depend on the model and on the server's limits, whichever route a request came by."""

import copy
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Self

from plait_router.generation import Generator, Request
from plait_router.structured.compiler import Compiler
from plait_router.structured.matcher import GrammarError, Matcher
from plait_router.text.chat_template import ChatTemplateError
from plait_router.text.tokenizer import EncodingError, TextTooLong, Tokenizer
from plait_router.validation.errors import ApiError
from plait_router.validation.formats import Wanted
from plait_router.validation.settings import ApiSettings

# What TGI's users and huggingface_hub send when they have a URL but no model name.
PLACEHOLDER_NAMES = ("tgi", "dummy")
TOO_LONG = "context_length_exceeded"
_TOO_LONG_WORDS = "the prompt is too long"  # LangChain knows an overflow by these words
_MAX_PROMPT_SCORES = 2**21  # in a reply, which is built in memory
MAX_OUTPUT_SCORES = 2**19  # likewise, over several completions; the context bounds those of one


class ServedModel:
    def __init__(
        self,
        generator: Generator,
        tokenizer: Tokenizer | None,
        settings: ApiSettings,
        adapters: Mapping[str, int] | None = None,
    ) -> None:
        """`adapters` has the number of each name, and may change. By default they are those of the settings."""
        first_adapters = {name: number for number, name in enumerate(settings.adapters, start=1)}
        self.adapters = first_adapters if adapters is None else adapters
        self.tokenizer = tokenizer
        self.settings = settings
        self.limits = generator.limits
        self.eos_token_ids = generator.eos_token_ids
        self._compiler = None
        if tokenizer and settings.grammars:
            self._compiler = Compiler(tokenizer, self.limits.vocab_size, self.eos_token_ids)

    def with_adapters(self, adapters: Mapping[str, int]) -> Self:
        model = copy.copy(self)
        model.adapters = adapters
        return model

    def name_for(self, name: str | None) -> str:
        """The name that a reply gives."""
        names = *self.settings.names, *self.adapters
        if name is not None and name not in names and name not in PLACEHOLDER_NAMES:
            message = f"{name!r} is not served here; this server has {', '.join(map(repr, names))}"
            raise ApiError(message, "model", status=404, code="model_not_found")
        return name if name in names else names[0]

    def adapter(self, name: str | None) -> int:
        """Its number, or 0 for any other name."""
        return self.adapters.get(name or "", 0)

    def adapter_name(self, name: str | None) -> str:
        """Empty for any other name."""
        return name if name and name in self.adapters else ""

    def tokenizer_for(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            message = "this model has no tokenizer, so it takes no text; send token ids to /v1/completions"
            raise ApiError(message, field)
        return self.tokenizer

    def prompt(
        self, source: str | Sequence[int], field: str, *, add_special_tokens: bool = True, keep: int | None = None
    ) -> tuple[int, ...]:
        """The tokens of a prompt that the model can take, or the last `keep` of them."""
        limit = self.limits.max_input_tokens
        if not isinstance(source, str):
            tokens = source[-keep:] if keep else source
        elif not source:  # also where the tokenizer would add a BOS to it
            tokens = []
        else:
            with self.encoding(field, limit):
                tokenizer = self.tokenizer_for(field)
                if keep:
                    tokens = tokenizer.encode_end(source, add_special_tokens, keep)
                else:
                    tokens = tokenizer.encode(source, add_special_tokens, limit)
        self.check_length(len(tokens), field)
        self.check_tokens(tokens, field)  # text needs this too, since a tokenizer may have more tokens than its model
        return tuple(tokens)

    def check_length(self, tokens: int, field: str) -> None:
        if not tokens:
            raise ApiError("the prompt is empty; it needs at least one token", field)
        if tokens > self.limits.max_input_tokens:
            raise _too_long(f"{tokens:,}", self.limits.max_input_tokens, field, self.limits.or_raise_input(tokens))

    def encoding(self, field: str, limit: int) -> AbstractContextManager[None]:
        """`blaming`, around a tokenizer that gives up after `limit` tokens."""
        return blaming(field, limit, self.limits.or_raise_input(limit + 1))

    def check_kept(self, tokens: int, field: str) -> None:
        """The length to which a request wants its prompt cut."""
        limit = self.limits.max_input_tokens
        if tokens > limit:
            advice = f"ask for fewer{self.limits.or_raise_input(tokens)}"
            raise ApiError(f"{tokens:,} is over the limit of {limit:,}; {advice}", field)

    def check_tokens(self, tokens: Sequence[int], field: str) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.limits.vocab_size:
                last = self.limits.vocab_size - 1
                raise ApiError(f"token id {token} is outside the model's vocabulary, which is 0 to {last}", field)

    def check_room(self, prompt_tokens: int, wanted: int, field: str) -> None:
        total = self.limits.max_total_tokens
        if wanted <= (room := total - prompt_tokens):
            return
        cause = f"the prompt's {prompt_tokens:,} tokens and {wanted:,} new ones exceed the limit of {total:,}"
        # Clients answer an overflow by shortening the prompt, which is no use if the new tokens alone do not fit.
        code = TOO_LONG if wanted < total else "max_tokens_too_large"
        advice = f"ask for at most {room:,}{self.limits.or_raise_total()}"
        raise ApiError(f"it is too large: {cause}; {advice}", field, code=code)

    def stops(self, stops: Sequence[str], field: str) -> tuple[str, ...]:
        at_most(len(stops), self.settings.max_stop_sequences, field, "--max-stop-sequences")
        if any(stops):
            self.tokenizer_for(field)
        return tuple(filter(None, stops))  # an empty string would match before the first character

    def top(self, count: int | None, field: str) -> int | None:
        at_most(count or 0, self.settings.max_top_n_tokens, field, "--max-top-n-tokens")
        return count

    def choices(self, requests: Sequence[Request], count: int, field: str) -> list[Request]:
        """Each request `count` times. A seed gives the first choice what it gives alone, and the others their own."""
        at_most(count, self.settings.max_best_of, field, "--max-best-of")
        most = max(self.settings.max_client_batch_size, self.settings.max_best_of)
        at_most(count * len(requests), most, field, "--max-client-batch-size", "completions over all prompts")
        scores = sum(
            len(each.prompt) * (each.prompt_logprobs + 1) for each in requests if each.prompt_logprobs is not None
        )
        if scores * count > _MAX_PROMPT_SCORES:
            message = (
                f"{scores * count:,} log-probabilities of prompts are wanted but the limit is {_MAX_PROMPT_SCORES:,}"
            )
            raise ApiError(f"{message}; send fewer prompts or list fewer top tokens", "prompt")
        return [replace(each, seed=_seed_of(each.seed, choice)) for each in requests for choice in range(count)]

    def special_token(self, marker: str) -> int | None:
        """The id of a marker that a grammar cannot spell."""
        token = self.tokenizer.token_id(marker) if self.tokenizer else None
        return token if token is not None and self._compiler and self._compiler.is_special(token) else None

    async def compile(self, wanted: Wanted, seconds: float = 0.0) -> Matcher:
        """`seconds` is what `time_compiling` gave in a worker."""
        with blaming(wanted.field):
            return await self._compiler_for(wanted.field).compile(wanted.grammar, seconds)

    def time_compiling(self, wanted: Wanted) -> float:
        with blaming(wanted.field):
            return self._compiler_for(wanted.field).time(wanted.grammar)

    def _compiler_for(self, field: str) -> Compiler:
        self.tokenizer_for(field)
        if self._compiler is None:
            message = "it needs a grammar, and this server runs with --disable-grammar-support"
            raise ApiError(message, field, code="unsupported_parameter")
        return self._compiler


def check_output_scores(requests: Sequence[Request], tokens: int) -> None:
    """Refuse to hold the log-probabilities of this many tokens for a reply that is not streamed."""
    top = len(requests[0].logprob_token_ids) or requests[0].logprobs
    if top is not None and len(requests) > 1 and tokens * (top + 1) > MAX_OUTPUT_SCORES:
        cause = (
            f"the {len(requests):,} completions have over {MAX_OUTPUT_SCORES:,} log-probabilities, the limit of a reply"
        )
        advice = "stream it, or ask for fewer completions, tokens or top tokens"
        raise ApiError(f"{cause}; {advice}", code="reply_too_large")


def at_most(count: int, limit: int, field: str, flag: str, what: str = "") -> None:
    if count > limit:
        subject = f"{count:,} {what}".strip()
        raise ApiError(f"{subject} is over the limit of {limit:,}; ask for fewer or raise {flag}", field)


@contextmanager
def blaming(field: str, token_limit: int = 0, or_raise: str = "") -> Iterator[None]:
    """Report what templates, tokenizers and grammars object to as a fault of this field."""
    try:
        yield
    except ChatTemplateError as error:
        raise ApiError(str(error), field, code="template_error") from error
    except GrammarError as error:
        raise ApiError(str(error), field, code="invalid_grammar") from error
    except EncodingError as error:
        raise ApiError(str(error), field) from error
    except TextTooLong as error:
        raise _too_long(f"more than {token_limit:,}", token_limit, field, or_raise) from error


def _too_long(count: str, limit: int, field: str, or_raise: str) -> ApiError:
    cause = f"{_TOO_LONG_WORDS}: it has {count} tokens but the limit is {limit:,}"
    return ApiError(f"{cause}; shorten it{or_raise}", field, code=TOO_LONG)


def _seed_of(seed: int | None, choice: int) -> int | None:
    if seed is None:
        return None
    seed %= 2**64
    return int.from_bytes(hashlib.sha256(f"{seed},{choice}".encode()).digest()[:8]) if choice else seed
