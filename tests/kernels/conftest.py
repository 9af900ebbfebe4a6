import os

import numpy as np
import pytest
import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
if DEVICE.type == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def quiet_nan():
    """The interpreter computes with numpy, which warns of the NaN that tests put in on purpose."""
    with np.errstate(invalid="ignore"):
        yield


@pytest.fixture(scope="session")
def triton_kernels():
    """Builds the Triton back end, on the GPU if there is one and otherwise in the interpreter."""
    pytest.importorskip("triton")
    from plait_kernels.cuda.backend import TritonKernels

    return lambda dtype=torch.float32, **options: TritonKernels(DEVICE, dtype, **options)


@pytest.fixture(scope="session", params=["c", "triton"])
def kernels(request):
    """Each fast back end, computing in fp32."""
    if request.param == "triton":
        return request.getfixturevalue("triton_kernels")()
    from plait_kernels.cpu.backend import CpuKernels

    return CpuKernels()
