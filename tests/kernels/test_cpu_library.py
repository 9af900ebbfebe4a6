"""The binding of the C kernels, which takes every layout from the header."""

import dataclasses
import runpy
import shutil
import subprocess
from types import SimpleNamespace

import psutil
import pytest
import torch

from kernel_cases import operands
from kernel_cases.compare import REFERENCE
from plait_kernels.cpu.backend import CpuKernels
from plait_kernels.cpu.build import FLAGS, SOURCES, build_library
from plait_kernels.cpu.library import _ffi, load_library
from plait_kernels.interface import KernelsUnavailable


def with_first_field(norm, name):
    fields = {name: 7} | vars(norm)
    return dataclasses.make_dataclass("Norm", list(fields), eq=False)(**fields)


def test_a_new_field_in_a_dataclass_moves_no_other():
    x = torch.randn(2, 16)
    norm = operands.norm(16, centered=True, groups=2)
    torch.testing.assert_close(CpuKernels().norm(x, with_first_field(norm, "added")), REFERENCE.norm(x, norm))


def test_a_new_field_in_the_header_is_filled_by_name_or_refused(tmp_path):
    copy = shutil.copytree(SOURCES, tmp_path / "cpu")
    header = (copy / "library.h").read_text()
    assert header.count("const float *weight;") == 1
    (copy / "library.h").write_text(header.replace("const float *weight;", "int32_t added; const float *weight;"))
    sources = ["linear.c", "quantized.c", "threads.c"]  # all that a norm needs
    subprocess.run(["cc", *FLAGS, "-O0", *sources, "-o", "kernels.so", "-lm"], cwd=copy, check=True)
    binding = SimpleNamespace(**runpy.run_path(copy / "library.py"))
    library = binding.load_library(copy / "kernels.so")
    structs = binding.Structs()
    x = torch.randn(2, 16)
    y = torch.empty_like(x)
    norm = operands.norm(16, centered=True, groups=2)

    with pytest.raises(AttributeError, match="'Norm' object has no attribute 'added'"):
        structs.address(norm)
    extended = with_first_field(norm, "added")
    library.plait_norm(binding.address(x), structs.address(extended), 2, 16, binding.address(y))
    torch.testing.assert_close(y, REFERENCE.norm(x, norm))


@pytest.mark.parametrize(
    ("operand", "message"),
    [
        (operands.attention(1, 1, 16), r"must be a pointer to same type, not cdata 'Attention \*'"),
        (dataclasses.replace(operands.norm(16), groups=1.5), "integer"),
        (dataclasses.make_dataclass("Stranger", [], eq=False)(), r"library\.h has no struct for a Stranger"),
    ],
    ids=["another struct", "a field of another type", "no struct"],
)
def test_an_operand_that_the_header_does_not_describe_never_reaches_c(operand, message):
    with pytest.raises(TypeError, match=message):
        CpuKernels().norm(torch.ones(1, 16), operand)


def test_the_compiler_holds_every_function_to_a_header():
    subprocess.run(["cc", *FLAGS, "-fsyntax-only", "-Werror=missing-prototypes", *SOURCES.glob("*.c")], check=True)


def test_a_library_stays_mapped_for_its_threads_when_it_is_closed(tmp_path):
    path = shutil.copy(build_library("cc", None), tmp_path / "kernels.so")
    _ffi.dlclose(load_library(path))
    assert str(path) in {mapping.path for mapping in psutil.Process().memory_maps()}


def test_a_library_that_cannot_be_loaded_is_named(tmp_path):
    with pytest.raises(KernelsUnavailable, match=r"cannot load the C kernels: .*absent\.so"):
        load_library(tmp_path / "absent.so")
