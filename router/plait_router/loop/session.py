"""Settles the limits from the user's flags, the model and the shards' memory, and builds the scheduler."""

import logging
from dataclasses import dataclass
from typing import Literal, NamedTuple

from plait_proto import shard_pb2 as pb
from plait_router.cache.capacity import Capacity
from plait_router.generation import Limits
from plait_router.loop.executor import Executor
from plait_router.scheduler.scheduler import Scheduler
from plait_router.scheduler.stats import SchedulerStats
from plait_router.speculation.adaptive import AdaptivePolicy
from plait_router.speculation.archive import Archive
from plait_router.speculation.policy import FixedPolicy, Policy, SharedPolicy
from plait_router.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_ADAPTIVE_SIZE = 7
_ADAPTIVE_BRANCHES = 3
_THE_MODEL = "fingerprint", "vocab_size", "adapters", "adapter_slots", "max_adapter_rank", "quantization"


_USUAL_BATCH_SIZE = 128
_USUAL_QUEUE = 2048


class LimitsError(Exception):
    """The flags contradict each other or the memory. The message is one line with the numbers."""


@dataclass(frozen=True)
class RouterSettings:
    """None leaves a limit to the model and the memory."""

    speculate: int | None = None
    speculate_policy: Literal["adaptive", "fixed"] = "adaptive"
    max_input_tokens: int | None = None
    max_total_tokens: int | None = None
    max_batch_prefill_tokens: int | None = None
    max_batch_total_tokens: int | None = None
    max_batch_size: int | None = None
    max_concurrent_requests: int | None = _USUAL_BATCH_SIZE  # None queues more, while they hold little memory
    memory_fraction: float = 1.0  # of a GPU
    graphs: bool = True
    run_ahead: bool | None = None  # by default on a GPU
    prefix_cache: bool = True
    checkpoints: int | None = None

    def __post_init__(self) -> None:
        total = self.max_total_tokens
        cache = self.max_batch_total_tokens
        if total and cache and total > cache:
            raise LimitsError(
                f"--max-total-tokens is {total:,} but the cache holds {cache:,}; "
                "lower it or raise --max-batch-total-tokens"
            )
        if total:
            _longest_prompt(self.max_input_tokens, total)


@dataclass(frozen=True)
class Session:
    """A group of shards, from its warm-up until it fails."""

    info: pb.InfoReply
    limits: Limits
    eos_token_ids: frozenset[int]
    capacity: Capacity
    cache_tokens: int


class _Speculation(NamedTuple):
    policy: Policy
    draft_size: int  # at most
    branches: int  # the draft model's guesses at each depth
    description: str


async def start_session(
    executor: Executor,
    settings: RouterSettings,
    tokenizer: Tokenizer | None,
    stats: SchedulerStats,
    first: Session | None = None,
    policy: Policy | SharedPolicy | None = None,
    archive: Archive | None = None,
) -> tuple[Session, Scheduler]:
    """After a restart, the shards must offer what open requests were promised in the `first` session.

    A `policy` takes the place of the one that the settings name.
    """
    info = await executor.info()
    if first and any(getattr(info, each) != getattr(first.info, each) for each in _THE_MODEL):
        raise LimitsError("the shards came back with another model")
    promised = first.limits.max_total_tokens if first else settings.max_total_tokens
    wanted = warmup_request(settings, info, promised)
    found = await executor.warm_up(wanted)

    cache_tokens = settings.max_batch_total_tokens or found.pages * found.page_size - wanted.max_draft_size
    max_total_tokens = promised or min(info.max_positions, cache_tokens)
    max_input_tokens = _longest_prompt(settings.max_input_tokens, max_total_tokens)
    limits = Limits(
        info.vocab_size,
        max_input_tokens,
        max_total_tokens,
        *_request_limits(settings),
        hidden_size=info.hidden_size,
        largest_embedding=info.largest_embedding,
        input_is_chosen=settings.max_input_tokens is not None,
        total_flag=_total_flag(settings, max_total_tokens, info.max_positions),
    )
    run_ahead = info.device == "cuda" if settings.run_ahead is None else settings.run_ahead
    capacity = capacity_of(wanted, found, bool(info.drafter), info.stages, run_ahead)

    session = Session(info, limits, end_tokens(info, tokenizer), capacity, cache_tokens)
    policy = policy or _choose_speculation(settings, info).policy
    return session, Scheduler(capacity, policy, session.eos_token_ids, stats, archive)


def log_model(session: Session, settings: RouterSettings, tokenizer: Tokenizer | None) -> None:
    info = session.info
    total = session.limits.max_total_tokens
    if total > info.max_positions:
        log.warning(f"--max-total-tokens is {total:,}, but the model was made for {info.max_positions:,}")
    if settings.run_ahead and info.stages > 1:
        log.warning("--run-ahead has no effect with pipeline stages, which other sequences keep busy")
    if tokenizer is None:
        log.warning("The model has no tokenizer.json, so prompts must be token ids")
    precision = info.dtype
    if info.quantization:
        precision += f" and {info.quantization}"
    if info.state_dtype not in ("", "float32"):
        precision += f" (states in {info.state_dtype})"
    drafts = _choose_speculation(settings, info).description
    log.info(f"Running on {info.device} in {precision} with the {info.kernels} kernels and {drafts}")


def log_capacity(session: Session, settings: RouterSettings) -> None:
    capacity = session.capacity
    limits = session.limits
    checkpoints = f", and {capacity.checkpoints:,} checkpoints" if capacity.checkpoints else ""
    log.info(
        f"Capacity: a batch of {capacity.slots} and {session.cache_tokens:,} tokens{checkpoints}; "
        f"a request may have {limits.max_total_tokens:,} tokens, {limits.max_input_tokens:,} of them in its prompt"
    )
    if settings.prefix_cache and not capacity.prefix_cache:
        log.warning("There is no memory left for checkpoints, so the prefix cache is off; lower --max-batch-size")


def _request_limits(settings: RouterSettings) -> tuple[int, int | None]:
    """The most open requests, and how many of them are taken whatever their memory."""
    if settings.max_concurrent_requests:
        return settings.max_concurrent_requests, None
    unweighed = max(settings.max_batch_size or 0, _USUAL_BATCH_SIZE)
    return max(unweighed, _USUAL_QUEUE), unweighed


def warmup_request(settings: RouterSettings, info: pb.InfoReply, promised: int | None = None) -> pb.WarmupRequest:
    """A request must be able to have `promised` tokens."""
    speculation = _choose_speculation(settings, info)
    return pb.WarmupRequest(
        max_prefill_tokens=settings.max_batch_prefill_tokens or info.default_prefill_tokens,
        max_total_tokens=promised or info.max_positions,
        max_draft_size=speculation.draft_size,
        draft_branches=speculation.branches,
        max_slots=settings.max_batch_size or settings.max_concurrent_requests or _USUAL_BATCH_SIZE,
        exact_slots=settings.max_batch_size is not None,
        exact_total_tokens=promised is not None,
        cache_tokens=settings.max_batch_total_tokens or 0,
        memory_left=1 - settings.memory_fraction,
        no_graphs=not settings.graphs,
        prefix_cache=settings.prefix_cache,
        checkpoints=settings.checkpoints or 0,
    )


def capacity_of(
    wanted: pb.WarmupRequest, found: pb.WarmupReply, shard_drafts: bool, stages: int = 1, run_ahead: bool = False
) -> Capacity:
    return Capacity(
        slots=found.slots,
        pages=found.pages,
        page_size=found.page_size,
        prefill_tokens=wanted.max_prefill_tokens,
        draft_size=wanted.max_draft_size,
        shard_drafts=shard_drafts,
        window=found.window,
        window_pages=found.window_pages,
        prefix_cache=found.prefix_cache,
        checkpoints=found.checkpoints,
        lookahead=found.lookahead,
        stages=stages,
        runs_ahead=run_ahead and stages == 1,
    )


def end_tokens(info: pb.InfoReply, tokenizer: Tokenizer | None) -> frozenset[int]:
    """Chat models often end a turn with a token that only the tokenizer names."""
    named = [] if tokenizer is None or tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    return frozenset(token for token in [*info.eos_token_ids, *named] if 0 <= token < info.vocab_size)


def _choose_speculation(settings: RouterSettings, info: pb.InfoReply) -> _Speculation:
    if settings.speculate_policy == "adaptive" and settings.speculate != 0:
        return _adaptive_speculation(settings.speculate or _ADAPTIVE_SIZE, info)
    return _fixed_speculation(info.draft_depth if settings.speculate is None else settings.speculate, info)


def _adaptive_speculation(size: int, info: pb.InfoReply) -> _Speculation:
    policy = AdaptivePolicy(size, min(size, info.draft_depth), info.device)
    branches = _ADAPTIVE_BRANCHES if info.drafter else 1  # n-gram drafts are chains
    sources = f"{info.drafter} and n-gram" if info.drafter else "n-gram"
    return _Speculation(policy, size, branches, f"adaptive {sources} drafts of up to {size}")


def _fixed_speculation(size: int, info: pb.InfoReply) -> _Speculation:
    if info.drafter and size > info.draft_depth:
        raise LimitsError(
            f"--speculate is {size}, but the draft model guesses only {info.draft_depth} tokens ahead; "
            "lower it or use --speculate-policy adaptive"
        )
    description = f"{info.drafter or 'n-gram'} drafts of {size}" if size else "no speculation"
    return _Speculation(FixedPolicy(size, bool(info.drafter)), size, 1, description)


def _total_flag(settings: RouterSettings, total: int, context: int) -> str | None:
    """The flags to raise for longer requests. None would help a model beyond its own context."""
    if total >= context:
        return None
    if total != settings.max_batch_total_tokens:
        return "--max-total-tokens"
    if settings.max_total_tokens:
        return "--max-total-tokens and --max-batch-total-tokens"
    return "--max-batch-total-tokens"


def _longest_prompt(chosen: int | None, total: int) -> int:
    if chosen and chosen >= total:
        raise LimitsError(f"--max-input-tokens is {chosen:,} but must be below --max-total-tokens, which is {total:,}")
    return chosen or total - 1
