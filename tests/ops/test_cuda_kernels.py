"""Compiles the CUDA kernels for each device, and runs their source on the host or on a GPU."""

import ctypes
import os
import re
import sys

import pytest

from tests.support.tools import ROOT, program, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the CUDA kernels need Linux")

OPS, HERE = ROOT / "appliance/ops", ROOT / "tests/ops/cuda"
SHIM = ["-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-fvisibility=hidden"]
SHIM += [f"-I{HERE / 'shim'}", f"-I{OPS}", *sorted(HERE.glob("shim/*.cc"))]
WARNINGS = ["-Wall", "-Wextra", "-Werror", "-Wno-unknown-pragmas"]

# From the table of compute capabilities in NVIDIA's programming guide. Each block also takes 1 KB
# of a multiprocessor's shared memory for the system.
SHARED_KB = {"sm_80": 164, "sm_90": 228, "sm_120f": 100}
REGISTERS, REGISTERS_AT_ONCE, THREAD_REGISTERS = 65536, 8, 255


def make(folder, target, flags):
    program("nvcc")
    variables = [f"CUDA_BUILD={folder}", f"NVCC_FLAGS={flags}"]
    return run(program("make"), "-C", ROOT, *variables, target)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cuda")


@pytest.fixture(scope="module")
def resources(folder):
    """What ptxas says of each kernel, by its name and architecture."""
    flags = "--resource-usage --Werror=all-warnings"
    report = make(folder, folder / "kernels.fatbin", flags).stderr
    entries = re.findall(r"entry function '(\w+)' for '(\w+)'(.*?Used.*?)\n", report, re.DOTALL)
    return {(name, architecture): text for name, architecture, text in entries}


@pytest.fixture(scope="module")
def check(folder):
    make(folder, folder / "check", "-Xcompiler=-fsanitize=address,-Wall,-Wextra,-Werror")
    return folder / "check"


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    library = tmp_path_factory.mktemp("shim") / "libcuda.so.1"
    sanitizers = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    options = ["-std=c++20", "-shared", "-fPIC", *sanitizers, *WARNINGS]
    run(program("g++"), *options, *SHIM, "-o", library)
    return os.environ | {"LD_LIBRARY_PATH": str(library.parent)}


@pytest.mark.parametrize("architecture", SHARED_KB)
def test_every_kernel_fits_the_device_without_spilling(resources, check, architecture):
    launches = [line.split() for line in run(check, "--list").stdout.splitlines()]
    compiled = {name for name, target in resources if target == architecture}
    assert compiled
    assert compiled == {name for name, _, _ in launches}
    for name, threads, dynamic_bytes in launches:
        text = resources[name, architecture]
        assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in re.findall(
            r"\d+ bytes stack.*", text
        ), name
        assert "smem" not in text, f"{name} has shared memory that the shim cannot see"
        registers = int(re.search(r"Used (\d+) registers", text)[1])
        assert registers <= THREAD_REGISTERS, name
        granted = -(-registers // REGISTERS_AT_ONCE) * REGISTERS_AT_ONCE * int(threads)
        blocks = 2 if (name, architecture) == ("attend_80", "sm_80") else 1
        assert blocks * granted <= REGISTERS, name
        assert blocks * (int(dynamic_bytes) + 1024) <= SHARED_KB[architecture] * 1024, name


@pytest.mark.parametrize("part", ["attention", "sampling"])
def test_on_the_host_the_kernels_match_the_cpu_operations(folder, resources, check, shim, part):
    printed = run(check, folder / "kernels.fatbin", part, env=shim).stdout
    assert printed.startswith(part[:5])
    assert printed.endswith("All checks passed.\n")


def test_our_driver_declarations_match_the_official_header(tmp_path):
    options = ["--std=c++20", "--compile", f"-I{OPS}", "-o", tmp_path / "abi_check.o"]
    run(program("nvcc"), *options, HERE / "abi_check.cc")


@pytest.mark.gpu
def test_on_a_gpu_the_kernels_match_the_cpu_operations(tmp_path):
    try:
        if ctypes.CDLL("libcuda.so.1").cuInit(0) != 0:
            pytest.skip("NVIDIA's driver finds no GPU")
    except OSError:
        pytest.skip("NVIDIA's driver is not installed")
    assert "All checks passed.\n" in make(tmp_path, "check-gpu", "-O2").stdout
