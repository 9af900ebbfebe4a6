"""The flags of `plait serve`. Each has an environment variable of the same name, as in TGI."""

import ipaddress
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from plait.errors import Fatal
from plait_server.settings import Backend, Device, Dtype, ShardSettings

MAX_DRAFT_SIZE = 16
_INT32 = 2**30


def _flag(name: str, text: str, low: int | None = None, high: int = _INT32) -> Any:
    variable = name.upper().replace("-", "_")
    return typer.Option(f"--{name}", envvar=variable, help=text, min=low, max=None if low is None else high)


def serve(
    model_id: Annotated[str, _flag("model-id", "A hub id or a folder: of a model, or of Medusa heads for one.")],
    revision: Annotated[str | None, _flag("revision", "The branch, tag or commit of --model-id.")] = None,
    hostname: Annotated[
        str | None, typer.Option(help="The address to listen on.  [env var: HOSTNAME; default: 127.0.0.1]")
    ] = None,
    port: Annotated[int, _flag("port", "The port to listen on; 0 takes a free one.", 0, 65535)] = 3000,
    num_shard: Annotated[int, _flag("num-shard", "Processes to split the model over, one a GPU.", 1, 64)] = 1,
    device: Annotated[Device, _flag("device", "auto takes a GPU if there is one.")] = "auto",
    dtype: Annotated[Dtype, _flag("dtype", "auto is the checkpoint's; float32 makes everything fp32.")] = "auto",
    draft_model_id: Annotated[str | None, _flag("draft-model-id", "Medusa heads or an EAGLE draft.")] = None,
    speculate: Annotated[
        int | None,
        _flag(
            "speculate",
            "Tokens to draft a step; 0 is off. Without a draft model they come from n-gram lookup. "
            "Default: all Medusa heads, 3 for EAGLE, otherwise 0.",
            0,
            MAX_DRAFT_SIZE,
        ),
    ] = None,
    speculate_policy: Annotated[
        Literal["fixed"], _flag("speculate-policy", "fixed always drafts a top-1 chain of --speculate tokens.")
    ] = "fixed",
    max_input_tokens: Annotated[
        int | None, _flag("max-input-tokens", "The longest prompt. Default: --max-total-tokens less one.", 1)
    ] = None,
    max_total_tokens: Annotated[
        int | None, _flag("max-total-tokens", "The longest prompt plus answer. Default: the model's, if it fits.", 2)
    ] = None,
    max_batch_prefill_tokens: Annotated[
        int | None, _flag("max-batch-prefill-tokens", "Prompt tokens a step. Default: 256 on a CPU, 8192 on a GPU.", 1)
    ] = None,
    max_batch_total_tokens: Annotated[
        int | None, _flag("max-batch-total-tokens", "Tokens in the KV cache. Default: from the free memory.", 2)
    ] = None,
    max_batch_size: Annotated[
        int | None, _flag("max-batch-size", "Requests that run at once; others queue. Default: from the memory.", 1)
    ] = None,
    max_concurrent_requests: Annotated[
        int, _flag("max-concurrent-requests", "Requests running or queued; more get a 429.", 1)
    ] = 128,
    random_weights: Annotated[bool, _flag("random-weights", "Read only config.json, for benchmarks.")] = False,
    kernels: Annotated[Backend, _flag("kernels", "auto is triton on a GPU and c on a CPU.")] = "auto",
    mamba_ssm: Annotated[bool, _flag("mamba-ssm", "Scan long prefill chunks with the mamba-ssm package.")] = False,
    threads: Annotated[
        int | None, _flag("threads", "CPU threads a shard. Default: the cores, divided among the shards.", 1, 1024)
    ] = None,
) -> None:
    """Serve a model over an OpenAI-compatible API."""
    from plait import hub, supervisor
    from plait_router.startup import LimitsError, RouterSettings

    try:
        router = RouterSettings(
            speculate=speculate,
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
        cache = os.environ.get("XDG_CACHE_HOME")
        shards = ShardSettings(
            model=model,
            draft=draft,
            speculate=speculate,
            random_weights=random_weights,
            shards=num_shard,
            device=device,
            dtype=dtype,
            kernels=kernels,
            mamba_ssm=mamba_ssm,
            compiler=os.environ.get("CC") or "cc",
            kernel_cache=Path(cache) / "plait" if cache else None,
        )
        supervisor.run(listener, model_id, shards, router, threads)


def _hostname_from_environment() -> str:
    """Docker and some shells set HOSTNAME to the machine's name, so only an IP address counts."""
    try:
        return str(ipaddress.ip_address(os.environ.get("HOSTNAME", "")))
    except ValueError:
        return "127.0.0.1"
