"""Turns the bodies of TGI's routes into what the engine runs."""

from plait_router.api.reply import Job
from plait_router.api.tgi.reply import TgiReply
from plait_router.api.tgi.schema import GenerateBody, Parameters, RootBody
from plait_router.generation import Request
from plait_router.validation.errors import ApiError
from plait_router.validation.fields import Fields
from plait_router.validation.sampling_fields import usable_temperature
from plait_router.validation.served_model import ServedModel, at_most

_CHECKED_NEW_TOKENS = 1024  # TGI accepts any larger max_new_tokens if this many fit


def root_job(model: ServedModel, fields: Fields) -> Job:
    body = RootBody.parse(fields)
    return _job(model, body, streamed=body.stream, at_root=True)


def generate_job(model: ServedModel, fields: Fields) -> Job:
    return _job(model, GenerateBody.parse(fields), streamed=False)


def stream_job(model: ServedModel, fields: Fields) -> Job:
    return _job(model, GenerateBody.parse(fields), streamed=True)


def _job(model: ServedModel, body: GenerateBody, *, streamed: bool, at_root: bool = False) -> Job:
    given = body.parameters
    tokenizer = model.tokenizer_for("inputs")
    temperature = usable_temperature(1.0 if given.temperature is None else given.temperature) if given.samples else 0.0
    _refuse_conflicts(given, streamed, temperature)
    if given.adapter_id and given.adapter_id not in (known := (*model.adapters, *model.settings.names)):
        raise ApiError(
            f"{given.adapter_id!r} is not served here; this server has {', '.join(map(repr, known))}",
            "parameters.adapter_id",
        )
    model.check_kept(given.truncate or 0, "parameters.truncate")
    at_most(given.best_of, model.settings.max_best_of, "parameters.best_of", "--max-best-of")
    stops = model.stops(given.stop, "parameters.stop")
    top = model.top(given.top_n_tokens, "parameters.top_n_tokens")
    prompt = model.prompt(body.inputs, "inputs", add_special_tokens=body.add_special_tokens, keep=given.truncate)
    model.check_room(len(prompt), min(given.max_new_tokens or 1, _CHECKED_NEW_TOKENS), "parameters.max_new_tokens")
    room = model.limits.max_total_tokens - len(prompt)
    scored = streamed or given.details or given.decoder_input_details or given.best_of > 1
    request = Request(
        prompt=prompt,
        max_tokens=min(given.max_new_tokens or room, room),
        temperature=temperature,
        top_k=min(given.top_k or 0, model.limits.vocab_size),
        top_p=1.0 if given.top_p is None else given.top_p,
        seed=given.seed,
        stop=stops,
        typical_p=1.0 if given.typical_p is None else given.typical_p,
        repetition_penalty=given.repetition_penalty,
        frequency_penalty=given.frequency_penalty,
        include_stop=True,
        cache_salt=given.cache_salt,
        adapter=model.adapter(given.adapter_id),
        adapter_name=model.adapter_name(given.adapter_id),
        logprobs=top if scored else None,
        logprobs_as_sampled=True,
        prompt_logprobs=0 if given.decoder_input_details else None,
    )
    reply = TgiReply(body, request, tokenizer, model.settings.compute_type, streamed=streamed, at_root=at_root)
    wanted = given.grammar.wanted("parameters.grammar") if given.grammar else None
    return Job(model.choices([request], given.best_of, "parameters.best_of"), reply, wanted)


def _refuse_conflicts(given: Parameters, streamed: bool, temperature: float) -> None:
    conflicts = [
        ("watermark", given.watermark, "not supported; leave it out"),
        ("best_of", given.best_of > 1 and temperature == 0, "above 1, it needs sampling"),
        ("best_of", given.best_of > 1 and streamed, "above 1, it is not available in a stream"),
        ("decoder_input_details", given.decoder_input_details and streamed, "it is not available in a stream"),
    ]
    for name, found, problem in conflicts:
        if found:
            raise ApiError(problem, f"parameters.{name}")
