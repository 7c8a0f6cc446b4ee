"""Compiles the CUDA kernels for each device, and runs their source on the host or on a GPU."""

import ctypes
import json
import os
import re
import sys

import pytest

from gemkiln.backends.cuda.kernel_choice import OPERATORS
from gemkiln.backends.cuda.selftest import CODES_CHECK, DELTA_NET, built_kernels
from tests.support import null_cuda
from tests.support.tools import ROOT, lacking, program, run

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


@pytest.fixture(scope="module")
def in_onnx_runtime(tmp_path_factory):
    """Runs a module over the real CUDA provider, where of all kernels only ours compute."""
    if not built_kernels():
        lacking("nvcc, when the library was built,")
    environment = null_cuda.environment(null_cuda.build(tmp_path_factory.mktemp("null"), SHIM))
    return lambda *words: run(sys.executable, "-m", *words, env=environment, cwd=ROOT).stdout


@pytest.fixture(scope="module")
def seen(in_onnx_runtime):
    return json.loads(in_onnx_runtime("tests.ops.cuda.plain_sessions").splitlines()[-1])


@pytest.mark.parametrize("architecture", SHARED_KB)
@pytest.mark.slow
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


@pytest.mark.parametrize("part", ["attention", "delta", "rows", "sampling"])
@pytest.mark.slow
def test_on_the_host_the_kernels_match_the_cpu_operations(folder, resources, check, shim, part):
    printed = run(check, folder / "kernels.fatbin", part, env=shim).stdout
    assert printed.startswith(part[:4])
    assert printed.endswith("All checks passed.\n")


@pytest.mark.slow
def test_the_timing_program_launches_every_operator(folder, resources, check, shim):
    environment = shim | {"SHIM_SKIPS_KERNELS": "1"}
    printed = run(check, folder / "kernels.fatbin", "speed", env=environment).stdout
    timed = set(re.findall(r"^(\w+): .* us +\d+ GB/s", printed, re.MULTILINE))
    assert timed == {
        "attention",
        DELTA_NET,
        *(name for name in OPERATORS if "Attention" not in name),
    }


def test_in_onnx_runtime_the_kernels_pass_the_self_test(in_onnx_runtime):
    assert built_kernels() == OPERATORS
    names = [*OPERATORS, DELTA_NET, CODES_CHECK]
    printed = in_onnx_runtime("gemkiln.backends.cuda.checks", *names)
    reports = [json.loads(line) for line in printed.splitlines()]
    assert reports == [{"name": name, "fault": None} for name in names]


def test_a_cache_that_is_not_bound_in_place_is_copied(seen):
    assert seen["mixed"] == [[2] * 8]
    assert (seen["keys"], seen["values"]) == ([1, 1, 1, 2, 1], [1, 1, 1, 5, 1])


def test_attention_gives_its_scratch_memory_back(seen):
    assert seen["held"][0] == seen["held"][-1] > 0


def test_a_session_gets_only_the_operators_that_it_names(seen):
    assert all("is not a registered function/op" in seen[c] for c in ("left out", "none", "cpu"))
    assert 'no CUDA kernel for "RmsNorm"' in seen["unknown"]


def test_a_wrong_shape_is_refused_before_any_launch(seen):
    assert "input 9 has shape [1, 1], not [1, 4]" in seen["shape"]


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
