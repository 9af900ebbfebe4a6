"""The Triton back end. Each op runs as the variant that the selector gives it, or else on the reference."""

import subprocess
from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import torch
import triton
from torch import Tensor

from plait_kernels.batch import Batch, KVCache, MambaCache
from plait_kernels.cuda import (
    attention,
    candidates,
    delta_net,
    feed_forward,
    keep,
    linear,
    mamba,
    norms,
    split_norm,
    weights,
)
from plait_kernels.cuda import cutoff as filters
from plait_kernels.cuda import sampling as sampler
from plait_kernels.cuda.flash_attn import has_flash_attention, load_flash_attention
from plait_kernels.cuda.mamba_ssm import has_mamba_ssm, load_mamba_ssm
from plait_kernels.interface import Kernels, KernelsUnavailable
from plait_kernels.operands import MLP, Attention, DeltaNet, Experts, Mamba, Matrix, Norm, Recurrence, Sampling
from plait_kernels.quantization import Quantized
from plait_kernels.reference.unpacking import UnpackingReference
from plait_kernels.variants import NoVariantLeft, Selector, read_catalog

CATALOG = Path(__file__).parent / "catalog"
Op = TypeVar("Op", bound=Callable[..., Any])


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


def _op(method: Op) -> Op:
    @wraps(method)
    def run(self: "TritonKernels", *args: Any, **options: Any) -> Any:
        # Triton launches on the calling thread's current GPU, wherever the tensors are.
        with torch.cuda.device(self.hardware.gpu):
            try:
                return method(self, *args, **options)
            except NoVariantLeft:
                return self.run_on_reference(method.__name__, *args, **options)

    return cast(Op, run)


class TritonKernels(Kernels):
    """Weights, caches and the operands of products have `dtype`. Sums and the residual are fp32."""

    selector: Selector

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        *,
        mamba_ssm: bool = False,
        state_dtype: torch.dtype = torch.float32,
    ) -> None:
        """`mamba_ssm` forces that package's scan on long prefill rows."""
        self.name = "triton+mamba-ssm" if mamba_ssm else "triton"
        self.device = device
        self.cache_dtype = dtype
        self.state_dtype = state_dtype
        # Of what enters a mixer and what leaves Mamba. fp16 lacks the range for the gated output.
        self.mixer_dtype = dtype if dtype == torch.bfloat16 else torch.float32
        self.hardware = find_hardware(device, dtype)
        self.has_fp8 = self.hardware.has_fp8
        self.selector = Selector(
            read_catalog(CATALOG),
            {"dtype": str(dtype).removeprefix("torch.")},
            hopper=self.hardware.architecture >= 9,
            forced="mamba_ssm" if mamba_ssm else None,
        )
        self.flash_attn = load_flash_attention if has_flash_attention(self.hardware.architecture, dtype) else None
        self.mamba_ssm = cache(partial(load_mamba_ssm, dtype)) if mamba_ssm or has_mamba_ssm(dtype) else None
        if self.mamba_ssm and mamba_ssm:
            self.mamba_ssm()  # says now why it cannot run

    def run_on_reference(self, op: str, *args: Any, **options: Any) -> Any:
        """The result has the dtype that the kernels would give, so the next op needs no other build."""
        result = getattr(UnpackingReference(self), op)(*args, **options)
        narrow = dict.fromkeys(("mixer_input", "mamba", "delta_net"), self.mixer_dtype)
        narrow["attention"] = self.cache_dtype
        return result.to(narrow[op]) if op in narrow else result

    def pack(self, weight: Tensor | Quantized, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        return weights.pack(weight, bias, gated, self.device, self.cache_dtype)

    def unpack(self, matrix: Matrix) -> Matrix:
        return weights.unpack(matrix)

    @_op
    def embed(self, tokens: Tensor, table: Matrix, first_token: int, scale: float) -> Tensor:
        return norms.embed(self.selector, tokens, table, first_token, scale)

    @_op
    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return norms.norm(self.selector, x, norm)

    @_op
    def linear(
        self, x: Tensor, matrix: Matrix, *, norm: Norm | None = None, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        return linear.linear(self.selector, x, matrix, norm, residual, scale)

    @_op
    def mixer_input(
        self, x: Tensor, matrix: Matrix, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        return linear.linear(self.selector, x, matrix, norm, residual, dtype=self.mixer_dtype)

    @_op
    def with_squares(self, projected: Tensor, x: Tensor, eps: float) -> Tensor:
        return split_norm.with_squares(self.selector, projected, x, eps)

    @_op
    def finish_split_norm(
        self, total: Tensor, width: int, eps: float, *, bias: Tensor | None, residual: Tensor, scale: float
    ) -> Tensor:
        return split_norm.finish_split_norm(self.selector, total, width, eps, bias, residual, scale)

    @_op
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
        return feed_forward.feed_forward(self.selector, x, mlp, experts, norm, residual, scale)

    @_op
    def run_experts(
        self, x: Tensor, stack: MLP, chosen: Tensor, shares: Tensor, *, residual: Tensor | None = None
    ) -> Tensor:
        return feed_forward.run_experts(self.selector, x, stack, chosen, shares, residual)

    @_op
    def attention(self, qkv: Tensor, layer: Attention, batch: Batch, cache: KVCache) -> Tensor:
        machine = self.hardware.processors, self.flash_attn
        return attention.attention(self.selector, qkv, layer, batch, cache, *machine, self.cache_dtype, self.has_fp8)

    @_op
    def mamba(self, projected: Tensor, layer: Mamba, batch: Batch, cache: MambaCache) -> Tensor:
        return mamba.mamba(self.selector, projected, layer, batch, cache, self.mixer_dtype, self.mamba_ssm)

    @_op
    def delta_net(self, projected: Tensor, layer: DeltaNet, batch: Batch, cache: MambaCache) -> Tensor:
        return delta_net.delta_net(self.selector, projected, layer, batch, cache, self.mixer_dtype)

    def keep(self, kept: Tensor, batch: Batch, cache: KVCache | MambaCache) -> None:
        self.keep_layers(kept, batch, [cache])

    @_op
    def keep_layers(self, kept: Tensor, batch: Batch, caches: Sequence[KVCache | MambaCache]) -> None:
        keep.keep_layers(self.selector, kept, batch, caches)

    @_op
    def fold_layers(self, batch: Batch, layers: Sequence[tuple[Recurrence, MambaCache]]) -> None:
        mamba.fold_layers(self.selector, batch, layers)

    @_op
    def cutoff(self, logits: Tensor, sampling: Sampling) -> Tensor:
        return filters.cutoff(self.selector, logits, sampling)

    @_op
    def sample(
        self, logits: Tensor, sampling: Sampling | None, first_token: int = 0, cutoff: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return sampler.sample(self.selector, logits, sampling, first_token, cutoff)

    @_op
    def candidates(
        self, logits: Tensor, token_ids: Tensor, sampling: Sampling, count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        return candidates.candidates(self.selector, logits, token_ids, sampling, count)
