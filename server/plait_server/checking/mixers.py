"""Cases for the mixers: several steps from caches full of NaN, with parameters that make the caches matter."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor

from plait_kernels.interface import Kernels
from plait_kernels.operands import Attention, DeltaNet, Mamba
from plait_models.decoder import Layer, LayerCache
from plait_server.cache.kinds import fill, pools_of
from plait_server.cache.pools import STEPS_BETWEEN_FOLDS, PoolSize, allocate
from plait_server.checking.calls import RECURRENCES, Call
from plait_server.checking.case import TOLERANCES, Case, relative_error
from plait_server.checking.histories import History, Step

_PROMPTS = 301, 1, 27, 60  # before decoding: one whose keys are split, a fresh one, and two that wrap the rings soon
_TIMED_CONTEXT = 512
_TIMED_BYTES = 256 << 20  # of caches: several times any L2
# The reference rounds to the same dtype. But a key that a rotation or a norm leaves beside a tie may round either way.
_KEY_TOLERANCES = TOLERANCES | {torch.int8: 2e-2, torch.float8_e4m3fn: 2**-4, torch.float8_e5m2: 2**-3}


class _MixerCase(Case):
    layers = 1  # that run side by side

    def __init__(self, kernels: Kernels, call: Call, tokens: int, size: str, serving: PoolSize) -> None:
        # These are compiled in, or choose between builds.
        caches = f"rings of {serving.ring}" if call.op in RECURRENCES else f"up to {serving.pages_per_slot} pages"
        super().__init__(kernels, call, tokens, f"{size}, {caches}")
        self._serving = serving
        self._recorded_input: Tensor = next(iter(call.layers[0].values()))
        if call.op in RECURRENCES:
            self.tolerance = max(self.tolerance, TOLERANCES[kernels.state_dtype])
        elif kernels.kv_dtype:
            layer = call.layers[0]["layer"]
            computes_keys = layer.rope or layer.qk_norm
            self.tolerance = max(self.tolerance, _KEY_TOLERANCES[kernels.kv_dtype] if computes_keys else 0)

    @abstractmethod
    def _checked_history(self) -> History: ...

    @abstractmethod
    def _timed_history(self) -> History:
        """Its last step is timed."""

    @cached_property
    def _history(self) -> History:
        return self._checked_history()

    @cached_property
    def _layer(self) -> Attention | Mamba | DeltaNet:
        layer: Attention | Mamba | DeltaNet = self.call.layers[0]["layer"]
        if isinstance(layer, Attention):  # Granite's own scale is so small that random queries would see all keys alike
            norm = layer.qk_norm and replace(layer.qk_norm, weight=1 + 0.2 * self.randn(len(layer.qk_norm.weight)))
            return replace(layer, scale=1.5 * layer.head_dim**-0.5, qk_norm=norm)
        taps = len(layer.conv_weight)
        layer = replace(
            layer,
            conv_weight=self.randn(taps, layer.channels) / taps**0.5,
            conv_bias=0.3 * self.randn(layer.channels),
            dt_bias=0.5 * self.randn(layer.heads) - 2,
            a=-torch.logspace(-1, 1, layer.heads, device=self.kernels.device),  # memories of 1 to 100 tokens
        )
        if isinstance(layer, Mamba):
            return replace(layer, d=0.3 * self.randn(layer.heads))
        # Where q . k cancels, a head's result is mostly rounding error. With its own eps, the norm would blow that up.
        return replace(layer, norm=replace(layer.norm, eps=layer.state_size**-2))

    @cached_property
    def _inputs(self) -> list[list[Tensor]]:
        """For each step and layer."""
        return [[self._random_input(step) for _ in range(self.layers)] for step in self._history.steps]

    @cached_property
    def _want(self) -> Tensor:
        return self._run(self.reference)

    def prepare(self) -> None:
        _ = self._want

    def run(self) -> Tensor:
        return self._run(self.kernels)

    def error(self, got: Tensor) -> float:
        return relative_error(got, self._want)

    def workload(self) -> tuple[Callable[[], object], int]:
        history = self._timed_history()
        step = history.steps[-1]
        one = self._allocate(self.kernels, history, 1, content=0)[0]
        enough = _TIMED_BYTES // sum(pool.nbytes for pool in pools_of(one)) + 1
        caches = self._allocate(self.kernels, history, min(enough, len(self.call.layers)), content=0.1)
        inputs = [self._random_input(step)] * len(caches)
        return lambda: self._run_step(self.kernels, step, inputs, caches), len(caches)

    def _run(self, kernels: Kernels) -> Tensor:
        caches = self._allocate(kernels, self._history, self.layers, content=torch.nan)
        steps = zip(self._history.steps, self._inputs, strict=True)
        return torch.cat(
            [out.float() for step, inputs in steps for out in self._run_step(kernels, step, inputs, caches)]
        )

    def _run_step(self, kernels: Kernels, step: Step, inputs: list[Tensor], caches: list[LayerCache]) -> list[Tensor]:
        if step.only_folds:
            kernels.fold_layers(step.batch, cast(Any, [(self._layer, cache) for cache in caches]))
            return []
        op = getattr(kernels, self.call.op)
        outputs = [op(x, self._layer, step.batch, cache) for x, cache in zip(inputs, caches, strict=True)]
        if step.kept is not None:
            kernels.keep_layers(step.kept, step.batch, caches)
        return [out[: len(out) - step.padding] for out in outputs]

    def _allocate(self, kernels: Kernels, history: History, layers: int, content: float) -> list[LayerCache]:
        caches = allocate([cast(Layer, SimpleNamespace(spec=self._layer))] * layers, history.size, kernels)
        for cache in caches:
            fill(cache, content)
        return caches

    def _random_input(self, step: Step) -> Tensor:
        x = self.randn(len(step.batch.token_rows), self._recorded_input.shape[1])
        x[len(x) - step.padding :] = torch.nan
        return x.to(self._recorded_input.dtype)


class PrefillCase(_MixerCase):
    """A prompt that goes on and a fresh one, then a chunk of each that reads what they have left."""

    def __init__(self, kernels: Kernels, call: Call, tokens: int, serving: PoolSize, *, in_graph: bool) -> None:
        size = f"prompts of {tokens} token{'s' * (tokens > 1)}" + " as in a graph" * in_graph
        super().__init__(kernels, call, tokens, size, serving)
        self._in_graph = in_graph

    def _checked_history(self) -> History:
        fresh = self.tokens // 3
        history = History([self.tokens + 2, fresh + 1], self._serving, self.kernels.device)
        history.prefill({0: 1})
        history.prefill({0: self.tokens - fresh} | ({1: fresh} if fresh else {}), in_graph=self._in_graph)
        for slot in 0, 1:
            history.prefill({slot: 1})
        return history

    def _timed_history(self) -> History:
        history = History([self.tokens], self._serving, self.kernels.device)
        history.prefill({0: self.tokens}, in_graph=self._in_graph)
        return history


class DecodeCase(_MixerCase):
    """Some live rows among empty ones. Their rings fill up, fold, and are read again beside a prompt."""

    def __init__(
        self, kernels: Kernels, call: Call, rows: int, serving: PoolSize, *, width: int, trees: bool = False
    ) -> None:
        kind = "1 token" if width == 1 else f"{'trees' if trees else 'chains'} of {width}"
        super().__init__(kernels, call, rows, f"{rows} row{'s' * (rows > 1)} of {kind}", serving)
        self._width = width
        self._trees = trees

    def _begin(self) -> History:
        prompts = _PROMPTS[: self.tokens]
        ring = self._serving.ring
        if self.call.op in RECURRENCES:
            prompts = tuple(min(tokens, 2 * ring - 1) for tokens in prompts)
        history = History([tokens + 3 * ring for tokens in prompts], self._serving, self.kernels.device)
        for slot, tokens in enumerate(prompts):
            history.prefill({slot: tokens})
        while self.call.op in RECURRENCES and history.lengths[0] - history.folded[0] <= ring // 2:
            history.decode(len(prompts), self._serving.width, accept=True)
        return history

    def _checked_history(self) -> History:
        history = self._begin()
        for fold in False, True, False:
            history.decode(self.tokens, self._width, trees=self._trees, fold=fold)
        history.add_prompt()
        return history

    def _timed_history(self) -> History:
        history = History([_TIMED_CONTEXT + self._width] * self.tokens, self._serving, self.kernels.device)
        history.lengths = [_TIMED_CONTEXT] * self.tokens
        # The rings are at every stage of filling.
        history.folded = [_TIMED_CONTEXT - (row + 6) % (STEPS_BETWEEN_FOLDS + 1) for row in range(self.tokens)]
        history.decode(self.tokens, self._width, trees=self._trees)
        return history


class AllLayersCase(DecodeCase):
    """The ops that take all layers at once must tell the layers apart."""

    layers = 2

    def __init__(self, kernels: Kernels, call: Call, rows: int, serving: PoolSize, op: str) -> None:
        trees = op == "keep_layers"
        super().__init__(kernels, call, rows, serving, width=serving.width if trees else 1, trees=trees)
        self.op = op
        self.size = f"{op} after {self.size}"

    def _checked_history(self) -> History:
        history = self._begin()
        if self._trees:
            history.decode(self.tokens, self._width, trees=True, accept=True)
        else:
            history.fold()
        history.decode(len(history.lengths), 1)
        return history
