"""The flags of `plait serve`. Each has an environment variable of the same name, as in TGI."""

import ipaddress
import logging
import os
import re
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal

import typer

from plait.errors import Fatal
from plait.flags import DeviceFlag, DtypeFlag, KernelsFlag, RevisionFlag, flag, with_environment
from plait.logs import start_log
from plait.tgi_flags import check_foreign
from plait_server.settings import ShardSettings

log = logging.getLogger(__name__)

MAX_DRAFT_SIZE = 16


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"plait {version('plait')}")
        raise typer.Exit


def serve(
    context: typer.Context,
    model_id: Annotated[
        str, flag("model-id", "A hub id or a folder: of a model, or of a draft that names its model.", also=["--model"])
    ],
    revision: RevisionFlag = None,
    hostname: Annotated[
        str | None,
        typer.Option("--hostname", "--host", help="The address to listen on.  [env var: HOSTNAME; default: 127.0.0.1]"),
    ] = None,
    port: Annotated[int, flag("port", "The port to listen on; 0 takes a free one.", 0, 65535, ["-p"])] = 3000,
    num_shard: Annotated[
        int | None,
        flag(
            "num-shard", "Processes to split the model over, one a GPU. Default: 1.", 1, 64, ["--tensor-parallel-size"]
        ),
    ] = None,
    sharded: Annotated[
        Literal["true", "false"] | None, flag("sharded", "true without --num-shard takes every visible GPU.")
    ] = None,
    device: DeviceFlag = "auto",
    dtype: DtypeFlag = "auto",
    draft_model_id: Annotated[
        str | None,
        flag("draft-model-id", "Medusa heads, an EAGLE draft, or none. Default: Plait's own for the model, if any."),
    ] = None,
    draft_vocab_size: Annotated[
        int | None,
        flag(
            "draft-vocab-size",
            "Tokens that the draft model scores. Default: its config's; all with the fixed policy.",
            1,
        ),
    ] = None,
    speculate: Annotated[
        int | None,
        flag(
            "speculate",
            "The most tokens in a draft; 0 is off. Default: 7; with the fixed policy, the draft model's depth.",
            0,
            MAX_DRAFT_SIZE,
        ),
    ] = None,
    speculate_policy: Annotated[
        Literal["adaptive", "fixed"],
        flag("speculate-policy", "adaptive verifies the guesses that pay; fixed, always a chain of --speculate."),
    ] = "adaptive",
    max_input_tokens: Annotated[
        int | None, flag("max-input-tokens", "The longest prompt. Default: --max-total-tokens less one.", 1)
    ] = None,
    max_total_tokens: Annotated[
        int | None,
        flag(
            "max-total-tokens",
            "The longest prompt plus answer. Default: the model's, if it fits.",
            2,
            also=["--max-model-len"],
        ),
    ] = None,
    max_batch_prefill_tokens: Annotated[
        int | None,
        flag(
            "max-batch-prefill-tokens",
            "Prompt tokens a step. Default: 256 on a CPU, 8192 on a GPU.",
            1,
            also=["--max-num-batched-tokens"],
        ),
    ] = None,
    max_batch_total_tokens: Annotated[
        int | None, flag("max-batch-total-tokens", "Tokens in the KV cache. Default: from the free memory.", 2)
    ] = None,
    max_batch_size: Annotated[
        int | None,
        flag(
            "max-batch-size",
            "Requests that run at once; others queue. Default: from the memory.",
            1,
            also=["--max-num-seqs"],
        ),
    ] = None,
    max_concurrent_requests: Annotated[
        int, flag("max-concurrent-requests", "Requests running or queued; more get a 429.", 1)
    ] = 128,
    prefix_caching: Annotated[
        bool,
        flag(
            "prefix-caching",
            "Reuse what earlier requests have computed.",
            also=["--enable-prefix-caching/--no-enable-prefix-caching"],
            off="--no-prefix-caching",
        ),
    ] = True,
    prefix_cache_checkpoints: Annotated[
        int | None, flag("prefix-cache-checkpoints", "Mamba states that the cache keeps. Default: from the memory.", 1)
    ] = None,
    random_weights: Annotated[bool, flag("random-weights", "Read only config.json, for benchmarks.")] = False,
    kernels: KernelsFlag = "auto",
    mamba_ssm: Annotated[bool, flag("mamba-ssm", "Scan long prefill chunks with the mamba-ssm package.")] = False,
    threads: Annotated[
        int | None, flag("threads", "CPU threads a shard. Default: the cores, divided among the shards.", 1, 1024)
    ] = None,
    cuda_memory_fraction: Annotated[
        float,
        flag("cuda-memory-fraction", "The share of each GPU's memory to use.", 0, 1, ["--gpu-memory-utilization"]),
    ] = 1.0,
    cuda_graphs: Annotated[str | None, flag("cuda-graphs", "0 turns CUDA graphs off.")] = None,
    served_model_name: Annotated[
        list[str] | None, flag("served-model-name", "The name that clients use; repeat for more. Default: --model-id.")
    ] = None,
    chat_template: Annotated[
        str | None, flag("chat-template", "A Jinja file or text, in place of the model's.")
    ] = None,
    tokenizer_config_path: Annotated[
        Path | None, flag("tokenizer-config-path", "In place of the model's tokenizer_config.json.")
    ] = None,
    api_key: Annotated[str | None, flag("api-key", "POST requests must carry this as a bearer token.")] = None,
    cors_allow_origin: Annotated[
        list[str] | None,
        flag("cors-allow-origin", "An origin that browsers may call from; repeat for more. Default: any."),
    ] = None,
    payload_limit: Annotated[int, flag("payload-limit", "Bytes in a request's body.", 1)] = 8 * 2**20,
    max_stop_sequences: Annotated[int, flag("max-stop-sequences", "Stop strings in a request.", 0)] = 256,
    max_top_n_tokens: Annotated[int, flag("max-top-n-tokens", "Tokens listed with each log-probability.", 0)] = 20,
    max_best_of: Annotated[int, flag("max-best-of", "Completions of one prompt: n or best_of.", 1)] = 128,
    max_client_batch_size: Annotated[int, flag("max-client-batch-size", "Prompts in a request.", 1)] = 256,
    disable_grammar_support: Annotated[
        bool, flag("disable-grammar-support", "Refuse structured output and forced tool calls.")
    ] = False,
    huggingface_hub_cache: Annotated[Path | None, flag("huggingface-hub-cache", "Where downloads are kept.")] = None,
    graceful_termination_timeout: Annotated[
        int, flag("graceful-termination-timeout", "Seconds that open requests get after SIGTERM.", 0, also=["-g"])
    ] = 90,
    json_output: Annotated[bool, flag("json-output", "Log JSON lines.")] = False,
    show_version: Annotated[
        bool, typer.Option("--version", "-V", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Serve a model over OpenAI's and TGI's APIs.

    TGI's other flags get a warning if they have no meaning here, and are refused otherwise.
    """
    start_log(as_json=json_output)
    check_foreign(
        context.args, [name for each in context.command.params for name in (*each.opts, *each.secondary_opts)]
    )
    if cuda_graphs not in (None, "0"):
        log.warning("--cuda-graphs has no effect unless it is 0: graphs cover every batch size")
    if api_key is not None and not api_key.strip():
        raise Fatal("--api-key is empty; leave it out to serve without a key")
    if cuda_memory_fraction == 0:
        raise Fatal("--cuda-memory-fraction must be above 0")
    if tokenizer_config_path and not tokenizer_config_path.is_file():
        raise Fatal(f"--tokenizer-config-path {tokenizer_config_path} is not a file")
    if huggingface_hub_cache:  # the hub's library reads this when it is imported
        os.environ["HF_HUB_CACHE"] = str(huggingface_hub_cache)
    from plait import hub, supervisor
    from plait.router_files import sampling_defaults, template_source
    from plait_router.api.settings import ApiSettings
    from plait_router.startup import LimitsError, RouterSettings

    template, shard_count = template_source(chat_template), _count_shards(num_shard, sharded)
    try:
        router = RouterSettings(
            speculate=speculate,
            speculate_policy=speculate_policy,
            max_input_tokens=max_input_tokens,
            max_total_tokens=max_total_tokens,
            max_batch_prefill_tokens=max_batch_prefill_tokens,
            max_batch_total_tokens=max_batch_total_tokens,
            max_batch_size=max_batch_size,
            max_concurrent_requests=max_concurrent_requests,
            memory_fraction=cuda_memory_fraction,
            graphs=cuda_graphs != "0",
            prefix_cache=prefix_caching,
            checkpoints=prefix_cache_checkpoints,
        )
    except LimitsError as error:
        raise Fatal(error) from error
    with supervisor.bind(hostname or _hostname_from_environment(), port) as listener:
        model, draft = hub.fetch_models(model_id, revision, draft_model_id, speculate != 0, random_weights)
        shards = ShardSettings(
            model=model,
            draft=draft,
            bundled_draft=draft_model_id != "none",
            draft_vocab_size=draft_vocab_size or (sys.maxsize if speculate_policy == "fixed" else None),
            speculate=speculate,
            random_weights=random_weights,
            shards=shard_count,
            device=device,
            dtype=dtype,
            kernels=kernels,
            mamba_ssm=mamba_ssm,
            json_output=json_output,
        )
        api = ApiSettings(
            model_id=model_id,
            served_names=tuple(served_model_name or ()),
            model_sha=model.name if re.fullmatch("[0-9a-f]{40}", model.name) else None,  # of a hub snapshot
            defaults=sampling_defaults(model),
            api_key=api_key.strip() if api_key else None,
            cors_origins=tuple(",".join(cors_allow_origin or ["*"]).split(",")),
            payload_limit=payload_limit,
            max_stop_sequences=max_stop_sequences,
            max_top_n_tokens=max_top_n_tokens,
            max_best_of=max_best_of,
            max_client_batch_size=max_client_batch_size,
            grammars=not disable_grammar_support,
        )
        plan = supervisor.Plan(
            with_environment(shards),
            router,
            api,
            threads,
            tokenizer_config_path,
            template,
            graceful_termination_timeout,
        )
        supervisor.run(listener, plan)


def _count_shards(count: int | None, sharded: str | None) -> int:
    if sharded == "true" and count is None:
        import torch

        if (count := torch.cuda.device_count()) < 2:
            raise Fatal(f"--sharded is true, but {count} GPUs are visible; on CPUs, give --num-shard")
    if count and sharded and (count > 1) != (sharded == "true"):
        raise Fatal(f"--sharded is {sharded}, but --num-shard is {count}")
    return count or 1


def _hostname_from_environment() -> str:
    """Docker and some shells set HOSTNAME to the machine's name, so only an IP address counts."""
    try:
        return str(ipaddress.ip_address(os.environ.get("HOSTNAME", "")))
    except ValueError:
        return "127.0.0.1"
