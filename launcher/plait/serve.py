"""The flags of `plait serve`. Each has an environment variable of the same name, as in TGI."""

import ipaddress
import os
import sys
from typing import Annotated, Literal

import typer

from plait.errors import Fatal
from plait.flags import DeviceFlag, DtypeFlag, KernelsFlag, RevisionFlag, flag, with_environment
from plait_server.settings import ShardSettings

MAX_DRAFT_SIZE = 16


def serve(
    model_id: Annotated[str, flag("model-id", "A hub id or a folder: of a model, or of a draft that names its model.")],
    revision: RevisionFlag = None,
    hostname: Annotated[
        str | None, typer.Option(help="The address to listen on.  [env var: HOSTNAME; default: 127.0.0.1]")
    ] = None,
    port: Annotated[int, flag("port", "The port to listen on; 0 takes a free one.", 0, 65535)] = 3000,
    num_shard: Annotated[int, flag("num-shard", "Processes to split the model over, one a GPU.", 1, 64)] = 1,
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
        int | None, flag("max-total-tokens", "The longest prompt plus answer. Default: the model's, if it fits.", 2)
    ] = None,
    max_batch_prefill_tokens: Annotated[
        int | None, flag("max-batch-prefill-tokens", "Prompt tokens a step. Default: 256 on a CPU, 8192 on a GPU.", 1)
    ] = None,
    max_batch_total_tokens: Annotated[
        int | None, flag("max-batch-total-tokens", "Tokens in the KV cache. Default: from the free memory.", 2)
    ] = None,
    max_batch_size: Annotated[
        int | None, flag("max-batch-size", "Requests that run at once; others queue. Default: from the memory.", 1)
    ] = None,
    max_concurrent_requests: Annotated[
        int, flag("max-concurrent-requests", "Requests running or queued; more get a 429.", 1)
    ] = 128,
    random_weights: Annotated[bool, flag("random-weights", "Read only config.json, for benchmarks.")] = False,
    kernels: KernelsFlag = "auto",
    mamba_ssm: Annotated[bool, flag("mamba-ssm", "Scan long prefill chunks with the mamba-ssm package.")] = False,
    threads: Annotated[
        int | None, flag("threads", "CPU threads a shard. Default: the cores, divided among the shards.", 1, 1024)
    ] = None,
) -> None:
    """Serve a model over an OpenAI-compatible API."""
    from plait import hub, supervisor
    from plait_router.startup import LimitsError, RouterSettings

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
            shards=num_shard,
            device=device,
            dtype=dtype,
            kernels=kernels,
            mamba_ssm=mamba_ssm,
        )
        supervisor.run(listener, model_id, with_environment(shards), router, threads)


def _hostname_from_environment() -> str:
    """Docker and some shells set HOSTNAME to the machine's name, so only an IP address counts."""
    try:
        return str(ipaddress.ip_address(os.environ.get("HOSTNAME", "")))
    except ValueError:
        return "127.0.0.1"
