"""Fixtures that the unit tests and the integration tests share."""

import os

import pytest

# Test workers run side by side, and OpenMP threads that compete for cores spin instead of working.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    from small_models.folders import Folders

    return Folders(tmp_path_factory.mktemp("models"))
