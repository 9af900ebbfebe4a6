import pytest

from plait_proto import shard_pb2 as pb
from plait_server.pools import PoolSize, count_bytes
from plait_server.warmup import CapacityError, plan_capacity
from small_models.in_process import load

MIB = 1 << 20


def plan(free, slot=MIB, page=MIB, **limits):
    request = pb.WarmupRequest(**(dict(max_total_tokens=160, max_slots=8) | limits))
    size = plan_capacity(request, free * MIB, slot, page, share=0.5)
    return size.slots, size.pages


def test_no_more_pages_are_taken_than_the_slots_can_fill():
    assert plan(10_000) == (8, 80)
    assert plan(10_000, page=0) == (8, 80)


def test_defaults_stay_within_their_share_of_the_memory():
    assert plan(100) == (8, 42)
    assert plan(100, slot=10 * MIB) == (3, 20)


def test_chosen_sizes_may_take_all_the_memory_and_no_more():
    assert plan(100, slot=10 * MIB, exact_slots=True) == (8, 20)
    assert plan(100, cache_tokens=90 * 16) == (8, 90)
    assert plan(100, max_total_tokens=95 * 16, exact_total_tokens=True) == (5, 95)
    with pytest.raises(CapacityError, match=r"need 201 MiB .* but 100 MiB is free; lower --max-batch-size"):
        plan(100, cache_tokens=200 * 16)


def test_a_draft_token_costs_ring_entries_and_no_copy_of_the_state(folders):
    models = load(folders.target("mamba-experts-only"))
    spec, dtype = models.layers[0].spec, models.target.kernels.cache_dtype
    narrow, wide = (count_bytes(models.layers[:1], PoolSize(1, 0, 0, width), dtype) for width in (1, 2))
    entry = spec.width + spec.groups * spec.state_size + spec.heads
    assert wide - narrow == 4 * (2 * entry + spec.channels)
