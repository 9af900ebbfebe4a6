"""Compile for a GPU that is not there: `python -m kernel_cases.gpu_build ARCH DTYPE[:STATE] SHAPE:STEP...`.

The real launch code runs on meta tensors, and Triton's own launcher specialises and compiles each kernel. It needs a
process of its own, because the interpreter is chosen when Triton is imported.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from kernel_cases import operands
from kernel_cases.compare import place
from kernel_cases.histories import ints, nan_cache, op_and_width
from plait_kernels.batch import Batch, Prefill
from plait_kernels.cuda import backend


class Shape(NamedTuple):
    width: int
    inner: int
    attention: tuple[int, int, int]  # heads, KV heads, head_dim
    mamba: tuple[int, int] | None = None  # heads, head_dim
    experts: tuple[int, int, int] | None = None  # inner width, count, top_k
    vocab: int = 100352
    cohere: bool = False


SHAPES = {
    "h-350m": Shape(768, 2048, (12, 4, 64), (48, 32)),
    "h-1b": Shape(1536, 4096, (12, 4, 128), (48, 64)),
    "h-micro": Shape(2048, 8192, (32, 8, 64), (64, 64)),
    "h-tiny": Shape(1536, 1024, (12, 4, 128), (48, 64), (512, 64, 6)),
    "h-small": Shape(4096, 1536, (32, 8, 128), (128, 64), (768, 72, 10)),
    "command-r7b": Shape(4096, 14336, (32, 8, 128), vocab=256000, cohere=True),
    "odd": Shape(50, 27, (3, 1, 12), (3, 5), (19, 5, 2), vocab=259, cohere=True),
}


def make_batch(step):
    """ "3x4" is 3 decode rows of 4 tokens, "3t4" makes them trees, and "3x4+100" adds a prefill row of 100."""
    rows, width, prefill = (int(number or 0) for number in re.fullmatch(r"(\d+)[xt](\d+)\+?(\d*)", step).groups())
    prefills = (Prefill(rows * width, prefill, rows, 0),) if prefill else ()
    count, tokens = rows + len(prefills), rows * width + prefill
    # Views into one buffer, so that their alignment changes from step to step.
    sizes = [count + 1, count, count, count, count, tokens, tokens]
    *parts, lineage = ints([0] * sum(sizes)).split(sizes)
    return Batch(*parts, torch.empty(256, 8192, dtype=torch.int32), width, prefills, lineage if "t" in step else None)


def run_step(kernels, shape, batch, scheme=None):
    """Each op of a model's step, once."""
    width, tokens, stored = shape.width, len(batch.token_rows), {"dtype": scheme or torch.bfloat16}
    norm, head = (
        operands.norm(width, centered=shape.cohere),
        place(operands.matrix(shape.vocab, width, **{} if scheme == "fp8" else stored), kernels),
    )
    options = {"window": 4096, "rope": "interleaved", "qk_norm": "centered"} if shape.cohere else {}
    mixers = [operands.attention(*shape.attention, **options)]
    if shape.mamba:
        mixers.append(operands.mamba(*shape.mamba, 1, 128))

    # The rings hold two steps' tokens.
    pools = SimpleNamespace(pages=1 << 20, ring=max(20, 2 * batch.decode_width), widest=max(4, batch.decode_width))

    x = kernels.embed(batch.token_rows, head, 0, 12.0)
    for layer in mixers:
        op, projected = op_and_width(layer)
        cache = nan_cache(layer, pools, kernels)
        y = kernels.linear(x, place(operands.matrix(projected, width, **stored), kernels), norm=norm)
        y = getattr(kernels, op)(y, layer, batch, cache)
        if batch.lineage is not None:
            kernels.keep(batch.starts[: batch.decode_rows], batch, cache)
        gated_norm = operands.norm(y.shape[1]) if op == "mamba" else None
        x = kernels.linear(y, place(operands.matrix(width, y.shape[1], **stored), kernels), norm=gated_norm, residual=x)
    mlp = place(operands.mlp(width, shape.inner, **stored), kernels)
    experts = place(shape.experts and operands.experts(width, *shape.experts, **stored), kernels)
    x = kernels.feed_forward(x, mlp, experts, norm=norm, residual=x, scale=0.22)

    samples = tokens - sum(row.length - 1 for row in batch.prefills)
    logits, sampling = kernels.linear(x[:samples], head, norm=norm), operands.sampling([(1.0, 5, 0.9)] * samples)
    sampling = replace(sampling, top_k=torch.empty(2 * samples, dtype=torch.int32)[samples:])
    kernels.sample(logits, sampling, 0, kernels.cutoff(logits, sampling))
    if batch.lineage is not None:
        kernels.candidates(logits, torch.empty(shape.vocab, dtype=torch.int32), sampling, 4)


def describe(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "name": compiled.name,
        "constants": [value for value in compiled.src.constants.values() if isinstance(value, int)],
        "shared": compiled.metadata.shared,
        "registers": registers,
        "stack": stack,  # bytes a thread, which is where registers spill
        "tensor_cores": "mma" in compiled.asm["ptx"],
        "tf32": "tf32" in compiled.asm["ptx"],
    }


def build(architecture, dtype, state_dtype, cases):
    """For each case, the kernels that no earlier case had compiled."""
    target = GPUTarget("cuda", architecture, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    launch, seen, report = triton.JITFunction.run, set(), {}

    def compile_only(kernel, *args, grid, warmup, **options):
        assert grid[0] < 1 << 31 and all(size < 1 << 16 for size in grid[1:]), (kernel, grid)
        compiled = launch(kernel, *args, grid=grid, warmup=True, **options)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            report[case].append(describe(compiled))

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(backend, "find_hardware", return_value=backend.Hardware(-1, 0, 132)),
        torch.device("meta"),
    ):
        kernels = backend.TritonKernels(torch.device("meta"), dtype, state_dtype=state_dtype)
        for case in cases:
            report[case] = []
            shape, step, *scheme = case.split(":")
            run_step(kernels, SHAPES[shape], make_batch(step), *scheme)
    return report


if __name__ == "__main__":
    dtypes = [getattr(torch, name) for name in f"{sys.argv[2]}:float32".split(":")[:2]]
    print(json.dumps(build(int(sys.argv[1]), *dtypes, sys.argv[3:])))
