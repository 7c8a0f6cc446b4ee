"""The Spark's kit: what it holds, and an install of it under qemu-user."""

import io
import os
import platform
import re
import tarfile
import zipfile
from dataclasses import replace

import pytest
from elftools.elf.elffile import ELFFile
from packaging.requirements import Requirement
from packaging.tags import parse_tag
from packaging.utils import canonicalize_name

from gemkiln_kit import dependencies
from gemkiln_kit.contents import metadata_of
from gemkiln_kit.own_wheel import gpu_code, least_glibc, library_in
from gemkiln_kit.platforms import PLATFORMS
from tests.support.kits import offline_machine, open_folder
from tests.support.tools import ROOT, program, run

pytestmark = pytest.mark.kits
SPARK = {
    "implementation_name": "cpython",
    "implementation_version": "3.12.3",
    "os_name": "posix",
    "platform_machine": "aarch64",
    "platform_python_implementation": "CPython",
    "platform_system": "Linux",
    "python_full_version": "3.12.3",
    "python_version": "3.12",
    "sys_platform": "linux",
}
DRIVER = {"libcuda.so.1"}
# glibc's and GCC's own, which no Ubuntu lacks.
SYSTEM = re.compile(r"(lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)|ld-linux-aarch64)\.so\.\d")
# An executable or a shared object, of 64 bits and for Arm.
ARM_ELF = r"\x7fELF\x02\x01\x01" + r"\x00" * 9 + r"\x02\x00\xb7\x00"
ARM_MASK = r"\xff" * 7 + r"\x00" + r"\xff" * 8 + r"\xfe\xff\xff\xff"
CORE = (
    "processor\t: {}\nFeatures\t: fp asimd asimddp\nCPU implementer\t: 0x41\n"
    "CPU architecture: 8\nCPU variant\t: 0x4\nCPU part\t: 0xd0c\nCPU revision\t: 1\n\n"
)


@pytest.fixture(scope="module")
def kit():
    with open_folder() as folder:
        run(ROOT / "installers/build-kit", "--platform", "spark", "-o", folder / "spark.tar")
        with tarfile.open(folder / "spark.tar") as tar:
            tar.extractall(folder, filter="data")
        (folder / "spark.tar").unlink()
        yield folder / "gemkiln-kit"


def wheel(kit, name):
    [path] = kit.glob(f"wheels/{name}-*.whl")
    return path


def test_its_wheels_are_a_closed_set_for_the_spark(kit):
    wheels = sorted(kit.glob("wheels/*"))
    packages = {canonicalize_name(m["Name"]): m for m in map(metadata_of, wheels)}
    reached, waiting = set(), [Requirement("gemkiln[cuda]"), Requirement("pip")]
    while waiting:
        wanted = waiting.pop()
        package = packages[name := canonicalize_name(wanted.name)]
        assert wanted.specifier.contains(package["Version"], prereleases=True), wanted
        for extra in {"", *wanted.extras} - {e for n, e in reached if n == name}:
            reached.add((name, extra))
            needs = map(Requirement, package.get_all("Requires-Dist", []))
            waiting += [
                n for n in needs if not n.marker or n.marker.evaluate(SPARK | {"extra": extra})
            ]
    assert {name for name, _ in reached} == set(packages)
    assert "nvidia-cublas" in packages and "torch" not in packages
    for path in wheels:
        tags = parse_tag("-".join(path.stem.split("-")[-3:]))
        assert any(
            re.fullmatch(r"py3-none-(any|\w+_aarch64)|cp3(12-cp312|\d+-abi3)-\w+_aarch64", str(tag))
            for tag in tags
        ), path.name
    pins, licences = ((kit / name).read_text() for name in ("requirements.txt", "LICENSES.md"))
    assert pins.count("--hash=sha256:") == len(wheels)
    assert all(f"| {package['Name']} |" in licences for package in packages.values())
    run("sha256sum", "--check", "--quiet", "SHA256SUMS", cwd=kit)


def test_all_that_the_cuda_provider_links_is_in_it_or_is_the_drivers(kit):
    held = {}
    for path in [*kit.glob("wheels/nvidia*"), wheel(kit, "onnxruntime_gpu")]:
        with zipfile.ZipFile(path) as archive:
            held |= {name.rpartition("/")[2]: (path, name) for name in archive.namelist()}
    seen, waiting = set(), ["libonnxruntime_providers_cuda.so"]
    while waiting:
        if (name := waiting.pop()) in seen | DRIVER or SYSTEM.fullmatch(name):
            continue
        seen.add(name)
        with zipfile.ZipFile(held[name][0]) as archive:
            library = ELFFile(io.BytesIO(archive.read(held[name][1])))
        assert library.get_machine_arch() == "AArch64"
        waiting += [
            t.needed for t in library.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")
        ]
    assert {"libcublas.so.13", "libcudart.so.13"} <= seen


def test_our_library_is_for_arm_and_holds_code_for_the_gb10(kit):
    content = library_in(wheel(kit, "gemkiln"))
    library = ELFFile(io.BytesIO(content))
    needed = [tag.needed for tag in library.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")]
    assert library.get_machine_arch() == "AArch64"
    assert all(map(SYSTEM.fullmatch, needed)) and int(least_glibc(content)[2:]) <= 39
    assert gpu_code(content) == {80, 90, 120}
    # Code for plain sm_120 would not load on the GB10's sm_121, and the family's does.
    assert b"-arch sm_120f" in content


def test_the_other_kits_resolve_with_torch():
    for machine in (PLATFORMS["spark"], replace(PLATFORMS["x86_64-cuda"], python="3.13")):
        names = [pin.name for pin in dependencies.resolve(ROOT, machine, ["cuda", "reference"])]
        for package in ("torch", "nvidia_cublas"):
            assert any(re.match(rf"{package}-.*{machine.architecture}", name) for name in names)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it emulates Arm")
def test_it_installs_under_emulation_and_the_starter_answers(kit):
    """On CPython 3.12 and glibc 2.39, as a Spark has, both from conda-forge."""
    arm, packages = kit.parent / "arm", ["python=3.12", "sysroot_linux-aarch64=2.39", "libstdcxx"]
    create = [program("micromamba"), "create", "--yes", "--platform", "linux-aarch64"]
    glibc = os.environ | {"CONDA_OVERRIDE_GLIBC": "2.39"}
    run(*create, "--prefix", arm, "--channel", "conda-forge", *packages, env=glibc)
    with offline_machine(kit.parent, arm / "bin/python3.12", own_users=True) as machine:
        # In the machine's own namespace, so that the installer's children are emulated too.
        (formats := kit.parent / "formats").mkdir()
        machine.prepare("mount", "-t", "binfmt_misc", "formats", formats)
        rule = f":arm:M::{ARM_ELF}:{ARM_MASK}:{program('qemu-aarch64')}:"
        machine.prepare("sh", "-c", 'printf %s "$1" >"$2"', "-", rule, formats / "register")
        # qemu 7 passes the host's on, and ONNX Runtime crashes on reading that as Arm's.
        (cores := kit.parent / "cpuinfo").write_text(
            "".join(map(CORE.format, range(os.cpu_count())))
        )
        machine.prepare("mount", "--bind", cores, "/proc/cpuinfo")
        root = arm / "aarch64-conda-linux-gnu/sysroot"
        machine.variables |= {"QEMU_LD_PREFIX": root, "QEMU_CPU": "neoverse-n1"}
        machine.variables["QEMU_SET_ENV"] = f"LD_LIBRARY_PATH={arm / 'lib'}"  # for libstdc++

        refusal = machine.run("bash", kit / "install.sh", expect=1)
        assert re.findall("  - (.*?),", refusal) == ["This kit needs NVIDIA's driver 580 or later"]
        said = machine.run("bash", kit / "install.sh", "--allow-cpu")
        assert re.search(r"CPU, aarch64.*built by nvcc.*Kernels +neon", said, re.DOTALL), said
        assert "Counting: 1 2 3 4 5" in said
