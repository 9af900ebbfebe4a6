"""The Triton back end: which kernels each op launches."""

import subprocess
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from plait_kernels.batch import Batch, KVCache, MambaCache
from plait_kernels.cuda import (
    attention,
    candidates,
    conv,
    experts_few,
    experts_grouped,
    keep,
    kv_store,
    linear,
    norms,
    ssm,
)
from plait_kernels.cuda import cutoff as filters
from plait_kernels.cuda import sampling as sampler
from plait_kernels.cuda.flash_attn import load_flash_attention
from plait_kernels.cuda.mamba_ssm import MIN_TOKENS, load_mamba_ssm
from plait_kernels.interface import Kernels, KernelsUnavailable
from plait_kernels.operands import MLP, Attention, Experts, Mamba, Matrix, Norm, Sampling
from plait_kernels.quantization import Quantized


class Hardware(NamedTuple):
    gpu: int  # -1, which `torch.cuda.device` ignores, in the interpreter
    architecture: int  # the major compute capability
    processors: int
    has_fp8: bool = True


def find_hardware(device: torch.device, dtype: torch.dtype) -> Hardware:
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise KernelsUnavailable(f"the Triton kernels take bfloat16, float16 or float32, not {dtype}")
    interpreted = triton.knobs.runtime.interpret
    if interpreted and dtype == torch.bfloat16:
        raise KernelsUnavailable("Triton's interpreter multiplies bfloat16 wrongly; use float32 or float16")
    if interpreted and device.type == "cpu":
        return Hardware(-1, 0, 4)
    if device.type != "cuda":
        raise KernelsUnavailable(
            f"the Triton kernels need a GPU, not {device}; TRITON_INTERPRET=1 emulates one on a CPU"
        )
    if (device.index or 0) >= torch.cuda.device_count():
        raise KernelsUnavailable(
            f"there is no {device}: torch {torch.__version__} sees {torch.cuda.device_count()} GPUs"
        )
    gpu = torch.cuda.get_device_properties(device)
    if gpu.major < 8:
        raise KernelsUnavailable(f"the Triton kernels need sm_80 or newer, but {gpu.name} is sm_{gpu.major}{gpu.minor}")
    try:
        triton.runtime.driver.active.get_current_target()  # builds Triton's launcher
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        raise KernelsUnavailable(f"Triton needs a C compiler and Python's headers (python3-dev): {error}") from error
    index = torch.cuda.current_device() if device.index is None else device.index
    return Hardware(index, gpu.major, gpu.multi_processor_count, (gpu.major, gpu.minor) >= (8, 9))


class TritonKernels(Kernels):
    """Weights, caches and the operands of products have `dtype`. Sums and the residual are fp32."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        *,
        mamba_ssm: bool = False,
        state_dtype: torch.dtype = torch.float32,
    ) -> None:
        self.device, self.cache_dtype, self.state_dtype = device, dtype, state_dtype
        self.hardware = find_hardware(device, dtype)
        self.has_fp8 = self.hardware.has_fp8
        self.flash_attn = load_flash_attention(self.hardware.architecture, dtype)
        self.mamba_ssm = load_mamba_ssm(dtype) if mamba_ssm else None
        self.name = "triton" + ("+flash-attn" if self.flash_attn else "") + ("+mamba-ssm" if self.mamba_ssm else "")

    def _on_gpu(self) -> torch.cuda.device:
        """Triton launches on the calling thread's current GPU, wherever the tensors are."""
        return torch.cuda.device(self.hardware.gpu)

    def pack(self, weight: Tensor | Quantized, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        return linear.pack(weight, bias, gated, self.device, self.cache_dtype)

    def embed(self, tokens: Tensor, table: Matrix, first_token: int, scale: float) -> Tensor:
        with self._on_gpu():
            return norms.embed(tokens, table, first_token, scale)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        with self._on_gpu():
            return norms.normalize(x, norm, torch.float32)

    def linear(
        self, x: Tensor, matrix: Matrix, *, norm: Norm | None = None, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        with self._on_gpu():
            return linear.linear(x, matrix, norm, residual, scale)

    def feed_forward(
        self,
        x: Tensor,
        mlp: MLP | None,
        experts: Experts | None,
        *,
        norm: Norm,
        residual: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        with self._on_gpu():
            if experts is None:
                assert mlp is not None
                return self._run_mlp(x, mlp, norm, residual, scale)
            if len(x) <= experts_few.MAX_TOKENS:
                return experts_few.feed_forward(x, mlp, experts, norm, residual, scale)
            x = norms.normalize(x, norm, self.cache_dtype)
            if mlp is not None:
                residual = self._run_mlp(x, mlp, None, residual, scale)
            return experts_grouped.run_experts(x, experts, residual, scale)

    def _run_mlp(self, x: Tensor, mlp: MLP, norm: Norm | None, residual: Tensor | None, scale: float) -> Tensor:
        hidden = linear.linear(x, mlp.gate_up, norm, dtype=self.cache_dtype)
        return linear.linear(hidden, mlp.down, None, residual, scale)

    def attention(self, qkv: Tensor, layer: Attention, batch: Batch, cache: KVCache) -> Tensor:
        with self._on_gpu():
            queries = kv_store.store_kv(qkv, layer, batch, cache)
            out = queries.new_empty(len(qkv), layer.heads * layer.head_dim)
            if batch.decode_rows:
                attention.attend_decode(queries, out, layer, batch, cache, self.hardware.processors)
            if batch.prefills and self.flash_attn and self.flash_attn.supports(layer, batch):
                self.flash_attn.attend_prefill(queries, out, layer, batch, cache)
            elif batch.prefills:
                attention.attend_prefill(queries, out, layer, batch, cache)
            return out

    def mamba(self, projected: Tensor, layer: Mamba, batch: Batch, cache: MambaCache) -> Tensor:
        with self._on_gpu():
            inputs = conv.convolve(projected, layer, batch, cache)
            out = projected.new_empty(len(projected), layer.width)
            if batch.decode_rows:
                ssm.verify(projected, inputs, out, layer, batch, cache)
            too_long = MIN_TOKENS if self.mamba_ssm else 1 << 30
            if any(row.length < too_long for row in batch.prefills):
                ssm.scan(projected, inputs, out, layer, batch, cache, too_long)
            for row in batch.prefills:
                if self.mamba_ssm and row.length >= too_long:
                    self.mamba_ssm.scan(projected, inputs, out, layer, row, cache)
            return out

    def keep(self, kept: Tensor, batch: Batch, cache: KVCache | MambaCache) -> None:
        with self._on_gpu():
            if isinstance(cache, KVCache):
                keep.keep_pages(kept, batch, cache)
            else:
                keep.keep_rings(kept, batch, cache)

    def cutoff(self, logits: Tensor, sampling: Sampling) -> Tensor:
        with self._on_gpu():
            return filters.cutoff(logits, sampling)

    def sample(
        self, logits: Tensor, sampling: Sampling | None, first_token: int = 0, cutoff: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        with self._on_gpu():
            return sampler.sample(logits, sampling, first_token, cutoff)

    def candidates(
        self, logits: Tensor, token_ids: Tensor, sampling: Sampling, count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        with self._on_gpu():
            return candidates.candidates(logits, token_ids, sampling, count)
