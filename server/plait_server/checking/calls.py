"""Finds the ops that a loaded model calls, and their operands, by running a few short prompts."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

from torch import Tensor

from plait_kernels.interface import Kernels
from plait_kernels.operands import MLP, Attention, Experts, Matrix, Norm, Recurrence, Rope, Sampling, Screen
from plait_proto import shard_pb2 as pb
from plait_server.cache.pools import PoolSize, pages_for
from plait_server.step.runner import Models, Runner

RECURRENCES = "mamba", "delta_net"
MIXERS = "attention", *RECURRENCES
SAMPLERS = "cutoff", "sample", "candidates"
SCREENING = "screened_logits"
PROJECTIONS = (
    "embed", "norm", "linear", "mixer_input", "feed_forward", "run_experts", "with_squares", "finish_split_norm",
)  # fmt: skip
_PROMPT_TOKENS = 19  # more than one row's samples or guesses, so that a call's length tells which it has


@dataclass(frozen=True)
class Call:
    """One op at one shape."""

    op: str
    label: str
    layers: list[dict[str, Any]]  # the arguments by name, of each such call in a step

    @property
    def takes_prompts(self) -> bool:
        """Otherwise it takes only the tokens that are sampled after."""
        return any(len(next(iter(arguments.values()))) == _PROMPT_TOKENS for arguments in self.layers)

    @property
    def has_quantized_weights(self) -> bool:
        arguments = self.layers[0]
        experts = arguments.get("experts")
        mlps = filter(None, [arguments.get("mlp"), arguments.get("stack"), experts and experts.stack])
        matrices = [arguments.get("matrix"), *(matrix for mlp in mlps for matrix in (mlp.gate_up, mlp.down))]
        return any(matrix and matrix.format for matrix in matrices)


def record_calls(models: Models, width: int, branches: int) -> list[Call]:
    """Every shard must call this. No unchecked variant runs."""
    kernels = models.target.kernels
    pages = pages_for(_PROMPT_TOKENS + 2 * width)
    runner = Runner(replace(models, watcher=None), PoolSize(1, pages, pages, width), branches=branches)
    chunk = pb.Chunk(tokens=[0] * _PROMPT_TOKENS)
    row = pb.Row(chunk=chunk, new_pages=range(pages), next_draft_depth=width - 1 if models.drafter else 0)
    admissions = [pb.Admission(), pb.Admission(temperature=1, top_p=0.9), pb.Admission(scoring=pb.Scoring())]
    if models.target.adapted:
        admissions.append(pb.Admission(adapter=1))

    calls: dict[str, Call] = {}
    with kernels.selector.only_reference() if kernels.selector else nullcontext():
        for admission in admissions:
            with _noting(kernels) as noted:
                runner.step(pb.StepRequest(admissions=[admission], rows=[row]))
            calls = calls | {label: call for label, call in noted.items() if label not in calls}
    runner.link.flush()
    return list(calls.values())


@contextmanager
def _noting(kernels: Kernels) -> Iterator[dict[str, Call]]:
    noted: dict[str, Call] = {}
    inside_an_op = False

    def noting(op: str, run: Callable[..., Any]) -> Callable[..., Any]:
        def note(*args: Any, **options: Any) -> Any:
            nonlocal inside_an_op
            if inside_an_op:
                return run(*args, **options)
            arguments = dict(inspect.signature(getattr(Kernels, op)).bind(kernels, *args, **options).arguments)
            del arguments["self"]
            label = _label(op, arguments)
            noted.setdefault(label, Call(op, label, [])).layers.append(arguments)
            inside_an_op = True
            try:
                return run(*args, **options)
            finally:
                inside_an_op = False

        return note

    with ExitStack() as stack:
        for op in *PROJECTIONS, *MIXERS, *SAMPLERS, SCREENING:
            stack.enter_context(mock.patch.object(kernels, op, noting(op, getattr(kernels, op))))
        yield noted


def _label(op: str, arguments: dict[str, Any]) -> str:
    """All that may change which code runs."""
    words = ((name, _describe(value)) for name, value in arguments.items() if name != "scale")
    return f"{op}({', '.join(f'{name} {word}'.strip() for name, word in words if word is not None)})"


def _describe(value: object) -> str | None:
    match value:
        case Tensor():
            return " ".join([*map(str, value.shape[1:]), _dtype(value)])
        case Matrix():
            return _words(
                f"{value.rows}x{value.inputs}", value.packing or _dtype(value.data), gated=value.gated, bias=value.bias
            )
        case Screen():
            return _describe(value.exact)
        case Norm():
            return _words("layer" if value.centered else "rms", f"in {value.groups} groups" * (value.groups > 1))
        case MLP():
            return f"{_describe(value.gate_up)} then {_describe(value.down)}"
        case Experts():
            return f"{value.top_k} of {value.router.outputs} {_describe(value.stack)}"
        case Rope():
            return _words("rope", interleaved=value.interleaved)
        case Attention():
            heads = f"{value.heads} and {value.kv_heads} heads of {value.head_dim}"
            return _words(
                heads, value.window and f"window {value.window}", *map(_describe, (value.rope, value.qk_norm))
            )
        case Recurrence():
            state = f"{value.groups} groups of state {value.state_size}"
            return f"{value.heads} heads of {value.head_dim}, {state}, {len(value.conv_weight)} taps"
        case Sampling():
            return ""
        case int():
            return str(value)
    return None


def _words(*words: object, **flags: object) -> str:
    present = (name for name, flag in flags.items() if flag is not None and flag is not False)
    return " ".join([*(str(word) for word in words if word), *present])


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
