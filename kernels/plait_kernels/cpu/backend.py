"""The C back end. Weights stay in bf16, 8 or 4 bits if they come so, and activations are fp32."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from plait_kernels.batch import Batch, KVCache, MambaCache
from plait_kernels.cpu.build import build_library
from plait_kernels.cpu.library import Pointer, Structs, address, load_library
from plait_kernels.cpu.packing import PanelMatrix, WeightMemory, overwrite_panels, pack_panels, unpack_panels
from plait_kernels.interface import Kernels
from plait_kernels.operands import MLP, Attention, DeltaNet, Experts, Mamba, Matrix, Norm, Recurrence, Sampling, Screen
from plait_kernels.quantization import GROUP, INT8_FORMAT, Quantized

_LARGEST_ERROR = 2.0**16  # then a head's rows are shorter than 2^30, and no sum in screening.c overflows

_PAGE_FORMATS = {
    torch.float32: "PAGES_FLOAT32",
    torch.float16: "PAGES_FLOAT16",
    torch.bfloat16: "PAGES_BFLOAT16",
    torch.float8_e4m3fn: "PAGES_E4M3",
    torch.float8_e5m2: "PAGES_E5M2",
    torch.int8: "PAGES_INT8",
}


class CpuKernels(Kernels):
    name = "c"
    device = torch.device("cpu")
    cache_dtype = torch.float32

    def __init__(self, compiler: str = "cc", cache: Path | None = None, threads: int | None = None) -> None:
        """The threads belong to the process. By default there are as many as torch has."""
        self._c = load_library(build_library(compiler, cache))
        self._c.plait_start_threads(threads or torch.get_num_threads())
        self._struct = Structs().address
        self._page_formats = {dtype: getattr(self._c, name) for dtype, name in _PAGE_FORMATS.items()}
        self._memory = WeightMemory()

    def pack(self, weight: Tensor | Quantized, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        return pack_panels(weight, bias, gated, self._memory, self._c.plait_band_panels())

    def unpack(self, matrix: Matrix) -> Matrix:
        assert isinstance(matrix, PanelMatrix)
        return unpack_panels(matrix)

    def overwrite(self, matrix: Matrix, block: Tensor, *, row: int, column: int) -> None:
        assert isinstance(matrix, PanelMatrix)
        overwrite_panels(matrix, block, row, column)

    def embed(self, tokens: Tensor, table: Matrix, first_token: int, scale: float) -> Tensor:
        count = tokens.shape[0]
        y = torch.empty(count, table.inputs)
        self._c.plait_embed(address(tokens), self._struct(table), first_token, scale, count, address(y))
        return y

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        y = torch.empty_like(x)
        self._c.plait_norm(address(x), self._struct(norm), *x.shape, address(y))
        return y

    def linear(
        self, x: Tensor, matrix: Matrix, *, norm: Norm | None = None, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        tokens, width = x.shape
        assert width == matrix.inputs
        y = torch.empty(tokens, matrix.outputs)
        operands = self._struct(matrix), self._struct(norm)
        self._c.plait_linear(address(x), *operands, address(residual), scale, tokens, address(y))
        return y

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
        y = torch.empty_like(x)
        operands = self._struct(mlp), self._struct(experts), self._struct(norm)
        self._c.plait_feed_forward(address(x), *operands, address(residual), scale, *x.shape, address(y))
        return y

    def run_experts(
        self, x: Tensor, stack: MLP, chosen: Tensor, shares: Tensor, *, residual: Tensor | None = None
    ) -> Tensor:
        assert chosen.dtype == torch.int32 and isinstance(stack.down, PanelMatrix)
        y = torch.empty_like(x)
        routing = address(chosen), address(shares), stack.down.shape[0], chosen.shape[1]
        self._c.plait_run_experts(address(x), self._struct(stack), *routing, address(residual), len(x), address(y))
        return y

    def attention(self, qkv: Tensor, layer: Attention, batch: Batch, cache: KVCache) -> Tensor:
        y = torch.empty(qkv.shape[0], layer.heads * layer.head_dim)
        operands = self._struct(layer), self._struct(batch), self._struct(cache), self._page_formats[cache.keys.dtype]
        sizes = batch.rows, batch.decode_rows, batch.page_table.shape[1]
        self._c.plait_attention(address(qkv), *operands, *sizes, address(y))
        return y

    def mamba(self, projected: Tensor, layer: Mamba, batch: Batch, cache: MambaCache) -> Tensor:
        return self._recur(self._c.plait_mamba, projected, layer, address(layer.d), batch, cache)

    def delta_net(self, projected: Tensor, layer: DeltaNet, batch: Batch, cache: MambaCache) -> Tensor:
        return self._recur(self._c.plait_delta_net, projected, layer, self._struct(layer.norm), batch, cache)

    def _recur(
        self,
        function: Callable[..., None],
        projected: Tensor,
        layer: Recurrence,
        own: Pointer,
        batch: Batch,
        cache: MambaCache,
    ) -> Tensor:
        """`own` is the operand that only this kind of recurrence has."""
        y = torch.empty(projected.shape[0], layer.width)
        operands = self._struct(layer), own, self._struct(batch), self._struct(cache)
        sizes = batch.rows, batch.decode_rows, layer.conv_weight.shape[0], cache.x.shape[1], cache.conv.shape[1]
        function(address(projected), *operands, *sizes, address(y))
        return y

    def keep(self, kept: Tensor, batch: Batch, cache: KVCache | MambaCache) -> None:
        operands = address(kept), self._struct(batch), self._struct(cache), batch.decode_rows
        if isinstance(cache, KVCache):
            _, _, kv_heads, head_dim = cache.keys.shape
            page_format = self._page_formats[cache.keys.dtype]
            self._c.plait_keep_pages(*operands, batch.page_table.shape[1], kv_heads, head_dim, page_format)
        else:
            (_, ring, heads, head_dim), (_, conv_ring, channels) = cache.x.shape, cache.conv.shape
            self._c.plait_keep_rings(*operands, ring, heads, head_dim, conv_ring, channels)

    def screen(self, head: Matrix) -> Screen | None:
        has_fast_int8 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")  # no other has been timed
        if head.format is not None or not has_fast_int8:
            return None
        groups = -(-head.inputs // GROUP)
        values = torch.empty(head.outputs, groups * GROUP, dtype=torch.int8)
        scales = torch.empty(head.outputs, groups, dtype=torch.bfloat16)
        errors = torch.empty(head.outputs)
        self._c.plait_round_head(self._struct(head), address(values), address(scales), address(errors))
        if not errors.max() < _LARGEST_ERROR:  # NaN too
            return None
        return Screen(head, self.pack(Quantized(values[:, : head.inputs], scales, INT8_FORMAT)), errors)

    def screened_logits(self, x: Tensor, screen: Screen, sampling: Sampling, first_token: int, scale: float) -> Tensor:
        rows, width = x.shape
        assert width == screen.exact.inputs
        logits = torch.empty(rows, screen.exact.outputs)
        operands = self._struct(screen), self._struct(sampling)
        self._c.plait_screened_logits(address(x), *operands, first_token, scale, rows, address(logits))
        return logits

    def cutoff(self, logits: Tensor, sampling: Sampling) -> Tensor:
        cutoffs = torch.empty(logits.shape[0])
        self._c.plait_cutoff(address(logits), self._struct(sampling), *logits.shape, address(cutoffs))
        return cutoffs

    def sample(
        self, logits: Tensor, sampling: Sampling | None, first_token: int = 0, cutoff: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        scores, tokens = torch.empty(logits.shape[0]), torch.empty(logits.shape[0], dtype=torch.int32)
        inputs = address(logits), self._struct(sampling), address(cutoff)
        self._c.plait_sample(*inputs, first_token, *logits.shape, address(scores), address(tokens))
        return scores, tokens

    def candidates(
        self, logits: Tensor, token_ids: Tensor, sampling: Sampling, count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows, columns = logits.shape
        assert token_ids.shape == (columns,) and token_ids.dtype == torch.int32
        results = torch.empty(rows, count), torch.empty(rows, count, dtype=torch.int32), torch.empty(rows)
        inputs = address(logits), address(token_ids), self._struct(sampling)
        self._c.plait_candidates(*inputs, rows, columns, count, *map(address, results))
        return results
