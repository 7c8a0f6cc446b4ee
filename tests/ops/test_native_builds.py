"""Builds the library with warnings as errors, for this processor and for Arm, and checks it."""

import ctypes
import os
import platform
import shutil

import pytest

from gemkiln.backends.library import instruction_sets
from gemkiln.backends.sessions import onnxruntime
from tests.support.tools import ROOT, lacking, program, run

OPS, HERE = ROOT / "appliance/ops", ROOT / "tests/ops"


def build(folder, *definitions, target="all", **variables):
    """Without the CUDA kernels, unless there are `variables` for the environment."""
    definitions += ("GEMKILN_WERROR=ON", f"GEMKILN_CHECK_SOURCE={HERE / 'kernel_check.cc'}")
    definitions += (f"CMAKE_MAKE_PROGRAM={program('ninja')}",)
    options = ["-S", OPS, "-B", folder, "-GNinja", *(f"-D{d}" for d in definitions)]
    run(program("cmake"), *options, env=os.environ | (variables or {"GEMKILN_CUDA": "OFF"}))
    run(program("cmake"), "--build", folder, "--target", target)
    return folder / "kernel_check"


@pytest.fixture(scope="module")
def host_check(tmp_path_factory):
    return build(tmp_path_factory.mktemp("host"))


@pytest.fixture(scope="module")
def arm_check(tmp_path_factory):
    return build(
        tmp_path_factory.mktemp("arm"),
        "CMAKE_SYSTEM_NAME=Linux",
        "CMAKE_SYSTEM_PROCESSOR=aarch64",
        f"CMAKE_CXX_COMPILER={program('aarch64-linux-gnu-g++')}",
        "CMAKE_EXE_LINKER_FLAGS=-static",
    )


def test_each_instruction_set_here_matches_the_scalar_twin(host_check):
    assert tuple(run(host_check).stdout.split()) == instruction_sets()


@pytest.mark.parametrize(
    "cpu, sets",
    [
        ("max", ["i8mm", "neon", "scalar"]),
        ("neoverse-n1", ["neon", "scalar"]),
        ("cortex-a53", ["scalar"]),
    ],
)
@pytest.mark.slow
def test_the_arm_build_dispatches_and_matches_the_scalar_twin(arm_check, cpu, sets):
    assert run(program("qemu-aarch64"), "-cpu", cpu, arm_check).stdout.split() == sets


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the host build is not for x86")
@pytest.mark.parametrize("cpu, sets", [("Haswell", ["avx2", "scalar"]), ("Nehalem", ["scalar"])])
@pytest.mark.slow
def test_older_x86_processors_meet_no_instruction_they_lack(host_check, cpu, sets):
    assert run(program("qemu-x86_64"), "-cpu", cpu, host_check).stdout.split() == sets


@pytest.mark.skipif(platform.system() != "Linux", reason="the CUDA kernels need Linux")
@pytest.mark.parametrize(
    "script, switch, reason",
    [
        ("echo 'release 13.0, V13.0.88'", "OFF", "GEMKILN_CUDA was off"),
        ("echo 'release 12.4, V12.4.131'", "ON", "nvcc 12.4.131 is older than 12.9"),
        (
            "[ $1 = --version ] && echo 'release 13.0, V13.0.88'",
            "ON",
            "nvcc 13.0.88 could not compile a trial file",
        ),
    ],
    ids=["off", "too old", "broken"],
)
def test_without_a_usable_nvcc_the_library_builds_and_says_why(
    host_check, tmp_path, script, switch, reason
):
    nvcc = tmp_path / "bin/nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text(f"#!/bin/sh\n{script}\n")
    nvcc.chmod(0o755)
    build(host_check.parent, CUDA_HOME=str(tmp_path), GEMKILN_CUDA=switch)
    path = shutil.copy(host_check.parent / "libgemkiln_ops.so", tmp_path)
    library = ctypes.CDLL(path)
    library.gemkiln_cuda_build.restype = library.gemkiln_cuda_operator.restype = ctypes.c_char_p
    assert library.gemkiln_cuda_build().decode() == f"not built: {reason}"
    assert library.gemkiln_cuda_operator(ctypes.c_size_t(0)) is None
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("gemkiln.cuda_operators", "Draw")
    with pytest.raises(Exception, match=f'no CUDA kernel for "Draw".*{reason}'):
        options.register_custom_ops_library(path)


@pytest.mark.slow
def test_the_sanitizers_find_nothing(tmp_path):
    flags = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    check = build(
        tmp_path, "CMAKE_BUILD_TYPE=None", f"CMAKE_CXX_FLAGS={flags}", target="kernel_check"
    )
    assert tuple(run(check).stdout.split()) == instruction_sets()


def test_our_abi_declarations_match_the_official_header():
    header = next((ROOT / "build/onnxruntime").rglob("onnxruntime_c_api.h"), None)
    if header is None:
        lacking("ONNX Runtime's header")
    include = ["-I", OPS, "-I", header.parent]
    run(program("c++"), "-std=c++20", "-fsyntax-only", *include, HERE / "abi_check.cc")
