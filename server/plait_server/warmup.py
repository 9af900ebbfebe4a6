"""Tries a step, finds how many slots and pages fit in what memory is left, and allocates them."""

import torch

from plait_kernels.batch import MAX_NODES
from plait_proto import shard_pb2 as pb
from plait_server.graphs import CudaCapture
from plait_server.memory import free_bytes
from plait_server.pools import PoolSize, count_bytes, pages_for
from plait_server.runner import Models, Runner
from plait_server.sequences import ProtocolError

_MAX_BRANCHES = 4  # as many as `Kernels.candidates` finds
_LOGIT_COPIES = 5  # sampling, gathering, shaping, scoring and drafting each hold about one


class CapacityError(Exception):
    """The limits do not fit in memory. The message is one line with the numbers."""


def warm_up(models: Models, limits: pb.WarmupRequest) -> tuple[Runner, PoolSize]:
    kernels, ranks = models.target.kernels, models.target.ranks
    on_gpu, width = kernels.device.type == "cuda", limits.max_draft_size + 1
    branches = max(limits.draft_branches, 1)
    if width > MAX_NODES or branches > _MAX_BRANCHES:
        raise ProtocolError(
            f"drafts of {width - 1} tokens and {branches} branches are wanted, "
            f"but the limits are {MAX_NODES - 1} and {_MAX_BRANCHES}"
        )
    torch.cuda.empty_cache()  # of what loading left, so that torch keeps only the working memory of a step
    try:
        _try_steps(models, limits.max_prefill_tokens if on_gpu else 1, width, branches)
    except torch.OutOfMemoryError as error:
        cause = f"a step of {limits.max_prefill_tokens:,} tokens does not fit in the GPU's memory"
        raise CapacityError(f"{cause}; lower --max-batch-prefill-tokens") from error

    page_bytes = count_bytes(models.layers, PoolSize(0, 1, 0, width), kernels.cache_dtype)
    slot_bytes = count_bytes(models.layers, PoolSize(1, 0, 0, width), kernels.cache_dtype)
    slot_bytes += _LOGIT_COPIES * width * models.target.config.vocab_size * 4
    # Every rank plans with the worst rank's figures, so that all come to the same size.
    free = free_bytes(kernels.device, ranks.size, limits.memory_left)
    own = torch.tensor([-free, slot_bytes, page_bytes], device=kernels.device)
    shortage, slot_bytes, page_bytes = (ranks.stack(own).amax(0) if ranks.size > 1 else own).tolist()
    size = plan_capacity(limits, -shortage, slot_bytes, page_bytes, share=1.0 if on_gpu else 0.5)
    try:
        capture = CudaCapture() if on_gpu and kernels.capturable and not limits.no_graphs else None
        return Runner(models, size, capture, branches), size
    except torch.OutOfMemoryError as error:
        cause = f"the caches and graphs for {size.slots} sequences do not fit in the GPU's memory"
        raise CapacityError(f"{cause}; lower --max-batch-size or --max-batch-total-tokens") from error


def plan_capacity(limits: pb.WarmupRequest, free: int, slot_bytes: int, page_bytes: int, share: float) -> PoolSize:
    """Sizes that the user chose may take all the free memory. The others stay within `share` of it."""
    spare = limits.max_draft_size  # EAGLE writes past a sequence's end
    budget, per_slot = int(free * share), pages_for(limits.max_total_tokens + spare)
    pages = pages_for((limits.cache_tokens or (limits.max_total_tokens if limits.exact_total_tokens else 2)) + spare)
    slots = limits.max_slots
    if not limits.exact_slots:
        slots = max(1, min(slots, min(budget * 3 // 4, free - pages * page_bytes) // slot_bytes))
    if not limits.cache_tokens:
        left = budget - slots * slot_bytes
        left = left if left > budget // 8 else free - slots * slot_bytes
        pages = max(pages, min(slots * per_slot, left // page_bytes) if page_bytes else slots * per_slot)
    if (needed := slots * slot_bytes + pages * page_bytes) > free:
        flag = "--max-batch-total-tokens" if limits.cache_tokens else "--max-total-tokens"
        raise CapacityError(
            f"the caches need {needed >> 20:,} MiB ({slots * slot_bytes >> 20:,} for a batch of {slots:,}, "
            f"{pages * page_bytes >> 20:,} for its tokens) but {max(free, 0) >> 20:,} MiB is free; "
            f"lower --max-batch-size or {flag}"
        )
    return PoolSize(slots, pages, min(per_slot, pages), width=spare + 1)


def _try_steps(models: Models, budget: int, width: int, branches: int) -> None:
    """Prefill a prompt in chunks of many sizes, each of which may compile other kernels, then verify a draft."""
    sizes = [budget, *(2**power for power in range(budget.bit_length())), budget]
    pages, draft_size = pages_for(sum(sizes) + 2 * width), width - 1 if models.drafter else 0
    runner = Runner(models, PoolSize(1, pages, pages, width), branches=branches)
    vocab_size = models.target.config.vocab_size
    step = pb.StepRequest(admissions=[pb.Admission(temperature=1, top_p=0.9)])
    for index, size in enumerate(sizes, start=1):
        last = index == len(sizes)
        chunk = pb.Chunk(tokens=[token % vocab_size for token in range(size)], next_token=None if last else 0)
        step.rows.add(chunk=chunk, new_pages=range(pages) if index == 1 else (), next_draft_depth=draft_size)
        reply = runner.step(step)
        step = pb.StepRequest()
    step.verdicts.add(slots=[0], nodes=[0])
    step.rows.add(own_draft=len(reply.rows[0].next_draft.tokens), next_draft_depth=draft_size)
    runner.step(step)
