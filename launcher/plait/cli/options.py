"""The flags of `plait serve` and `plait router` that are about HTTP. Each has an environment variable."""

import ipaddress
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from plait.cli.flags import flag
from plait.cli.generation_config import check_generation_config, chosen_defaults
from plait.cli.vllm.syntax import json_object
from plait.errors import Fatal

if TYPE_CHECKING:
    from plait_router.validation.settings import ApiSettings

HostnameFlag = Annotated[
    str | None,
    typer.Option("--hostname", "--host", help="The address to listen on.  [env var: HOSTNAME; default: 127.0.0.1]"),
]


def choose_hostname(given: str | None) -> str:
    """Docker and some shells set HOSTNAME to the machine's name, so only an IP address counts."""
    try:
        return given or str(ipaddress.ip_address(os.environ.get("HOSTNAME", "")))
    except ValueError:
        return os.environ.get("DEFAULT_HOSTNAME") or "127.0.0.1"


@dataclass(frozen=True)
class HttpFlags:
    """What clients see."""

    hostname: HostnameFlag = None
    port: Annotated[int, flag("port", "The port to listen on; 0 takes a free one.", 0, 65535, ["-p"])] = 3000
    served_model_name: Annotated[
        list[str] | None, flag("served-model-name", "The name that clients use; repeat for more. Default: --model-id.")
    ] = None
    api_key: Annotated[str | None, flag("api-key", "POST requests must carry this as a bearer token.")] = None
    cors_allow_origin: Annotated[
        list[str] | None,
        flag("cors-allow-origin", "An origin that browsers may call from; repeat for more. Default: any."),
    ] = None
    payload_limit: Annotated[int, flag("payload-limit", "Bytes in a request's body.", 1)] = 8 * 2**20
    max_stop_sequences: Annotated[int, flag("max-stop-sequences", "Stop strings in a request.", 0)] = 256
    max_top_n_tokens: Annotated[int, flag("max-top-n-tokens", "Tokens listed with each log-probability.", 0)] = 20
    max_best_of: Annotated[int, flag("max-best-of", "Completions of one prompt: n or best_of.", 1)] = 128
    max_client_batch_size: Annotated[int, flag("max-client-batch-size", "Prompts in a request.", 1)] = 256
    disable_grammar_support: Annotated[
        bool, flag("disable-grammar-support", "Refuse structured output and forced tool calls.")
    ] = False
    graceful_termination_timeout: Annotated[
        int, flag("graceful-termination-timeout", "Seconds that open requests get after SIGTERM.", 0, also=["-g"])
    ] = 90
    client_timeout: Annotated[
        int, flag("client-timeout", "Seconds that a client may take to send its body, or go without reading.", 1, 10**6)
    ] = 60
    otlp_endpoint: Annotated[str | None, flag("otlp-endpoint", "Export traces to this gRPC collector.")] = None
    otlp_service_name: Annotated[str, flag("otlp-service-name", "The name in those traces.")] = "plait"
    keep_alive_timeout: Annotated[
        int, flag("keep-alive-timeout", "Seconds that an idle connection stays open.", 1, 10**6)
    ] = 120
    allow_control_tokens: Annotated[
        bool, flag("allow-control-tokens", "Let the text of a chat spell the model's control tokens.")
    ] = False
    validation_workers: Annotated[
        int,
        flag(
            "validation-workers", "Processes that check quick requests, and as many slow ones; 0 uses threads.", 0, 256
        ),
    ] = 2
    validation_timeout: Annotated[
        int, flag("validation-timeout", "Seconds for a request's parsing, template, tokenizing and grammar.", 1, 10**6)
    ] = 20
    cap_max_tokens: Annotated[
        bool, flag("cap-max-tokens", "Lower a max_tokens that does not fit the context, rather than refuse it.")
    ] = False
    disable_response_store: Annotated[
        bool, flag("disable-response-store", "Keep no reply of /v1/responses for previous_response_id and GET.")
    ] = False
    response_store_mb: Annotated[int, flag("response-store-mb", "MiB that kept responses may take.", 1)] = 256
    response_store_seconds: Annotated[int, flag("response-store-seconds", "How long a response is kept.", 1)] = 3600
    logprobs_mode: Annotated[
        Literal["raw_logprobs", "processed_logprobs"],
        flag("logprobs-mode", "raw is the model's own; processed is after masks, penalties, temperature and filters."),
    ] = "raw_logprobs"
    enable_prompt_embeds: Annotated[bool, flag("enable-prompt-embeds", "Take prompt_embeds on /v1/completions.")] = (
        False
    )
    extra_api_key: Annotated[
        list[str] | None, flag("extra-api-key", "Another key that is accepted, as while keys change; repeat for more.")
    ] = None
    generation_config: Annotated[
        str,
        flag("generation-config", "Sampling defaults: auto for the model's, none, or a folder with that file."),
    ] = "auto"
    override_generation_config: Annotated[
        str | None, flag("override-generation-config", "A JSON object of sampling defaults, on top of those.")
    ] = None
    default_chat_template_kwargs: Annotated[
        str | None, flag("default-chat-template-kwargs", "A JSON object of variables for the chat template.")
    ] = None
    sampling_seed: Annotated[
        int | None,
        flag("sampling-seed", "Requests without a seed get the same ones in every run.", 0, 2**64 - 1, ["--seed"]),
    ] = None
    disable_docs: Annotated[bool, flag("disable-docs", "Serve neither /docs nor the OpenAPI document.")] = False


def api_keys(flags: HttpFlags) -> list[str]:
    return [key.strip() for key in [flags.api_key, *(flags.extra_api_key or ())] if key is not None]


def check_http_flags(flags: HttpFlags) -> None:
    """What can be refused before the download."""
    if not all(api_keys(flags)):
        raise Fatal("--api-key is empty; leave it out to serve without a key")
    if flags.extra_api_key and flags.api_key is None:
        raise Fatal("--extra-api-key needs --api-key")
    if taken := _template_variables(flags).keys() & {"messages", "tools", "documents", "add_generation_prompt"}:
        raise Fatal(f"--default-chat-template-kwargs cannot set {min(taken)}, which comes from each request")
    check_generation_config(flags.generation_config, flags.override_generation_config)


def _template_variables(flags: HttpFlags) -> dict[str, Any]:
    return json_object("--default-chat-template-kwargs", flags.default_chat_template_kwargs or "{}")


def api_settings(flags: HttpFlags, model_id: str, model: Path) -> "ApiSettings":
    from plait_router.validation.settings import ApiSettings

    return ApiSettings(
        model_id=model_id,
        served_names=tuple(flags.served_model_name or ()),
        model_sha=model.name if re.fullmatch("[0-9a-f]{40}", model.name) else None,  # of a hub snapshot
        defaults=chosen_defaults(model, flags.generation_config, flags.override_generation_config),
        api_key=flags.api_key.strip() if flags.api_key else None,
        cors_origins=tuple(each.strip() for each in ",".join(flags.cors_allow_origin or ["*"]).split(",")),
        payload_limit=flags.payload_limit,
        client_seconds=flags.client_timeout,
        max_stop_sequences=flags.max_stop_sequences,
        max_top_n_tokens=flags.max_top_n_tokens,
        logprobs_mode=flags.logprobs_mode,
        prompt_embeds=flags.enable_prompt_embeds,
        max_best_of=flags.max_best_of,
        max_client_batch_size=flags.max_client_batch_size,
        grammars=not flags.disable_grammar_support,
        otlp_endpoint=flags.otlp_endpoint,
        otlp_service_name=flags.otlp_service_name,
        keep_alive_seconds=flags.keep_alive_timeout,
        allow_control_tokens=flags.allow_control_tokens,
        validation_workers=flags.validation_workers,
        validation_seconds=flags.validation_timeout,
        cap_max_tokens=flags.cap_max_tokens,
        response_store_bytes=0 if flags.disable_response_store else flags.response_store_mb * 2**20,
        response_store_seconds=flags.response_store_seconds,
        extra_api_keys=tuple(api_keys(flags)[1:]),
        template_variables=_template_variables(flags),
        seed=flags.sampling_seed,
        docs=not flags.disable_docs,
    )
