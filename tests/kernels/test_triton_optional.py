"""The adapters for flash-attn-4 and mamba-ssm, against plain torch models of their documented behaviour.

On a GPU that has the packages, the same histories also run through the real ones.
"""

import importlib.metadata
import importlib.util
import sys
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from kernel_cases import operands
from kernel_cases.histories import Sequences, Step, assert_history_agrees, prefills
from kernel_cases.trees import TreeStep, assert_trees_follow_their_paths
from plait_kernels.batch import Prefill
from plait_kernels.interface import KernelsUnavailable

pytest.importorskip("triton")

from plait_kernels.cuda import mamba
from plait_kernels.cuda.flash_attn import FlashAttention, has_flash_attention, load_flash_attention
from plait_kernels.cuda.mamba_ssm import MambaSsm, load_mamba_ssm
from plait_kernels.variants import Variant

STEPS = [
    Step(prefill={2: 19, 0: 3}),
    Step(decode={0: (3, 2)}, prefill={3: 21, 1: 2, 2: 30}, padding=1),
    Step(decode={2: (2, 1), 3: (1, 1)}),
]


def flash_model(
    q, k, v, *, cu_seqlens_q, max_seqlen_q, seqused_k, max_seqlen_k, page_table, softmax_scale, causal, window_size
):
    """The mask is aligned to the last key, and the window counts the keys to the left of a query's own."""
    assert causal and window_size[1] in (None, 0)
    assert cu_seqlens_q.dtype == seqused_k.dtype == page_table.dtype == torch.int32
    assert (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), seqused_k.max())
    out = torch.full_like(q, torch.nan)
    for (begin, end), used, pages in zip(pairwise(cu_seqlens_q.tolist()), seqused_k.tolist(), page_table, strict=True):
        age = (torch.arange(used - (end - begin), used)[:, None] - torch.arange(used)).to(q.device)
        mask = (age >= 0) & (age <= (used if window_size[0] is None else window_size[0]))
        parts = q[begin:end], k[pages].flatten(0, 1)[:used], v[pages].flatten(0, 1)[:used]
        by_head = (part.float().transpose(0, 1) for part in parts)
        mixed = F.scaled_dot_product_attention(*by_head, mask, scale=softmax_scale, enable_gqa=True)
        out[begin:end] = mixed.transpose(0, 1)
    return out, None


def scan_model(x, dt, a, b, c, chunk_size, *, D, z, initial_states, return_final_states):
    assert return_final_states
    b, c = (part.float().repeat_interleave(len(a) // part.shape[2], dim=2) for part in (b, c))
    state, y = 0 if initial_states is None else initial_states, torch.empty_like(x)
    for t in range(x.shape[1]):
        added = (dt[:, t, :, None] * x[:, t])[..., None] * b[:, t, :, None]
        state = (a * dt[:, t]).exp()[..., None, None] * state + added
        y[:, t] = ((state * c[:, t, :, None]).sum(-1) + D[:, None] * x[:, t]) * F.silu(z[:, t])
    return y, state


def counted(function, calls):
    def wrapper(*args, **options):
        calls.append(function)
        return function(*args, **options)

    return wrapper


def install(kernels, **libraries):
    """Give the back end these libraries, and let them come first wherever they suit, as if they had won a tuning."""
    for name, library in libraries.items():
        setattr(kernels, name, lambda library=library: library)
    selector, best = kernels.selector, kernels.selector.best

    def library_first(site):
        offered = [entry.variant for entry in selector.entries(site) if entry.library]
        selector.tuned |= {str(site): Variant(name) for name in offered if name in libraries}
        return best(site)

    selector.best = library_first


@pytest.mark.parametrize("real", [False, True], ids=["model", "package"])
@pytest.mark.parametrize("window", [None, 7])
def test_flash_attention_takes_the_prefill_rows(triton_kernels, window, real):
    kernels, calls = triton_kernels(torch.float16), []
    if real and kernels.flash_attn is None:
        pytest.skip("needs flash-attn-4 and a GPU that it suits")
    install(kernels, flash_attn=FlashAttention(counted(kernels.flash_attn().varlen if real else flash_model, calls)))
    assert_history_agrees(kernels, operands.attention(3, 1, 64, window=window, rope="halves"), STEPS)
    assert len(calls) == 2


def test_flash_attention_is_not_given_narrow_pages(triton_kernels):
    kernels, calls = triton_kernels(torch.float16), []
    kernels.kv_dtype = torch.int8
    install(kernels, flash_attn=FlashAttention(counted(flash_model, calls)))
    with kernels.selector.watch() as sites:
        assert_history_agrees(kernels, operands.attention(3, 1, 64), STEPS[:1])
    assert calls == []
    assert ["kv=int8" in str(site) for site in sites] == [True]


def test_a_prompt_in_a_graph_stays_on_the_triton_kernel():
    layer, flash = operands.attention(2, 1, 64), FlashAttention(flash_model)
    batch = Sequences(steps := prefills(0, 5)).advance(*steps)
    assert flash.supports(layer, batch)
    assert not flash.supports(layer, replace(batch, prefills=(Prefill(0, 5, -1, -1),)))


def test_other_head_sizes_stay_on_the_triton_kernel(triton_kernels):
    kernels, calls = triton_kernels(torch.float16), []
    install(kernels, flash_attn=FlashAttention(counted(flash_model, calls)))
    assert_history_agrees(kernels, operands.attention(1, 1, 12), STEPS[:1])
    assert not calls


def test_flash_attention_is_offered_only_where_it_is_installed_and_suits(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: [name])
    assert has_flash_attention(9, torch.bfloat16)
    assert not has_flash_attention(9, torch.float32)
    assert not has_flash_attention(8, torch.bfloat16)
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: [])
    assert not has_flash_attention(9, torch.bfloat16)


def test_flash_attention_loads_from_its_cute_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn.cute", SimpleNamespace(flash_attn_varlen_func=flash_model))
    assert load_flash_attention.__wrapped__() == FlashAttention(flash_model)


def test_a_library_is_not_even_loaded_until_it_has_won_or_is_forced(triton_kernels, monkeypatch):
    kernels = triton_kernels(torch.float16)
    kernels.flash_attn = kernels.mamba_ssm = lambda: pytest.fail("loaded")
    monkeypatch.setattr(mamba, "MIN_TOKENS", 2)
    assert_history_agrees(kernels, operands.attention(1, 1, 64), prefills(0, 3))
    assert_history_agrees(kernels, operands.mamba(1, 16, 1, 16), prefills(0, 3))


@pytest.mark.parametrize("real", [False, True], ids=["model", "package"])
def test_mamba_ssm_takes_the_long_prefill_rows(triton_kernels, monkeypatch, real):
    if real and not (torch.cuda.is_available() and importlib.util.find_spec("mamba_ssm")):
        pytest.skip("needs mamba-ssm and a GPU")
    kernels, calls = triton_kernels(torch.float16, mamba_ssm=real), []
    install(kernels, mamba_ssm=MambaSsm(counted(kernels.mamba_ssm().chunk_scan if real else scan_model, calls)))
    monkeypatch.setattr(mamba, "MIN_TOKENS", 19)
    assert_history_agrees(kernels, operands.mamba(4, 16, 2, 16), STEPS)
    assert len(calls) == 3


def test_trees_stay_on_the_triton_kernels_beside_prefill_rows_that_do_not(triton_kernels, monkeypatch):
    kernels, calls = triton_kernels(torch.float16), []
    install(kernels, flash_attn=FlashAttention(counted(flash_model, calls)))
    install(kernels, mamba_ssm=MambaSsm(counted(scan_model, calls)))
    monkeypatch.setattr(mamba, "MIN_TOKENS", 2)
    tree = [0b1, 0b11, 0b101, 0b1101], 3
    history = [TreeStep({0: tree}, prefill={1: 5}), TreeStep({0: tree, 1: tree})]
    assert_trees_follow_their_paths(kernels, operands.attention(2, 1, 64, rope="halves"), history)
    assert_trees_follow_their_paths(kernels, operands.mamba(2, 16, 1, 16), history)
    assert calls == [flash_model, scan_model]


def test_the_flag_forces_mamba_ssm_which_loads_without_its_cuda_extension(triton_kernels, tmp_path, monkeypatch):
    ops = tmp_path / "mamba_ssm/ops/triton"
    ops.mkdir(parents=True)
    (tmp_path / "mamba_ssm/__init__.py").write_text("import an_extension_that_was_never_built")
    (ops / "ssd_combined.py").write_text("def mamba_chunk_scan_combined(*args, **options): raise EOFError")
    monkeypatch.syspath_prepend(tmp_path)

    def loaded():
        return [name for name in sys.modules if name.split(".")[0] == "mamba_ssm"]

    for name in loaded():
        monkeypatch.delitem(sys.modules, name)
    try:
        kernels = triton_kernels(torch.float16, mamba_ssm=True)
        monkeypatch.setattr(mamba, "MIN_TOKENS", 2)
        with pytest.raises(EOFError):
            assert_history_agrees(kernels, operands.mamba(1, 16, 1, 16), prefills(0, 3))
        assert kernels.name.endswith("+mamba-ssm")
        assert "mamba_ssm" not in sys.modules
    finally:
        for name in loaded():
            del sys.modules[name]


def test_mamba_ssm_is_refused_when_missing_or_in_fp32(monkeypatch):
    with pytest.raises(KernelsUnavailable, match="tf32"):
        load_mamba_ssm(torch.float32)
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(KernelsUnavailable, match="not installed"):
        load_mamba_ssm(torch.bfloat16)
