"""Settles the limits from the user's flags, the model and the shards' memory, and builds the engine."""

import logging
from dataclasses import dataclass

from plait_proto import shard_pb2 as pb
from plait_router.engine import Engine
from plait_router.generation import Limits
from plait_router.scheduler import Capacity, Scheduler
from plait_router.shards import Shards
from plait_router.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class LimitsError(Exception):
    """The flags contradict each other or the memory. The message is one line with the numbers."""


@dataclass(frozen=True)
class RouterSettings:
    """None leaves a limit to the model and the memory."""

    speculate: int | None = None
    max_input_tokens: int | None = None
    max_total_tokens: int | None = None
    max_batch_prefill_tokens: int | None = None
    max_batch_total_tokens: int | None = None
    max_batch_size: int | None = None
    max_concurrent_requests: int = 128

    def __post_init__(self) -> None:
        total, cache = self.max_total_tokens, self.max_batch_total_tokens
        if total and cache and total > cache:
            raise LimitsError(
                f"--max-total-tokens is {total:,} but the cache holds {cache:,}; "
                "lower it or raise --max-batch-total-tokens"
            )
        if total:
            _longest_prompt(self.max_input_tokens, total)


async def start_engine(shards: Shards, settings: RouterSettings, tokenizer: Tokenizer | None) -> Engine:
    info = await shards.info()
    wanted = pb.WarmupRequest(
        max_prefill_tokens=settings.max_batch_prefill_tokens or info.default_prefill_tokens,
        max_total_tokens=settings.max_total_tokens or info.max_positions,
        max_draft_size=info.draft_depth if settings.speculate is None else settings.speculate,
        max_slots=settings.max_batch_size or settings.max_concurrent_requests,
        exact_slots=settings.max_batch_size is not None,
        exact_total_tokens=settings.max_total_tokens is not None,
        cache_tokens=settings.max_batch_total_tokens or 0,
    )
    found, draft_size = await shards.warm_up(wanted), wanted.max_draft_size
    cache_tokens = settings.max_batch_total_tokens or found.pages * found.page_size - draft_size
    total = settings.max_total_tokens or min(info.max_positions, cache_tokens)
    limits = Limits(info.vocab_size, _longest_prompt(settings.max_input_tokens, total), total)
    if total > info.max_positions:
        log.warning(f"--max-total-tokens is {total:,}, but the model was made for {info.max_positions:,}")
    if tokenizer is None:
        log.warning("The model has no tokenizer.json, so prompts must be token ids")
    drafts = f"{info.drafter or 'n-gram'} drafts of {draft_size}" if draft_size else "no speculation"
    log.info(f"Running on {info.device} in {info.dtype} with the {info.kernels} kernels and {drafts}")
    log.info(
        f"Capacity: a batch of {found.slots} and {cache_tokens:,} tokens; "
        f"a request may have {limits.max_total_tokens:,} tokens, {limits.max_input_tokens:,} of them in its prompt"
    )
    capacity = Capacity(
        found.slots, found.pages, found.page_size, wanted.max_prefill_tokens, draft_size, bool(info.drafter)
    )
    eos_token_ids = frozenset(info.eos_token_ids)
    if tokenizer is not None and tokenizer.eos_token_id is not None:
        eos_token_ids |= {tokenizer.eos_token_id}  # chat models often end a turn with a token that only it names
    return Engine(shards, Scheduler(capacity), limits, tokenizer, eos_token_ids, settings.max_concurrent_requests)


def _longest_prompt(chosen: int | None, total: int) -> int:
    if chosen and chosen >= total:
        raise LimitsError(f"--max-input-tokens is {chosen:,} but must be below --max-total-tokens, which is {total:,}")
    return chosen or total - 1
