"""`--kv-cache-dtype` in whole steps: what it saves, and that all that copies pages copies these too."""

import copy

import pytest
import torch

from plait_engine.checking.agreement import compare_steps
from plait_engine.config import KV_DTYPES
from plait_kernels.batch import PAGE_SIZE, KVCache, MambaCache
from plait_kernels.cpu.backend import CpuKernels
from plait_lab.kv_error import kv_errors
from plait_models.checkpoint import Checkpoint
from plait_proto import shard_pb2 as pb
from plait_router.speculation.adaptive import AdaptivePolicy
from plait_server.cache.kinds import pools_of
from plait_server.checking.suite import SHORT, Suite
from plait_server.checking.verify import Verdict, verify
from plait_server.settings import ShardSettings
from plait_server.startup import loading, warmup
from small_models.in_process import Joined, c_kernels, load, tokens_of
from small_models.micro import limits, micro_folder
from small_models.traffic import related_requests


def load_with(folder, value, draft=None, **settings):
    return loading.load(
        ShardSettings(model=folder, draft=draft, device="cpu", kv_dtype=KV_DTYPES[value], **settings), 0
    )[0]


@pytest.mark.parametrize(("value", "entry_bytes", "scale_bytes"), [("bfloat16", 2, 0), ("fp8", 1, 0), ("int8", 1, 4)])
def test_more_tokens_fit_and_the_rings_keep_their_dtype(folders, monkeypatch, value, entry_bytes, scale_bytes):
    monkeypatch.setattr(warmup, "free_bytes", lambda *_, **__: 4 << 20)
    wanted = pb.WarmupRequest(max_total_tokens=1 << 20, max_slots=1, max_prefill_tokens=8)
    default, narrow = (
        warmup.warm_up(load_with(folders.target("hybrid"), each), wanted)[0].caches for each in ("auto", value)
    )
    old, new = (next(cache for cache in caches if isinstance(cache, KVCache)) for caches in (default, narrow))
    dim = old.keys.shape[-1]
    assert len(new.keys) / len(old.keys) == pytest.approx(4 * dim / (entry_bytes * dim + scale_bytes), rel=0.01)
    assert len(old.keys) * PAGE_SIZE > 2000
    assert {pool.dtype for cache in narrow if isinstance(cache, MambaCache) for pool in pools_of(cache)} == {
        torch.float32
    }


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("cohere2", "int8"),
        pytest.param("hybrid", "fp8", marks=pytest.mark.slow),
        pytest.param("hybrid", "int8", marks=pytest.mark.slow),
        pytest.param("cohere2", "float16", marks=pytest.mark.slow),
    ],
)
def test_trees_hits_windows_and_a_drafts_own_pages_change_no_token(folders, name, value):
    requests, answers = related_requests(load_with(folders.target(name), value), 16)
    models = load_with(folders.target(name), value, folders.draft(name, "eagle"), speculate=5)
    policy = AdaptivePolicy(5, 3, "cuda")
    server = Joined(models, prefix_cache=True, draft_size=5, branches=3, prefill=19, policy=policy)
    updates = server.trickle(requests)
    assert tokens_of(updates) == answers
    assert any(update.usage.cached_tokens % PAGE_SIZE for update in updates), "no hit has copied a page"
    assert any(update.usage.accepted_draft_tokens for update in updates)
    pages = [cache for cache in server.runners[0].caches if isinstance(cache, KVCache)]
    assert {cache.keys.dtype for cache in pages} == {getattr(torch, KV_DTYPES[value])}


class LeavesScalesBehind(CpuKernels):
    def keep(self, kept, batch, cache):
        super().keep(kept, batch, KVCache(cache.keys, cache.values) if isinstance(cache, KVCache) else cache)


@pytest.mark.parametrize("kind", [CpuKernels, LeavesScalesBehind])
def test_the_check_passes_int8_pages_and_finds_scales_that_do_not_move(tmp_path, kind):
    kernels = kind()
    kernels.kv_dtype = torch.int8
    models = load(micro_folder(tmp_path, position_embedding_type="rope"), kernels=kernels, random_weights=True)
    outcomes = []
    verify(Suite.of(models, limits(4, 20, 7, 3)).cases(SHORT), Verdict(), outcomes.append)
    assert [outcome.op for outcome in outcomes if outcome.fault] == ["keep_layers"] * (kind is LeavesScalesBehind)


@pytest.mark.slow
@pytest.mark.parametrize("value", ["float16", "bfloat16", "int8", "fp8", "fp8_e5m2"])
def test_whole_steps_agree_with_the_reference(folders, value):
    kernels = copy.copy(c_kernels())
    kernels.kv_dtype = getattr(torch, KV_DTYPES[value])
    with torch.inference_mode():
        agreements = dict(compare_steps(Checkpoint.open(folders.target("cohere2")), kernels))
    assert {name: str(each) for name, each in agreements.items() if not each.holds} == {}


def test_fewer_bits_err_more(folders):
    errors = kv_errors(Checkpoint.open(folders.target("cohere2")), [*range(50)] * 2)
    mean = {error.value: float(error.divergences.mean()) for error in errors}
    assert 0 < mean["float16"] < mean["int8"] < mean["fp8"] < mean["fp8_e5m2"]
