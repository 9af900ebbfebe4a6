"""Turns the bodies of the OpenAI routes into what the engine runs."""

from dataclasses import replace

from plait_router.api.openai.chat_reply import ChatReply
from plait_router.api.openai.completion_reply import CompletionReply
from plait_router.api.openai.schema import Chat, ChatBody, CompletionBody, Prompt
from plait_router.api.reply import Job
from plait_router.chat.prompt import ChatPrompt, render_prompt, with_default_variables
from plait_router.chat.requests import chat_requests
from plait_router.generation import Request
from plait_router.text.tokenizer import Tokenizer
from plait_router.validation.errors import ApiError
from plait_router.validation.fields import Fields
from plait_router.validation.requests import check_counts, for_prompt, shared_settings, tokens_to_keep
from plait_router.validation.served_model import ServedModel, at_most

_FILL_IN_MARKERS = ("<|fim_{}|>", "<fim_{}>")  # Granite 4's and Granite 3's


def completion_job(model: ServedModel, fields: Fields) -> Job:
    body = CompletionBody.parse(fields)
    name = model.name_for(body.model)
    check_counts(model, body)
    prompts = len(body.prompt_embeds) + len(body.prompt)
    blamed = "prompt_embeds" if body.prompt_embeds else "prompt"
    at_most(prompts, model.settings.max_client_batch_size, blamed, "--max-client-batch-size", "prompts")
    at_most(body.best_of or 0, model.settings.max_best_of, "best_of", "--max-best-of")
    top = model.top(body.logprobs, "logprobs")
    wanted = body.wanted()
    best_of = body.best_of or body.n
    if best_of < body.n or (best_of > body.n and body.stream):
        raise ApiError("it must be at least n, and in a stream equal to it", "best_of")
    if body.suffix and body.echo:
        raise ApiError("it cannot be combined with echo", "suffix")
    if body.logprob_token_ids and top is None:
        raise ApiError("it needs logprobs, which may be 0", "logprob_token_ids")

    settings = shared_settings(model, body, wanted, may_only_read=body.echo)
    tops = [each for each in (settings.prompt_logprobs, top if body.echo else None) if each is not None]
    settings = replace(
        settings, logprobs=top or 0 if best_of > body.n else top, prompt_logprobs=max(tops, default=None)
    )
    keep = tokens_to_keep(model, body)
    requests = _embedded_requests(model, body, settings, keep) if body.prompt_embeds else []
    for index, source in enumerate(body.prompt):
        field = f"prompt[{index}]" if len(body.prompt) > 1 else "prompt"
        source = _fill_in(model, source, body.suffix) if body.suffix else source
        prompt = model.prompt(source, field, add_special_tokens=body.add_special_tokens, keep=keep)
        requests.append(for_prompt(model, body, settings, prompt))
    choices = model.choices(requests, best_of, "best_of" if body.best_of else "n")
    return Job(choices, CompletionReply(body, name, choices, model.tokenizer), wanted)


def _embedded_requests(model: ServedModel, body: CompletionBody, settings: Request, keep: int | None) -> list[Request]:
    if not model.settings.prompt_embeds:
        message = "this server runs without --enable-prompt-embeds"
        raise ApiError(message, "prompt_embeds", code="unsupported_parameter")
    from plait_router.validation.embeddings import embedded_prompts  # only this needs numpy

    return [
        for_prompt(model, body, replace(settings, embeddings=embeddings), placeholders)
        for placeholders, embeddings in embedded_prompts(model, body.prompt_embeds, keep)
    ]


def _fill_in(model: ServedModel, prefix: Prompt, suffix: str) -> str:
    tokenizer = model.tokenizer_for("suffix")
    if not isinstance(prefix, str):
        raise ApiError("it needs a prompt that is text", "suffix")
    for pattern in _FILL_IN_MARKERS:
        before, after, middle = markers = [pattern.format(part) for part in ("prefix", "suffix", "middle")]
        if all(tokenizer.token_id(marker) is not None for marker in markers):
            return before + prefix + after + suffix + middle
    raise ApiError("this model has no tokens for filling in the middle", "suffix", code="unsupported_parameter")


def chat_job(model: ServedModel, fields: Fields) -> Job:
    body = ChatBody.parse(fields)
    name = model.name_for(body.model)
    tokenizer = model.tokenizer_for("messages")
    for field in "top_logprobs", "logprob_token_ids":
        if getattr(body, field) and not body.logprobs:
            raise ApiError("it needs logprobs to be true", field)
    check_counts(model, body)
    top = model.top(body.top_logprobs, "top_logprobs")
    chat = chat_requests(model, body.conversation(body.wanted()), body, logprobs=top if body.logprobs else None)
    reply = ChatReply(body, name, chat.requests, tokenizer, chat.expected)
    return Job(chat.requests, reply, chat.wanted, chat.expected)


def render_chat(
    chat: Chat, tokenizer: Tokenizer, allow_control_tokens: bool = False, default_variables: Fields | None = None
) -> ChatPrompt:
    """The prompt alone. It mentions the answer's format only beside tools."""
    conversation = chat.conversation(chat.wanted() if chat.tools else None)
    return render_prompt(with_default_variables(conversation, default_variables or {}), tokenizer, allow_control_tokens)
