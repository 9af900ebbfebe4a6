"""The checks that depend on the model. They turn a request body into what the engine runs."""

from collections.abc import Sequence
from dataclasses import dataclass

from plait_router.api.errors import ApiError
from plait_router.api.schema import ChatBody, CompletionBody, GenerationBody
from plait_router.generation import Limits, Request
from plait_router.text.chat_template import ChatTemplateError
from plait_router.text.tokenizer import EncodingError, TextTooLong, Tokenizer

# What TGI's users and huggingface_hub send when they have a URL but no model name.
PLACEHOLDER_NAMES = ("tgi", "dummy")
# Logits divided by less could overflow, and the draw is as good as greedy.
MIN_TEMPERATURE = 1e-5
TOO_LONG = "context_length_exceeded"


@dataclass(frozen=True)
class ServedModel:
    name: str
    tokenizer: Tokenizer | None
    limits: Limits

    def check_name(self, name: str | None) -> None:
        if name is not None and name != self.name and name not in PLACEHOLDER_NAMES:
            message = f"{name!r} is not served here; this server has {self.name!r}"
            raise ApiError(message, "model", status=404, code="model_not_found")

    def request_for(self, body: ChatBody | CompletionBody) -> Request:
        self.check_name(body.model)
        stop = tuple(filter(None, body.stop))  # an empty string would match before the first character
        if stop:
            self._tokenizer_for("stop")
        try:
            prompt = self._tokenize(body)
        except (ChatTemplateError, EncodingError) as error:
            raise ApiError(str(error), body.prompt_field) from error
        except TextTooLong as error:
            raise self._too_long(f"more than {self.limits.max_input_tokens:,}", body.prompt_field) from error
        self._check_prompt(prompt, body.prompt_field)
        return Request(
            prompt=tuple(prompt),
            max_tokens=self._max_tokens(body, len(prompt)),
            temperature=body.temperature if body.temperature >= MIN_TEMPERATURE else 0.0,
            top_k=min(max(body.top_k, 0), self.limits.vocab_size),
            top_p=body.top_p,
            seed=None if body.seed is None else body.seed % 2**64,
            stop=stop,
            ignore_eos=body.ignore_eos,
        )

    def _tokenizer_for(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            message = "this model has no tokenizer, so it takes no text; send token ids to /v1/completions"
            raise ApiError(message, field)
        return self.tokenizer

    def _tokenize(self, body: ChatBody | CompletionBody) -> list[int]:
        limit = self.limits.max_input_tokens
        if isinstance(body, ChatBody):
            return self._tokenizer_for("messages").encode_chat([each.for_template() for each in body.messages], limit)
        if isinstance(body.prompt, list):
            return body.prompt
        # An empty text is an empty prompt, also where the tokenizer would add a BOS to it.
        return self._tokenizer_for("prompt").encode(body.prompt, limit=limit) if body.prompt else []

    def _check_prompt(self, prompt: Sequence[int], field: str) -> None:
        if not prompt:
            raise ApiError("the prompt is empty; it needs at least one token", field)
        if len(prompt) > self.limits.max_input_tokens:
            raise self._too_long(f"{len(prompt):,}", field)
        # Text needs this check too, since a tokenizer may have more tokens than its model.
        for token in (min(prompt), max(prompt)):
            if not 0 <= token < self.limits.vocab_size:
                last = self.limits.vocab_size - 1
                raise ApiError(f"token id {token} is outside the model's vocabulary, which is 0 to {last}", field)

    def _too_long(self, count: str, field: str) -> ApiError:
        limit = self.limits.max_input_tokens
        message = f"the prompt has {count} tokens but the limit is {limit:,}; shorten it or raise --max-input-tokens"
        return ApiError(message, field, code=TOO_LONG)

    def _max_tokens(self, body: GenerationBody, prompt_tokens: int) -> int:
        room = self.limits.max_total_tokens - prompt_tokens
        wanted = body.max_completion_tokens or body.max_tokens or room
        if wanted > room:
            message = (
                f"the prompt's {prompt_tokens:,} tokens and {wanted:,} new ones exceed the limit of "
                f"{self.limits.max_total_tokens:,}; ask for at most {room:,} or raise --max-total-tokens"
            )
            raise ApiError(
                message, "max_completion_tokens" if body.max_completion_tokens else "max_tokens", code=TOO_LONG
            )
        return wanted
