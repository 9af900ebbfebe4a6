import numpy as np
import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def quiet_nan():
    """The interpreter computes with numpy, which warns of the NaN that tests put in on purpose."""
    with np.errstate(invalid="ignore"):
        yield


@pytest.fixture(scope="session", params=["c", "triton"])
def kernels(request):
    """Each fast back end, computing in fp32."""
    if request.param == "triton":
        return request.getfixturevalue("triton_kernels")()
    from plait_kernels.cpu.backend import CpuKernels

    return CpuKernels()
