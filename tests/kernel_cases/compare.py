"""Run an op on a back end and on the reference, from the same host operands."""

from dataclasses import dataclass, fields, is_dataclass, replace

import torch
from torch import Tensor

from plait_kernels.reference.backend import ReferenceKernels

REFERENCE = ReferenceKernels(torch.device("cpu"))
TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


@dataclass(frozen=True)
class Unpacked:
    """Stands where a Matrix goes, until `place` packs it for a back end."""

    weight: Tensor
    bias: Tensor | None = None
    gated: bool = False


def place(operand, kernels):
    """A copy of the operand as this back end takes it."""
    if isinstance(operand, Unpacked):
        return kernels.pack(operand.weight, operand.bias, gated=operand.gated)
    if isinstance(operand, Tensor):
        return operand.to(kernels.device, copy=True)
    if is_dataclass(operand):
        return replace(operand, **{f.name: place(getattr(operand, f.name), kernels) for f in fields(operand)})
    return operand


def run(kernels, op, *args, **options):
    """The op's result on the host. Fails if the op changed a tensor argument."""
    placed = [place(arg, kernels) for arg in args]
    named = {name: place(option, kernels) for name, option in options.items()}
    result = getattr(kernels, op)(*placed, **named)
    for before, after in zip([*args, *options.values()], [*placed, *named.values()], strict=True):
        if isinstance(before, Tensor):
            assert_identical(after.cpu(), before)
    return tuple(part.cpu() for part in result) if isinstance(result, tuple) else result.cpu()


def assert_identical(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def assert_near(got, want, kernels):
    """Equal within the back end's precision, relative to each value plus the typical one."""
    tolerance = TOLERANCE[kernels.cache_dtype]
    typical = float(want.square().mean().sqrt()) if want.numel() else 0.0
    torch.testing.assert_close(got.cpu().float(), want, rtol=tolerance, atol=tolerance * typical)


def assert_op_agrees(kernels, op, *args, **options):
    got = run(kernels, op, *args, **options)
    assert got.dtype == torch.float32
    assert got.is_contiguous()
    assert_near(got, run(REFERENCE, op, *args, **options), kernels)
