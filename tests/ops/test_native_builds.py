"""Builds the library with warnings as errors, for this processor and for Arm, and checks it."""

import os
import platform

import pytest

from gemkiln.runtime.sessions import instruction_sets
from tests.support.tools import ROOT, lacking, program, run

OPS, HERE = ROOT / "appliance/ops", ROOT / "tests/ops"


def build(folder, *definitions, target="all"):
    definitions += ("GEMKILN_WERROR=ON", f"GEMKILN_CHECK_SOURCE={HERE / 'kernel_check.cc'}")
    definitions += (f"CMAKE_MAKE_PROGRAM={program('ninja')}",)
    options = ["-S", OPS, "-B", folder, "-GNinja", *(f"-D{d}" for d in definitions)]
    run(program("cmake"), *options, env=os.environ | {"GEMKILN_CUDA": "OFF"})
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
    "cpu, sets", [("neoverse-n1", ["neon", "scalar"]), ("cortex-a53", ["scalar"])]
)
def test_the_arm_build_dispatches_and_matches_the_scalar_twin(arm_check, cpu, sets):
    assert run(program("qemu-aarch64"), "-cpu", cpu, arm_check).stdout.split() == sets


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the host build is not for x86")
@pytest.mark.parametrize("cpu, sets", [("Haswell", ["avx2", "scalar"]), ("Nehalem", ["scalar"])])
def test_older_x86_processors_meet_no_instruction_they_lack(host_check, cpu, sets):
    assert run(program("qemu-x86_64"), "-cpu", cpu, host_check).stdout.split() == sets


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
