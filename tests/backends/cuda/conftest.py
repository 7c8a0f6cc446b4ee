import shutil
from pathlib import Path

import pytest

from gemkiln.paths import home
from tests.support import null_cuda
from tests.support.tools import lacking

# On hardware, a test runs with our kernels, with their bodies, and with CUDA graphs.
SWITCHES = {
    "kernels": ("GEMKILN_CUDA_GRAPHS", "0"),
    "bodies": ("GEMKILN_CUDA_BODIES", "1"),
    "graphs": ("GEMKILN_CUDA_GRAPHS", "1"),
}


@pytest.fixture(autouse=True)
def first_start():
    """A start that times tactics takes more memory, so none may be left by an earlier test."""
    shutil.rmtree(home() / "tactics", ignore_errors=True)


@pytest.fixture(params=["emulated", *(pytest.param(s, marks=pytest.mark.gpu) for s in SWITCHES)])
def any_gpu(request, monkeypatch):
    request.getfixturevalue("real_gpu" if request.param in SWITCHES else "emulated")
    if switch := SWITCHES.get(request.param):
        monkeypatch.setenv(*switch)
    return request.param


@pytest.fixture(scope="session")
def null_libraries(tmp_path_factory) -> Path:
    if not (null_cuda.HEADERS / "cuda_runtime_api.h").exists():
        lacking(f"{null_cuda.HEADERS} (set CUDA_HOME)")
    return null_cuda.build(tmp_path_factory.mktemp("null-cuda"))
