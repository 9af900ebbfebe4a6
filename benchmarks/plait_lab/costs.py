"""What a step must read and compute, and the kernels that it launches. It is traced without a GPU or weights."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from triton.runtime.jit import KernelInterface

from plait_kernels.batch import Batch, KVCache, MambaCache, Prefill
from plait_kernels.cuda import backend
from plait_kernels.cuda.weights import weight_of
from plait_kernels.operands import MLP, Attention, DeltaNet, Experts, Mamba, Matrix, Recurrence
from plait_kernels.quantization import Scheme
from plait_models.checkpoint import Checkpoint
from plait_models.loader import Loader
from plait_models.sharding import Ranks
from plait_models.weights import RandomWeights
from plait_server.cache.pools import STEPS_BETWEEN_FOLDS, PoolSize, allocate
from plait_server.sampling.sampler import sample
from plait_server.step.inputs import Shape, unpack
from plait_server.step.packing import pack

_META = torch.device("meta")
_H100 = backend.Hardware(gpu=-1, architecture=0, processors=132)


class Load(NamedTuple):
    rows: int
    context: int  # tokens that each row already has; with none, the one row is a prompt
    tokens: int = 1  # in each row
    experts: float | None = None  # distinct ones in a layer; by default as many as uniform routing gives


@dataclass
class Cost:
    """Only what no kernel could avoid: activations count for nothing."""

    weight_bytes: float = 0
    cache_bytes: float = 0
    flops: float = 0
    launches: int = 0

    def least_seconds(self, bytes_a_second: float, flops_a_second: float) -> float:
        return max((self.weight_bytes + self.cache_bytes) / bytes_a_second, self.flops / flops_a_second)


class _NoWeights(RandomWeights):
    def _open(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, device=_META)


@dataclass
class _Meter:
    load: Load
    cost: Cost = field(default_factory=Cost)

    def multiply(self, matrix: Matrix, tokens: float, copies: float = 1) -> None:
        weights = matrix.rows * matrix.inputs
        stored_bytes = sum(part.nbytes for part in weight_of(matrix) if isinstance(part, Tensor))
        stored_rows = matrix.data.shape[:-1].numel()  # of a whole stack
        self.cost.weight_bytes += copies * matrix.rows * stored_bytes / stored_rows
        self.cost.flops += 2 * tokens * weights


class _MeteredKernels(backend.TritonKernels):
    meter: _Meter

    def linear(self, x: Tensor, matrix: Matrix, **options: Any) -> Tensor:
        self.meter.multiply(matrix, len(x))
        return super().linear(x, matrix, **options)

    def mixer_input(self, x: Tensor, matrix: Matrix, **options: Any) -> Tensor:
        self.meter.multiply(matrix, len(x))
        return super().mixer_input(x, matrix, **options)

    def feed_forward(self, x: Tensor, mlp: MLP | None, experts: Experts | None, **options: Any) -> Tensor:
        for matrix in (mlp.gate_up, mlp.down) if mlp else ():
            self.meter.multiply(matrix, len(x))
        if experts:
            self.meter.multiply(experts.router, len(x))
            self._count_experts(experts.stack, len(x), experts.top_k)
        return super().feed_forward(x, mlp, experts, **options)

    def run_experts(self, x: Tensor, stack: MLP, chosen: Tensor, shares: Tensor, **options: Any) -> Tensor:
        self._count_experts(stack, len(x), top_k=chosen.shape[1])
        return super().run_experts(x, stack, chosen, shares, **options)

    def _count_experts(self, stack: MLP, tokens: int, top_k: int) -> None:
        count = len(stack.down.data)
        distinct = self.meter.load.experts or count * (1 - (1 - top_k / count) ** tokens)
        for matrix in stack.gate_up, stack.down:
            self.meter.multiply(matrix, tokens * top_k, distinct)

    def attention(self, qkv: Tensor, layer: Attention, batch: Batch, cache: KVCache) -> Tensor:
        (rows, context, tokens, _), cost = self.meter.load, self.meter.cost
        seen = [min(context + at + 1, layer.window or context + tokens) for at in range(tokens)]
        cost.cache_bytes += rows * seen[-1] * 2 * cache.keys[0, 0].nbytes
        cost.flops += rows * sum(seen) * 4 * layer.heads * layer.head_dim
        return super().attention(qkv, layer, batch, cache)

    def mamba(self, projected: Tensor, layer: Mamba, batch: Batch, cache: MambaCache) -> Tensor:
        self._count_state(layer, cache, len(projected), products=2)
        return super().mamba(projected, layer, batch, cache)

    def delta_net(self, projected: Tensor, layer: DeltaNet, batch: Batch, cache: MambaCache) -> Tensor:
        self._count_state(layer, cache, len(projected), products=3)
        return super().delta_net(projected, layer, batch, cache)

    def _count_state(self, layer: Recurrence, cache: MambaCache, tokens: int, products: int) -> None:
        """A decode row reads its state and half a ring, and now and then writes the state. A prompt writes it once."""
        load, state, ring = self.meter.load, cache.state[0].nbytes, cache.x[0].nbytes + cache.b[0].nbytes
        decoding = state + ring / 2 + state / (STEPS_BETWEEN_FOLDS + 1)
        self.meter.cost.cache_bytes += load.rows * (decoding if load.context else state)
        self.meter.cost.flops += 2 * products * tokens * layer.width * layer.state_size


class Tracer:
    def __init__(
        self, checkpoint: Checkpoint, state_dtype: torch.dtype = torch.float32, scheme: Scheme | None = None
    ) -> None:
        with mock.patch.object(backend, "find_hardware", return_value=_H100):
            self._kernels = _MeteredKernels(_META, checkpoint.dtype, state_dtype=state_dtype)
        loader = Loader(_NoWeights(checkpoint.folder, _META), self._kernels, Ranks(), checkpoint.dtype, scheme=scheme)
        self.target = checkpoint.architecture().load(loader)

    def cost(self, load: Load) -> Cost:
        """Of the model and unfiltered sampling."""
        target, tokens, self._kernels.meter = self.target, load.rows * load.tokens, (meter := _Meter(load))
        samples, width = (tokens, load.tokens) if load.context else (1, 1)
        prefills = () if load.context else (Prefill(0, tokens, 0, 0),)
        shape = Shape(load.rows, tokens, samples, 0, width, False, 0, False, prefills)
        tables = torch.empty(1, load.rows, 8192, dtype=torch.int32, device=_META)
        inputs = unpack(pack([], shape).to(_META), shape, tables)
        caches = allocate(target.layers, PoolSize(load.rows, 1, 1, width), self._kernels)
        with mock.patch.object(KernelInterface, "__getitem__") as launches:
            hidden = target.forward(inputs.tokens, inputs.batch, caches)
            sample(target.logits(*inputs.at_samples(hidden)), target.lm_head, inputs.sampling, filtered=False)
        meter.cost.launches = launches.call_count
        return meter.cost
