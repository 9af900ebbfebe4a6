"""Compile for a GPU that is not there: `python -m kernel_cases.gpu_build ARCH[+dependent] DTYPES CASE...`.

DTYPES is DTYPE[:STATE[:KV]].
A case is SHAPE:STEP[:SCHEME][/OP,OP][@MODE]. It may name some ops to build alone. Its mode says which variants:

    untuned    the one that a start would choose (the default)
    no-wgmma   that one, without wgmma
    dry        that one, but its new builds are only listed
    entries    the default of each catalog entry that no earlier case has built
    tiles      the default of every entry that suits the site, and each other value of each of its tiles

The real launch code runs on meta tensors, and Triton's own launcher specialises and compiles each kernel. It needs a
process of its own, because the interpreter is chosen when Triton is imported.
"""

import hashlib
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from kernel_cases import operands, wgmma
from kernel_cases.compare import place
from kernel_cases.histories import ints, nan_cache, op_and_width
from plait_kernels.batch import Batch, Prefill
from plait_kernels.cuda import backend
from plait_kernels.variants import read_catalog

LAUNCH = triton.JITFunction.run


class Shape(NamedTuple):
    width: int
    inner: int
    attention: tuple[int, int, int]  # heads, KV heads, head_dim
    mamba: tuple[int, int] | None = None  # heads, head_dim
    experts: tuple[int, int, int] | None = None  # inner width, count, top_k
    vocab: int = 100352
    cohere: bool = False
    groups: int = 1  # of Mamba, or DeltaNet's key heads
    delta_net: int | None = None  # value heads. It comes with Qwen3.5's attention, and without a fused shared MLP.
    squared_relu: int | None = None  # the width that such experts read. Then the model chooses them.


SHAPES = {
    "h-350m": Shape(768, 2048, (12, 4, 64), (48, 32)),
    "h-1b": Shape(1536, 4096, (12, 4, 128), (48, 64)),
    "h-micro": Shape(2048, 8192, (32, 8, 64), (64, 64)),
    "h-tiny": Shape(1536, 1024, (12, 4, 128), (48, 64), (512, 64, 6)),
    "h-small": Shape(4096, 1536, (32, 8, 128), (128, 64), (768, 72, 10)),
    "command-r7b": Shape(4096, 14336, (32, 8, 128), vocab=256000, cohere=True),
    "qwen3.5-0.8b": Shape(1024, 3584, (8, 2, 256), vocab=248320, groups=16, delta_net=16),
    "qwen3.5-27b": Shape(5120, 17408, (24, 4, 256), vocab=248320, groups=16, delta_net=48),
    "qwen3.5-35b": Shape(2048, 512, (16, 2, 256), None, (512, 256, 8), 248320, groups=16, delta_net=32),
    "nemotron-nano": Shape(2688, 3712, (32, 2, 128), (64, 64), (1856, 128, 6), 131072, groups=8, squared_relu=2688),
    "nemotron-super": Shape(4096, 5376, (32, 2, 128), (128, 64), (2688, 512, 22), 131072, groups=8, squared_relu=1024),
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


def run_step(kernels, call, shape, batch, scheme=None):
    """Each op of a model's step, once, as `call(op, *args, **options)`."""
    width, tokens, stored = shape.width, len(batch.token_rows), {"dtype": scheme or torch.bfloat16}
    norm, head = (
        operands.norm(width, centered=shape.cohere),
        place(operands.matrix(shape.vocab, width, **{} if scheme == "fp8" else stored), kernels),
    )
    options = {"window": 4096, "rope": "interleaved", "qk_norm": "centered"} if shape.cohere else {}
    options = {"rope": "halves", "qk_norm": "rms"} if shape.delta_net else options
    mixers = [operands.attention(*shape.attention, **options)]
    if shape.mamba:
        mixers.append(operands.mamba(*shape.mamba, shape.groups, 128))
    if shape.delta_net:
        mixers.append(operands.delta_net(shape.delta_net, 128, shape.groups, 128))

    # The rings hold two steps' tokens.
    pools = SimpleNamespace(pages=1 << 20, ring=max(20, 2 * batch.decode_width), widest=max(4, batch.decode_width))

    x = call("embed", batch.token_rows, head, 0, 12.0)
    for layer in mixers:
        op, projected = op_and_width(layer)
        cache = nan_cache(layer, pools, kernels)
        y = call("mixer_input", x, place(operands.matrix(projected, width, **stored), kernels), norm=norm)
        y = call(op, y, layer, batch, cache)
        if batch.lineage is not None:
            call("keep_layers", batch.starts[: batch.decode_rows], batch, [cache])
        gated_norm = operands.norm(y.shape[1], groups=shape.groups) if op == "mamba" else None
        back = place(operands.matrix(width, y.shape[1], **stored), kernels)
        x = call("linear", y, back, norm=gated_norm, residual=x, scale=0.22)
        if op == "mamba":  # as on several shards
            total = call("with_squares", x, y, 1e-5)
            x = call("finish_split_norm", total, 2 * y.shape[1], 1e-5, bias=None, residual=x, scale=0.22)
        if op != "attention" and batch.decode_width == 1 and not batch.prefills and batch.lineage is None:
            call("fold_layers", batch, [(layer, cache)])
    x = run_feed_forward(kernels, call, shape, x, norm, stored)

    samples = tokens - sum(row.length - 1 for row in batch.prefills)
    logits = call("linear", call("norm", x[:samples], norm), head)
    sampling = operands.sampling([(1.0, 5, 0.9)] * samples)
    sampling = replace(sampling, top_k=torch.empty(2 * samples, dtype=torch.int32)[samples:])
    call("sample", logits, sampling, 0, call("cutoff", logits, sampling))
    if batch.lineage is not None:
        call("candidates", logits, torch.empty(shape.vocab, dtype=torch.int32), sampling, 4)


def run_feed_forward(kernels, call, shape, x, norm, stored):
    width = shape.width
    if shape.squared_relu:
        inner = call("linear", x, place(operands.matrix(shape.inner, width, **stored), kernels), norm=norm)
        x = call("linear", inner, place(operands.matrix(width, shape.inner, **stored), kernels), residual=x)
        stack, *choice = operands.chosen_experts(len(x), shape.squared_relu, *shape.experts, gated=False, **stored)
        residual = x if shape.squared_relu == width else None
        call("run_experts", x.new_empty(len(x), shape.squared_relu), place(stack, kernels), *choice, residual=residual)
        return x
    mlp = place(operands.mlp(width, shape.inner, **stored), kernels)
    experts = place(shape.experts and operands.experts(width, *shape.experts, **stored), kernels)
    if experts and shape.delta_net:
        call("feed_forward", x, mlp, None, norm=norm)
        mlp = None
    return call("feed_forward", x, mlp, experts, norm=norm, residual=x, scale=0.22)


def disassemble(compiled, tool, option):
    """The listing is kept in Triton's cache, as the kernel is, because nvdisasm takes half a second for each."""
    identity = hashlib.sha256(compiled.asm["cubin"] + f"{tool.path} {tool.version} {option}".encode())
    cache = get_cache_manager(identity.hexdigest())
    if path := cache.get_file("listing"):
        return Path(path).read_text()
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        listing = subprocess.check_output([tool.path, option, cubin.name], text=True)
    cache.put(listing, "listing", binary=False)
    return listing


def describe(compiled):
    tools, ptx = triton.knobs.nvidia, compiled.asm["ptx"]
    usage = disassemble(compiled, tools.cuobjdump, "-res-usage")
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    uses_wgmma = "wgmma.mma_async" in ptx
    descriptors = list(wgmma.descriptors(disassemble(compiled, tools.nvdisasm, "-c"))) if uses_wgmma else []
    return {
        "name": compiled.name,
        "constants": [value for value in compiled.src.constants.values() if isinstance(value, int)],
        "shared": compiled.metadata.shared,
        "registers": registers,
        "stack": stack,  # bytes a thread, which is where registers spill
        "tensor_cores": "mma" in ptx,
        "tf32": "tf32" in ptx,
        "wgmma": uses_wgmma,
        "descriptors": len(descriptors),
        "corrupt": [descriptor for descriptor in descriptors if descriptor.corrupt],
        "waits": "griddepcontrol.wait" in ptx,
        "starts_early": compiled.metadata.launch_pdl,
    }


def tile_values(entry):
    """The entry's default, and then each variant that differs from it in one tile."""
    default = entry.default
    yield default
    for name, sizes in entry.tiles.items():
        yield from (replace(default, tiles={**default.tiles, name: size}) for size in sizes[1:])


def only_compile(kernel, *args, grid, warmup, **options):
    assert grid[0] < 1 << 31 and all(size < 1 << 16 for size in grid[1:]), (kernel, grid)
    return LAUNCH(kernel, *args, grid=grid, warmup=True, **options)


class Builder:
    """Finds an op's sites with launches that do nothing, and then runs it with each variant that is wanted."""

    def __init__(self, kernels):
        self.kernels = kernels
        self.unbuilt = [(op, entry) for op, entries in read_catalog(backend.CATALOG).items() for entry in entries]
        self.built = []
        self._by_hash = {}
        self._listed = set()

    def call(self, mode, only, op, *args, **options):
        run = partial(getattr(self.kernels, op), *args, **options)
        result, sites = self._find_sites(run, {})
        assert sites, f"{op} has no variant, so it ran on the reference"
        if only and op not in only:
            return result
        if mode == "dry":
            self._list(run)
            return result
        if mode == "no-wgmma":
            self._build(run, {site: replace(variant, wgmma=False) for site, variant in sites.items()}, untuned=False)
            return result
        for site, chosen in sites.items():
            for variant in self._variants(mode, site, chosen):
                untuned = variant == replace(chosen, dependent=False)
                libraries = self._libraries(self._find_sites(run, {site: variant})[1])
                self._build(run, libraries | {site: variant}, untuned=untuned)
        return result

    def _prefer(self, variants):
        selector = self.kernels.selector
        selector.prefer({str(site): variant for site, variant in variants.items()}, dependent=selector.wants_dependent)

    def _find_sites(self, run, variants):
        self._prefer(variants)
        with mock.patch.object(triton.JITFunction, "run"), self.kernels.selector.watch() as sites:
            return run(), sites

    def _libraries(self, sites):
        """A library needs no build, so it stands in at an op's other sites."""
        entries = self.kernels.selector.entries
        return {site: entry.default for site in sites for entry in entries(site) if entry.library}

    def _list(self, run):
        def skip_compiling(key, fn, **_):
            if (fn.name, key) not in self._listed:
                self._listed.add((fn.name, key))
                self.built.append({"name": fn.name, "key": str(key)})
            return True

        with (
            mock.patch.object(triton.knobs.runtime, "jit_cache_hook", skip_compiling),
            mock.patch.object(triton.JITFunction, "run", only_compile),
        ):
            run()

    def _variants(self, mode, site, chosen):
        entries = self.kernels.selector.entries(site)
        if mode == "untuned":
            entries = [entry for entry in entries if entry.default == replace(chosen, dependent=False)]
        if mode == "entries":
            entries = [entry for entry in entries if (site.op, entry) in self.unbuilt]
        for entry in entries:
            if (site.op, entry) in self.unbuilt:
                self.unbuilt.remove((site.op, entry))
            yield from tile_values(entry) if mode == "tiles" else [entry.default]

    def _build(self, run, variants, untuned):
        origin = [f"{site}: {variant}" for site, variant in variants.items()]

        def compile_and_describe(*args, **options):
            compiled = only_compile(*args, **options)
            if compiled.hash not in self._by_hash:
                self._by_hash[compiled.hash] = describe(compiled) | {"of": origin, "untuned": False}
                self.built.append(self._by_hash[compiled.hash])
            self._by_hash[compiled.hash]["untuned"] |= untuned

        self._prefer(variants)
        with mock.patch.object(triton.JITFunction, "run", compile_and_describe):
            run()


def pretend_gpu(architecture):
    target = GPUTarget("cuda", architecture, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )


def build(architecture, dependent, dtype, state_dtype, kv_dtype, cases):
    """For each case, the kernels that no earlier case had compiled. Also, the entries that no case has built."""
    pretend_gpu(architecture)
    hardware, report = backend.Hardware(-1, architecture // 10, 132, has_fp8=architecture >= 89), {}
    with mock.patch.object(backend, "find_hardware", return_value=hardware), torch.device("meta"):
        kernels = backend.TritonKernels(torch.device("meta"), dtype, state_dtype=state_dtype)
        kernels.kv_dtype = kv_dtype
        kernels.flash_attn = kernels.mamba_ssm = None  # which cannot run on meta tensors
        kernels.selector.prefer({}, dependent=dependent)
        builder = Builder(kernels)
        for case in cases:
            report[case] = builder.built = []
            workload, _, mode = case.partition("@")
            workload, _, ops = workload.partition("/")
            shape, step, *scheme = workload.split(":")
            call = partial(builder.call, mode or "untuned", ops and ops.split(","))
            run_step(kernels, call, SHAPES[shape], make_batch(step), *scheme)
    unbuilt = [{"op": op, "variant": entry.variant, "when": entry.when} for op, entry in builder.unbuilt]
    return {"cases": report, "unbuilt": unbuilt}


if __name__ == "__main__":
    architecture, _, dependent = sys.argv[1].partition("+")
    given = [getattr(torch, name) for name in sys.argv[2].split(":")]
    dtypes = given + [None, torch.float32, None][len(given) :]
    print(json.dumps(build(int(architecture), bool(dependent), *dtypes, sys.argv[3:])))
