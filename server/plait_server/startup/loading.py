"""Chooses a shard's device and kernels, and loads its slice of the models."""

import logging
from importlib.metadata import version
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from plait_kernels.batch import MAX_NODES
from plait_kernels.cpu.backend import CpuKernels
from plait_kernels.interface import Kernels, KernelsUnavailable
from plait_kernels.reference.backend import ReferenceKernels
from plait_models.adapter_room import AdapterRoom
from plait_models.adapters import Adapter
from plait_models.checkpoint import DTYPES, Checkpoint
from plait_models.decoder import Decoder
from plait_models.drafts.identity import bundled_draft
from plait_models.drafts.mtp import MTP, load_mtp
from plait_models.drafts.protocol import DraftModel
from plait_models.errors import LoadError
from plait_models.sharding import Ranks
from plait_models.weights import Progress
from plait_proto import shard_pb2 as pb
from plait_server.checking.versions import device_name
from plait_server.settings import Node, ShardSettings
from plait_server.speculation.drafting import depth_of
from plait_server.step.runner import Models
from plait_server.tuning.table import find_table

log = logging.getLogger(__name__)

_PREFILL_TOKENS = {"cpu": 256, "cuda": 8192}  # enough to keep the device busy; decoding streams wait this long
_SPARE_ADAPTER_SLOTS = 4
_USUAL_ADAPTER_RANK = 16


def load(
    settings: ShardSettings,
    rank: int,
    progress: Progress | None = None,
    node: Node | None = None,
    *,
    c_kernels: type[CpuKernels] = CpuKernels,
) -> tuple[Models, pb.InfoReply]:
    """No collective runs here, so a rank that fails leaves no other one waiting."""
    checkpoint = Checkpoint.open(settings.model)
    dtype = checkpoint.dtype if settings.dtype == "auto" else DTYPES[settings.dtype]
    kernels = _choose_kernels(settings, _choose_device(settings, rank, node), dtype, c_kernels)
    if settings.kv_dtype and (kv_dtype := getattr(torch, settings.kv_dtype)) != kernels.cache_dtype:
        kernels.kv_dtype = kv_dtype
        if rank == 0:
            log.info(f"Keeping the KV cache in {settings.kv_dtype}")
    draft_size = settings.speculate or MAX_NODES - 1
    drafter = None
    try:
        stage, rank_in_stage = divmod(rank, settings.shards)
        ranks = Ranks(rank=rank_in_stage, size=settings.shards, stage=stage, stages=settings.stages)
        adapters = _open_adapters(settings)
        room = _room_for(adapters, settings, kernels, dtype) if settings.adapter_updates else None
        target = checkpoint.load_target(
            kernels,
            ranks,
            dtype,
            random_weights=settings.random_weights,
            progress=progress,
            scheme=settings.quantize,
            adapters=() if room else adapters,
            adapter_room=room,
        )
        if room:
            for slot, adapter in enumerate(adapters):
                room.stage(adapter, number=slot + 1, slot=slot)
        if settings.head_screening:
            target.screen_head()
        if ranks.is_last:
            drafter = _load_drafter(settings, target, draft_size)
    except torch.OutOfMemoryError as error:
        raise LoadError(f"the weights do not fit in the memory of {kernels.device}; raise --num-shard") from error
    target.loader.weights.progress = lambda done, total: None  # an adapter's copy of the embedding is compared later
    origin = "" if settings.draft or isinstance(drafter, MTP) else "bundled "
    return Models(target, drafter), pb.InfoReply(
        vocab_size=target.config.vocab_size,
        hidden_size=target.config.hidden_size,
        largest_embedding=target.largest_embedding,
        max_positions=target.config.max_positions,
        eos_token_ids=checkpoint.eos_token_ids(),
        drafter=origin + type(drafter).__name__ if drafter else "",
        draft_depth=min(depth_of(drafter), draft_size),
        default_prefill_tokens=_PREFILL_TOKENS[kernels.device.type],
        device=kernels.device.type,
        dtype=str(dtype).removeprefix("torch."),
        state_dtype=settings.state_dtype,
        kernels=kernels.name,
        rank=rank,
        ranks=settings.processes,
        stages=settings.stages,
        adapters=[name for name, _ in settings.adapters],
        adapter_slots=room.slots if room else 0,
        max_adapter_rank=room.rank if room else 0,
        quantization=_weight_formats(checkpoint, settings),
        fingerprint=target.fingerprint,
        version=version("plait"),
    )


def join_ranks(models: Models, file: Path | None, session: str) -> None:
    """Through a file, or else torchrun's store. That outlasts the shards, so each session has keys of its own."""
    ranks = models.target.ranks
    device = models.target.kernels.device
    rank = ranks.stage * ranks.size + ranks.rank
    count = ranks.stages * ranks.size
    if count > 1:
        store, _, _ = next(rendezvous(f"file://{file}" if file else "env://", rank, count))
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=PrefixStore(session, store), rank=rank, world_size=count)
    if ranks.size > 1 and ranks.stages > 1:
        ranks.group, _ = dist.new_subgroups(ranks.size)


def _open_adapters(settings: ShardSettings) -> list[Adapter]:
    """Only the limits that were given apply to these."""
    count = len(settings.adapters)
    if settings.max_loras and count > settings.max_loras:
        raise LoadError(f"{count} adapters are given, but the limit is {settings.max_loras}; raise --max-loras")
    adapters = [Adapter(name, folder) for name, folder in settings.adapters]
    if settings.max_lora_rank:
        for adapter in adapters:
            adapter.check_rank(settings.max_lora_rank)
    return adapters


def _room_for(adapters: list[Adapter], settings: ShardSettings, kernels: Kernels, dtype: torch.dtype) -> AdapterRoom:
    return AdapterRoom(
        kernels,
        dtype,
        slots=settings.max_loras or len(adapters) + _SPARE_ADAPTER_SLOTS,
        rank=settings.max_lora_rank or max([_USUAL_ADAPTER_RANK, *(adapter.rank for adapter in adapters)]),
        skips_idle=kernels.device.type == "cpu" and kernels.selector is None,  # nothing is captured or checked there
    )


def _weight_formats(checkpoint: Checkpoint, settings: ShardSettings) -> str:
    """The checkpoint's 4-bit kinds, then what the rest is rounded to."""
    stored = sorted({each.kind for each in checkpoint.quantization(random_weights=settings.random_weights).formats})
    return " and ".join(dict.fromkeys([*stored, *filter(None, [settings.quantize])]))


def _load_drafter(settings: ShardSettings, target: Decoder, size: int) -> DraftModel | None:
    """The one that the settings name, or else the one that Plait ships for this model, or else the model's own."""
    if settings.speculate == 0 or not (settings.draft or settings.bundled_draft):
        return None
    if folder := settings.draft or bundled_draft(target):
        return Checkpoint.open(folder).load_draft(
            target, size, random_weights=settings.random_weights, vocab_size=settings.draft_vocab_size
        )
    return load_mtp(target, settings.draft_vocab_size)


def _choose_device(settings: ShardSettings, rank: int, node: Node | None) -> torch.device:
    gpus = 0 if settings.device == "cpu" else torch.cuda.device_count()
    if gpus == 0 and settings.device != "cuda":
        return torch.device("cpu")
    if gpus == 0:
        raise LoadError(f"--device is cuda, but torch {torch.__version__} finds no GPU")
    gpu = node.local_rank if node else rank
    if node and gpu >= gpus:
        raise LoadError(f"this node has {gpus} GPUs, too few for local rank {gpu}; lower --nproc-per-node")
    if not node and settings.processes > gpus:
        raise LoadError(
            f"--num-shard and --pipeline-stages ask for {settings.processes} GPUs, but only {gpus} are visible"
        )
    try:
        torch.cuda.set_device(gpu)
    except RuntimeError as error:  # GPUs are counted even where the driver is too old for this build of torch
        raise LoadError(
            f"torch {torch.__version__} (CUDA {torch.version.cuda}) cannot use GPU {gpu}: {error}"
        ) from error
    return torch.device("cuda", gpu)


def _choose_kernels(
    settings: ShardSettings, device: torch.device, dtype: torch.dtype, c_kernels: type[CpuKernels] = CpuKernels
) -> Kernels:
    state_dtype = DTYPES[settings.state_dtype]
    if settings.kernels == "triton" or (settings.kernels == "auto" and device.type == "cuda"):
        from plait_kernels.cuda.backend import TritonKernels  # importing Triton is slow, and CPUs do without

        kernels = TritonKernels(device, dtype, mamba_ssm=settings.mamba_ssm, state_dtype=state_dtype)
        table = find_table(device_name(device), settings.cache, settings.kernel_table)
        kernels.selector.prefer(table.variants, dependent=table.dependent_launch)
        kernels.name += f" (tuned sites: {len(table.choices)})" if table.choices else ""
        kernels.verdict_cache = settings.cache
        return kernels
    if settings.kernel_table:
        raise KernelsUnavailable("--kernel-table needs the Triton kernels, on a GPU")
    if settings.mamba_ssm:
        raise KernelsUnavailable("--mamba-ssm needs the Triton kernels, on a GPU")
    if settings.kernels == "reference":
        return ReferenceKernels(device, state_dtype)
    if device.type != "cpu":
        raise KernelsUnavailable("--kernels c needs --device cpu")
    if state_dtype != torch.float32:
        raise KernelsUnavailable(f"--state-dtype {settings.state_dtype} needs a GPU, or --kernels reference")
    try:
        return c_kernels(settings.compiler, settings.kernel_cache)
    except KernelsUnavailable as error:
        if settings.kernels == "c":
            raise
        log.warning("%s. Using the reference kernels, which are slower and keep the weights in fp32.", error)
        return ReferenceKernels(device)
