"""One launch or one copy reaches all like layers."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from kernel_cases import operands
from kernel_cases.compare import REFERENCE, assert_identical, assert_near, place
from kernel_cases.graphs import capture, record
from kernel_cases.histories import ints
from plait_kernels.batch import Batch, KVCache, MambaCache, WindowCache
from plait_kernels.stacks import Stack, empty_stack, find_stacks, stacked_views
from plait_proto import shard_pb2 as pb
from plait_server.cache.copying import Copier
from plait_server.cache.pools import PoolSize, allocate
from plait_server.step.sequences import Save

# The windowed pages have the shape of the others, and only their kind tells them apart.
SIZE = PoolSize(slots=3, pages=5, pages_per_slot=2, width=4, window=9, window_pages=5)


def make_layers(kernels):
    """Three Mamba layers, two of attention and two with a window, then a draft model's of another shape."""
    kinds = {
        "m": lambda: replace(operands.mamba(2, 5, 1, 7), a=-torch.rand(2)),
        "a": lambda: operands.attention(2, 1, 6),
        "w": lambda: operands.attention(2, 1, 6, window=9),
        "d": lambda: operands.attention(2, 2, 5),
    }
    return [SimpleNamespace(spec=place(kinds[kind](), kernels)) for kind in "mamwmwad"]


def pools_of(caches):
    return [pool for cache in caches for pool in vars(cache).values() if pool is not None]


def filled_caches(layers, kernels):
    """Stacked caches, and copies that lie apart on the host."""
    caches = allocate(layers, SIZE, kernels)
    for pool in pools_of(caches):
        pool.uniform_()
    return caches, [place(cache, REFERENCE) for cache in caches]


def make_batch(counts, starts, folded):
    tables = ints([[0, 1], [4, 2], [3, 3]]), ints([[2, 4], [1, 0], [3, 3]])
    offsets = ints([0, *counts]).cumsum(0).int()
    rows = ints([1, 0, 2]), ints(starts), ints(folded), ints(starts)
    return Batch(offsets, *rows, ints([0] * sum(counts)), tables[0], max(counts), (), None, tables[1])


@pytest.mark.parametrize("device", ["cpu", "meta", "fake"])
def test_a_stack_is_recognised_without_addresses(device):
    with FakeTensorMode() if device == "fake" else nullcontext(), torch.inference_mode():
        pools = empty_stack(5, (3, 30), torch.float16, "cpu" if device == "fake" else device)
        other = torch.empty_like(pools[0])
        assert find_stacks([[pool] for pool in [*pools[:2], other, *pools[2:]]]) == [
            Stack([0, 1, 3, 4, 5], (2,)),
            Stack([2], (0,)),
        ]
        assert [view.shape for view in stacked_views(pools[::2])] == [(3, 3, 30)]


@pytest.mark.parametrize("order", [[0, 1, 3, 4], [2, 1, 0], [1, 1], [4, 0, 2, 3]])
def test_unevenly_spaced_pools_are_split_into_stacks_that_hold_just_them(order):
    pools = [pool.fill_(index) for index, pool in enumerate(empty_stack(5, (7,), torch.float32, "cpu"))]
    assert torch.cat(stacked_views([pools[index] for index in order]))[:, 0].tolist() == order


def test_paths_are_kept_in_one_launch_for_each_kind_and_shape_of_cache(triton_kernels):
    kernels = triton_kernels()
    caches, want = filled_caches(make_layers(kernels), kernels)
    batch, kept = make_batch([4, 0, 0], [14, 3, 3], [0, 0, 0]), ints([0b1101] * 3)
    placed = place(kept, kernels), place(batch, kernels)
    assert len(record(lambda: kernels.keep_layers(*placed, caches))[0].nodes) == 4
    placed[0].fill_(1)
    graph, _ = capture(lambda: kernels.keep_layers(*placed, caches), kernels.device)
    placed[0].copy_(kept)
    graph.replay()
    REFERENCE.keep_layers(kept, batch, want)
    assert_identical([pool.cpu() for pool in pools_of(caches)], pools_of(want))


def test_all_layers_fold_in_one_launch(triton_kernels, monkeypatch):
    from plait_kernels.cuda import ssm

    kernels, launches, launch = triton_kernels(), [], ssm.launch
    monkeypatch.setattr(ssm, "launch", lambda *args: launches.append(args) or launch(*args))
    layers = make_layers(kernels)
    caches, want = filled_caches(layers, kernels)
    mambas = [index for index, cache in enumerate(caches) if isinstance(cache, MambaCache)]
    batch = make_batch([1, 1, 0], [33, 2, 5], [15, 0, 1])  # a ring that wraps, a fresh state and an empty row
    kernels.fold_layers(place(batch, kernels), [(layers[index].spec, caches[index]) for index in mambas])
    REFERENCE.fold_layers(batch, [(place(layers[index].spec, REFERENCE), want[index]) for index in mambas])
    assert len(launches) == 1
    for index in mambas:
        assert_near(caches[index].state, want[index].state, kernels)


class CountedCopies(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op.overloadpacket is torch.ops.aten.copy_
        return op(*args, **(kwargs or {}))


def test_a_checkpoint_is_saved_and_restored_with_one_copy_for_states_and_one_for_convolutions():
    layers = make_layers(REFERENCE)
    caches, want = filled_caches(layers, REFERENCE)
    copier = Copier(layers, caches, 2, REFERENCE)
    step = pb.StepRequest(admissions=[pb.Admission(slot=0, start=7, checkpoint=1), pb.Admission(slot=1)])
    with CountedCopies() as copies:
        copier.run([Save(slot=2, checkpoint=1, length=7, folded=7)], step)
    for cache in want:
        for pool in (cache.state, cache.conv) if isinstance(cache, MambaCache) else ():
            pool[0] = pool[2]
    assert_identical(pools_of(caches), pools_of(want))
    assert copies.count == 4


@pytest.mark.parametrize(("kind", "shapes"), [(KVCache, 2), (WindowCache, 1)])
def test_pages_are_copied_in_order_with_one_copy_for_each_shape(kind, shapes):
    layers = make_layers(REFERENCE)
    caches, want = filled_caches(layers, REFERENCE)
    moves = [(1, 4), (4, 0), (2, 1)]
    step = pb.StepRequest(copies=[pb.PageCopy(source=s, target=t, window=kind is WindowCache) for s, t in moves])
    with CountedCopies() as copies:
        Copier(layers, caches, 0, REFERENCE).run([], step)
    for pool in pools_of(cache for cache in want if type(cache) is kind):
        for source, target in moves:
            pool[target] = pool[source]
    assert_identical(pools_of(caches), pools_of(want))
    assert copies.count == shapes * len(moves)
