"""The interpreter accepts code that the compiler refuses, and knows nothing of registers or shared memory."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import plait_kernels

pytest.importorskip("triton")

SHARED_MEMORY = 99 * 1024  # a block's limit on sm_86 and sm_89, the least from sm_80 on
STACK = 128  # bytes a thread
FIRST_STEPS = ("h-tiny:1x1", "h-tiny:1x4+4096", "h-tiny:1t4")
SIMILAR_STEPS = ("h-tiny:1x1+4097", "h-tiny:1x4+3001", "h-tiny:1t3+3001")
EVERY_TILE = ("1x1", "1x4", "4x4", "32x1", "128x4", "1x1+4096", "1t8", "32t17")


def build(architecture, dtype, cases):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "kernel_cases.gpu_build", str(architecture), dtype, *cases]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def assert_fit(report):
    kernels = [kernel for kernels in report.values() for kernel in kernels]
    assert [k for k in kernels if k["shared"] > SHARED_MEMORY or k["stack"] > STACK or k["tf32"]] == []
    return kernels


@pytest.mark.parametrize("architecture", [pytest.param(80, marks=pytest.mark.slow), 90])
def test_every_kernel_compiles_fits_and_serves_other_token_counts(architecture):
    report = build(architecture, "bfloat16", FIRST_STEPS + SIMILAR_STEPS)
    kernels = assert_fit(report)
    sources = "".join(path.read_text() for path in (Path(plait_kernels.__file__).parent / "cuda").glob("*.py"))
    assert {kernel["name"] for kernel in kernels} == set(re.findall(r"@kernel\ndef (\w+)", sources))
    on_tensor_cores = {kernel["name"] for kernel in kernels if kernel["tensor_cores"]}
    assert on_tensor_cores == {f"{name}_kernel" for name in ("linear", "grouped_linear", "attend", "ring", "scan")}
    assert [report[step] for step in SIMILAR_STEPS] == [[], [], []]


@pytest.mark.parametrize(
    ("architecture", "scheme", "steps"),
    [
        (90, "int8", ("1x1",)),
        *(
            pytest.param(*case, EVERY_TILE, marks=pytest.mark.slow)
            for case in [(80, "int8"), (90, "int8"), (90, "fp8")]
        ),
    ],
)
def test_kernels_for_8_bit_weights_compile_and_fit(architecture, scheme, steps):
    assert_fit(build(architecture, "bfloat16", tuple(f"h-small:{step}:{scheme}" for step in steps)))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("shape", ["h-350m", "h-1b", "h-micro", "h-tiny", "h-small", "command-r7b"])
def test_every_tile_of_a_published_shape_compiles_and_fits(shape, architecture):
    assert_fit(build(architecture, "bfloat16", tuple(f"{shape}:{step}" for step in EVERY_TILE)))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("state_dtype", ["float16", "bfloat16"])
def test_kernels_for_states_of_16_bits_compile_and_fit(architecture, state_dtype):
    assert_fit(build(architecture, f"bfloat16:{state_dtype}", ("h-small:1x1+100",)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("shape", ["h-tiny", "odd"])
def test_other_dtypes_and_odd_sizes_compile_without_tf32(shape, dtype):
    report = build(90, dtype, tuple(f"{shape}:{step}" for step in EVERY_TILE))
    assert [k for kernels in report.values() for k in kernels if k["shared"] > SHARED_MEMORY or k["tf32"]] == []
