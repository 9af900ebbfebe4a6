"""`plait serve`, and its two halves for several machines: `plait router` and `plait shard`."""

import logging
import os
import re
import ssl
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from plait.cli.flags import flag, with_config, with_groups
from plait.cli.options import HostnameFlag, HttpFlags, api_keys, api_settings, check_http_flags, choose_hostname
from plait.cli.serve_command import check_leftovers, warn_of_variables
from plait.errors import Fatal
from plait_engine.config import ConfigError, EngineConfig, RouterConfig, ShardConfig
from plait_server.settings import Node

if TYPE_CHECKING:
    from plait_router.loop.grpc_executor import Remote

log = logging.getLogger(__name__)

ENGINE_SETTINGS = [*(ShardConfig.model_fields | RouterConfig.model_fields), "num_shard"]
SecretFlag = Annotated[str, flag("shard-secret", "Shared by the router and its shards. Give it as a variable.")]
_LEAST_SECRET = 16
_TORCHRUN = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_RANK": 0}


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"plait {version('plait')}")
        raise typer.Exit


VersionFlag = Annotated[
    bool, typer.Option("--version", "-V", callback=_print_version, is_eager=True, help="Print the version.")
]


@with_config(ENGINE_SETTINGS)
@with_groups
def serve(
    context: typer.Context,
    config: EngineConfig,
    http: HttpFlags,
    sharded: Annotated[
        Literal["true", "false"] | None, flag("sharded", "true without --num-shard takes every visible GPU.")
    ] = None,
    show_version: VersionFlag = False,
) -> None:
    """Serve a model over OpenAI's and TGI's APIs.

    MODEL is short for --model-id MODEL, and --config FILE reads flags from a YAML file.
    TGI's and vLLM's flags work too. One with no meaning here gets a warning, or is refused if it would matter.
    """
    check_leftovers(context)
    count = _count_shards(config.num_shard, sharded, config.pipeline_stages)
    _run_router(config.model_copy(update={"num_shard": count}), http)


@with_config(RouterConfig.model_fields)
@with_groups
def router(
    config: EngineConfig,
    http: HttpFlags,
    shards: Annotated[str, flag("shards", "HOST:PORT of every shard, with commas between.")],
    shard_secret: SecretFlag,
    shard_tls_ca: Annotated[Path | None, flag("shard-tls-ca", "Use TLS, and trust this certificate.")] = None,
) -> None:
    """Serve the shards that `plait shard` runs on other machines."""
    from plait_router.loop.grpc_executor import Remote

    addresses = tuple(each.strip() for each in shards.split(",") if each.strip())
    for address in addresses or [shards]:
        _check_address(address)
    authority = _read_authority(shard_tls_ca) if shard_tls_ca else None
    _run_router(config, http, Remote(addresses, _checked(shard_secret), authority))


@with_config(ShardConfig.model_fields)
def shard(
    config: EngineConfig,
    shard_secret: SecretFlag,
    hostname: HostnameFlag = None,
    shard_port: Annotated[int, flag("shard-port", "That of a node's first shard; the others follow.", 1, 65000)] = 9300,
    shard_tls_cert: Annotated[Path | None, flag("shard-tls-cert", "Use TLS, with this certificate.")] = None,
    shard_tls_key: Annotated[Path | None, flag("shard-tls-key", "Its key, if that is in another file.")] = None,
) -> None:
    """Run one shard for `plait router`. Start it with torchrun: `torchrun ... -m plait shard ...`."""
    from plait.model_files import fetch_files
    from plait.serving import node
    from plait.serving.http_server import address_of
    from plait_engine.adapter_copies import lasting_adapters
    from plait_engine.settings import shard_settings

    rank, count, local_rank = (int(os.environ.get(name, usual)) for name, usual in _TORCHRUN.items())
    if count % config.pipeline_stages:
        raise Fatal(f"--pipeline-stages is {config.pipeline_stages}, which does not divide the {count} shards")
    config = config.model_copy(update={"num_shard": count // config.pipeline_stages})
    tls = _read_identity(shard_tls_cert, shard_tls_key)
    address = address_of(choose_hostname(hostname), shard_port + local_rank)
    place = Node(rank=rank, local_rank=local_rank, address=address, secret=_checked(shard_secret), tls=tls)
    try:
        with lasting_adapters(config, fetch_files(config)) as files:
            node.run(shard_settings(config, files), place, config.max_restarts, config.health_timeout)
    except ConfigError as error:
        raise Fatal(error) from error


def _run_router(config: EngineConfig, http: HttpFlags, remote: "Remote | None" = None) -> None:
    """Whatever can be refused at once is, before the slow imports and the download."""
    check_http_flags(http)
    warn_of_variables(api_keys(http))
    if config.cuda_graphs not in (None, "0"):
        log.warning("--cuda-graphs has no effect unless it is 0: graphs cover every batch size")
    from plait.model_files import fetch_files
    from plait.serving import http_server, server
    from plait_engine.builder import START_ERRORS
    from plait_engine.settings import router_settings

    try:
        router_settings(config)
        with http_server.bind(choose_hostname(http.hostname), http.port, http.client_timeout) as listener:
            files = fetch_files(config, weights=remote is None)
            api = api_settings(http, config.model_id, files.model)
            server.run(server.Server(config, files, remote, api, http.graceful_termination_timeout), listener)
    except START_ERRORS as error:
        raise Fatal(error) from error


def _check_address(address: str) -> None:
    match = re.fullmatch(r"([\w.-]+|\[[\w:.%]+\]):(\d{1,5})", address)
    if not match or int(match[2]) > 65535:
        raise Fatal(f"--shards has {address!r}, which is not HOST:PORT")


def _read_authority(path: Path) -> bytes:
    try:
        ssl.create_default_context(cafile=path)
    except OSError as error:
        raise Fatal(f"cannot use --shard-tls-ca {path}: {error}") from error
    return path.read_bytes()


def _read_identity(certificate: Path | None, key: Path | None) -> tuple[bytes, bytes] | None:
    if key and not certificate:
        raise Fatal("--shard-tls-key needs --shard-tls-cert")
    if not certificate:
        return None
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise Fatal(f"cannot use --shard-tls-cert {certificate} and its key: {error}") from error
    return (key or certificate).read_bytes(), certificate.read_bytes()


def _checked(secret: str) -> str:
    if len(secret := secret.strip()) < _LEAST_SECRET:
        raise Fatal(f"--shard-secret needs at least {_LEAST_SECRET} characters; `openssl rand -hex 16` makes one")
    return secret


def _count_shards(count: int | None, sharded: str | None, stages: int) -> int:
    if sharded == "true" and count is None:
        import torch

        if (count := torch.cuda.device_count() // stages) < 2:
            raise Fatal(
                f"--sharded is true, but {torch.cuda.device_count()} GPUs are visible; on CPUs, give --num-shard"
            )
    if count and sharded and (count > 1) != (sharded == "true"):
        raise Fatal(f"--sharded is {sharded}, but --num-shard is {count}")
    return count or 1
