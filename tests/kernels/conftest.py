from dataclasses import replace

import numpy as np
import pytest
import torch

from kernel_cases import emulated


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def quiet_nan():
    """The interpreter computes with numpy, which warns of the NaN that tests put in on purpose."""
    with np.errstate(invalid="ignore"):
        yield


@pytest.fixture(scope="session", params=[*emulated.C_BUILDS, "triton"])
def kernels(request, tmp_path_factory):
    """Each fast back end, computing in fp32."""
    if request.param == "triton":
        yield request.getfixturevalue("triton_kernels")()
    else:
        with emulated.kernels_for(request.param, tmp_path_factory.mktemp(request.param)) as kernels:
            yield kernels


@pytest.fixture
def backwards(monkeypatch):
    """The interpreter runs each launch's programs in reverse. A GPU runs them in any order by itself."""
    builder = pytest.importorskip("triton.runtime.interpreter").interpreter_builder
    visit = builder.set_grid_idx

    def visit_backwards(*index):
        visit(*(size - 1 - i for size, i in zip(builder.grid_dim, index, strict=True)))

    monkeypatch.setattr(builder, "set_grid_idx", visit_backwards)


@pytest.fixture
def with_variant(triton_kernels):
    """Builds the Triton back end with this variant, and these tiles, at each of the op's sites."""

    def build(op, name, dtype=torch.float32, state_dtype=torch.float32, **tiles):
        from plait_kernels.cuda.backend import CATALOG
        from plait_kernels.variants import read_catalog

        kernels = triton_kernels(dtype, state_dtype=state_dtype)
        kernels.mixer_dtype = dtype
        default = next(entry.default for entry in read_catalog(CATALOG)[op] if entry.variant == name)
        variant, best = replace(default, tiles=default.tiles | tiles), kernels.selector.best
        kernels.selector.best = lambda site: variant if site.op == op else best(site)
        return kernels

    return build
