"""The interpreter accepts code that the compiler refuses, and knows nothing of registers or shared memory."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import plait_kernels
from kernel_cases import wgmma

pytest.importorskip("triton")

SHARED_MEMORY = 99 * 1024  # a block's limit on sm_86 and sm_89, the least from sm_80 on
STACK = 128  # bytes a thread
EVERY_RANGE = ("1x1", "1x4", "4x4", "32x1", "32x4", "128x4", "1x1+100", "1x1+4096", "1t8", "32t17")
# The steps of a group have their tokens, rows and prompt tokens in the same ranges.
SIMILAR_STEPS = [
    ("2x1", "3x1", "4x1"),
    ("5x1", "16x1"),
    ("17x1", "48x1", "64x1"),
    ("65x1", "256x1"),
    ("5x4", "16x3"),
    ("1t3", "1t4"),
    ("1x4+4096", "1x4+3001", "1x3+1025"),
    ("1x1+300", "1x1+1008"),
]
WGMMA_OFF_AND_ON = [
    f"h-tiny:{case}" for case in ("32x1/mixer_input@no-wgmma", "32x1/mixer_input", "64x1/mixer_input@no-wgmma")
]
PROJECTIONS = ("linear", "split", "merged_linear", "grouped_linear")
MIXERS = ("attend", "ring", "fold", "scan", "chunk_terms", "carry", "chunk_output", "delta_ring", "delta_scan")
PUBLISHED = (
    "h-350m", "h-1b", "h-micro", "h-tiny", "h-small", "command-r7b",
    "qwen3.5-0.8b", "qwen3.5-27b", "qwen3.5-35b", "nemotron-nano", "nemotron-super",
)  # fmt: skip
PACKAGES = {"flash_attn", "mamba_ssm"}  # their entries suit no site unless they are installed


def build(architecture, dtype, cases):
    """See `kernel_cases.gpu_build`. Every kernel that uses wgmma is screened on the way."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "kernel_cases.gpu_build", architecture, dtype, *cases]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    compiled = (kernels for case, kernels in report["cases"].items() if not case.endswith("@dry"))
    report["kernels"] = kernels = [kernel for kernels in compiled for kernel in kernels]
    assert [k for k in kernels if k["corrupt"] or k["wgmma"] != (k["descriptors"] > 0)] == []
    assert [k for k in kernels if k["tf32"]] == []
    dependent = architecture.endswith("+dependent")
    assert [k for k in kernels if k["waits"] != dependent or k["starts_early"] != dependent] == []
    return report


def assert_fit(report):
    """What an untuned start runs must suit every GPU. Other variants are skipped where they do not fit."""
    untuned = [kernel for kernel in report["kernels"] if kernel["untuned"]]
    assert [k for k in untuned if k["shared"] > SHARED_MEMORY or k["stack"] > STACK] == []


def assert_similar_steps_share_builds(report):
    """A start checks each site once, and must thereby have run every build that serving will."""
    assert report["cases"]["h-tiny:2x1@dry"]
    later = [f"h-tiny:{step}@dry" for steps in SIMILAR_STEPS for step in steps[1:]]
    assert {case: report["cases"][case] for case in later if report["cases"][case]} == {}


def assert_a_build_without_wgmma_lives_beside_the_normal_one(report):
    without, normal, again = ([k for k in report["cases"][case] if k["tensor_cores"]] for case in WGMMA_OFF_AND_ON)
    assert without and not any(kernel["wgmma"] for kernel in without)
    assert [kernel["wgmma"] for kernel in normal] == [True] * len(without)
    assert again == []


@pytest.mark.parametrize(
    "architecture", ["90+dependent", *(pytest.param(other, marks=pytest.mark.slow) for other in ("80", "90"))]
)
def test_every_catalog_entry_compiles_fits_and_serves_other_token_counts(architecture):
    """One process builds all of these cases, as it takes seconds to start."""
    cases = [
        *(f"h-tiny:{step}@dry" for steps in SIMILAR_STEPS for step in steps),
        *(WGMMA_OFF_AND_ON if architecture != "80" else ()),
        *(f"h-tiny:{step}@entries" for step in ("1x1", "8x1", "32x1", "128x1", "1x1+4096", "1t4")),
        "h-tiny:1t4/attention,mamba,keep_layers",  # trees
        "h-tiny:1x1:int8/embed,feed_forward",
        "h-tiny:1x1:int4-zeros/feed_forward",
        "h-tiny:8x1:nvfp4/mixer_input",
        "h-tiny:1x1+4096:int8/mixer_input@entries",
        "qwen3.5-0.8b:1x1+100/delta_net@entries",
        *(f"nemotron-nano:{step}/run_experts@entries" for step in ("1x1", "1x1+100")),
    ]
    report = build(architecture, "bfloat16", cases)
    assert_fit(report)
    assert [entry for entry in report["unbuilt"] if entry["variant"] not in PACKAGES] == []
    assert_similar_steps_share_builds(report)

    sources = "".join(path.read_text() for path in (Path(plait_kernels.__file__).parent / "cuda").glob("*.py"))
    assert {kernel["name"] for kernel in report["kernels"]} == set(re.findall(r"@kernel\ndef (\w+)", sources))
    products = {f"{name}_kernel" for name in PROJECTIONS + MIXERS}
    on_tensor_cores = {kernel["name"] for kernel in report["kernels"] if kernel["tensor_cores"]}
    assert on_tensor_cores == products | {"norm_and_route_kernel"}  # which has too few tokens for wgmma
    if architecture != "80":
        assert {kernel["name"] for kernel in report["kernels"] if kernel["wgmma"]} == products
        assert_a_build_without_wgmma_lives_beside_the_normal_one(report)


LISTING = """
        /*0100*/                   UMOV UR5, 0x40000040 ;
        /*0110*/                   UMOV UR7, 0x40000040 ;
        /*0120*/                   ULOP3.LUT UR4, UR9, 0x3fff, URZ, 0xc0, !UPT ;
        /*0130*/              @P0  R2UR UR6, R3.reuse ;
        /*0134*/                   ULOP3.LUT UR5, UR5, UR7, URZ, 0x3c, !UPT ;
        /*0138*/                   ULOP3.LUT UR7, UR5, UR7, URZ, 0x3c, !UPT ;
        /*013c*/                   ULOP3.LUT UR5, UR5, UR7, URZ, 0x3c, !UPT ;
        /*0140*/                   HGMMA.64x64x16.F32.BF16 R24, gdesc[UR4], R24 ;
        /*0150*/                   UIADD3.64 UR10, UR6, 0x2, URZ ;
        /*0160*/                   HGMMA.64x64x16.F32.BF16 R24, R4, gdesc[UR8], R24, gsb0 ;
"""


@pytest.mark.parametrize(
    ("old", "new", "corrupt"),
    [
        ("", "", []),
        ("UMOV UR7, 0x40000040", "NOP", ["UR4"]),
        ("UMOV UR7, 0x40000040", "UMOV UR7, URZ", ["UR4"]),
        ("UMOV UR7, 0x40000040", "UMOV UR7, 0x40010040", ["UR4"]),
        ("UMOV UR7, 0x40000040", "R2UR UR7, R3", ["UR4"]),
        ("ULOP3.LUT UR7, UR5, UR7", "ULOP3.LUT UR7, UR5, UR4", ["UR4", "UR6", "UR10"]),
        ("ULOP3.LUT UR4", "ULOP3.LUT UR14", ["UR4"]),
        ("R2UR UR6, R3", "R2UR UR6, R13", ["UR6", "UR10"]),
        ("UIADD3.64 UR10, UR6", "UIADD3.64 UR10, UR16", ["UR10"]),
    ],
)
def test_the_wgmma_screen_finds_each_doctored_descriptor(old, new, corrupt):
    listing = "/*00f0*/ S2R R3, SR_TID.X ;" + LISTING.replace(old, new)
    found = list(wgmma.descriptors(listing))
    assert [descriptor.register for descriptor in found] == ["UR4", "UR6", "UR10"]
    assert [descriptor.register for descriptor in found if descriptor.corrupt] == corrupt


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "scheme"), [("80", "int8"), ("90", "int8"), ("90+dependent", "fp8")])
def test_kernels_for_8_bit_weights_compile_and_fit(architecture, scheme):
    cases = tuple(f"h-small:{step}:{scheme}/embed,mixer_input,linear,feed_forward" for step in EVERY_RANGE)
    assert_fit(build(architecture, "bfloat16", cases))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["80", "90+dependent"])
@pytest.mark.parametrize("scheme", ["int4", "int4-zeros", "nvfp4", "mxfp4"])
def test_kernels_for_4_bit_weights_compile_and_fit(architecture, scheme):
    steps = "1x1", "4x4", "32x1", "32x4", "1x1+4096"
    cases = tuple(f"h-small:{step}:{scheme}/embed,mixer_input,linear,feed_forward" for step in steps)
    assert_fit(build(architecture, "bfloat16", cases))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["80", "90+dependent"])
@pytest.mark.parametrize("shape", PUBLISHED)
def test_every_token_range_of_a_published_shape_compiles_and_fits(shape, architecture):
    assert_fit(build(architecture, "bfloat16", tuple(f"{shape}:{step}" for step in EVERY_RANGE)))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["80", "90"])
def test_every_tile_value_compiles(architecture):
    cases = *(f"h-tiny:{step}@tiles" for step in EVERY_RANGE), "qwen3.5-0.8b:1x4+100/delta_net@tiles"
    assert_fit(build(architecture, "bfloat16", cases))


@pytest.mark.slow
def test_no_kernel_keeps_wgmma_when_it_is_turned_off():
    report = build("90", "bfloat16", ("h-tiny:32x4+4096@no-wgmma", "h-tiny:32x4@no-wgmma"))
    assert [kernel["of"] for kernel in report["kernels"] if kernel["wgmma"]] == []


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["80", "90"])
@pytest.mark.parametrize("state_dtype", ["float16", "bfloat16"])
def test_kernels_for_states_of_16_bits_compile_and_fit(architecture, state_dtype):
    assert_fit(build(architecture, f"bfloat16:{state_dtype}", ("h-small:1x1+100",)))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["80", "90"])
@pytest.mark.parametrize("dtypes", ["bfloat16:int8", "float16:int8", "bfloat16:float8_e4m3fn", "bfloat16:float8_e5m2"])
def test_kernels_for_pages_of_8_bits_compile_and_fit(architecture, dtypes):
    cases = [f"{shape}:1t4+100/attention,keep_layers" for shape in ("h-small", "qwen3.5-0.8b")]
    assert_fit(build(architecture, dtypes.replace(":", ":float32:"), cases))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("shape", ["h-tiny", "odd"])
def test_other_dtypes_and_odd_sizes_compile_without_tf32(shape, dtype):
    report = build("90", dtype, tuple(f"{shape}:{step}" for step in EVERY_RANGE))
    assert [kernel for kernel in report["kernels"] if kernel["shared"] > SHARED_MEMORY] == []
