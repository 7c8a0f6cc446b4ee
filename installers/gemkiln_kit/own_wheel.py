"""Builds gemkiln's wheel for a platform, and checks the library in it."""

import io
import os
import platform as this_machine
import re
import shutil
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

from elftools.elf.elffile import ELFFile

from gemkiln import GemkilnError
from gemkiln_installer.description import version_of
from gemkiln_kit.platforms import Platform

LIBRARY = "gemkiln/backends/libgemkiln_ops.so"
# The builder's C++ runtime may be newer than the target's. Only a C interface leaves the library.
LINKER_FLAGS = "-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL"
FATBIN_MAGIC, MACHINE_CODE = struct.pack("<IH", 0xBA55ED50, 1), 2
# A100, and the family of the GB10.
NEEDED_GPU_CODE = {80, 120}


def build_wheel(source: Path, platform: Platform, folder: Path) -> Path:
    defines = {"CMAKE_MODULE_LINKER_FLAGS": LINKER_FLAGS, **_cross_compiling(platform)}
    environment = os.environ | {"GEMKILN_CUDA": "ON" if platform.target == "cuda" else "OFF"}
    if platform.target == "cuda":
        environment |= _with_nvcc(source)
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", f"--wheel-dir={folder}"]
    command += [f"--config-settings=cmake.define.{name}={value}" for name, value in defines.items()]
    command += [f"--config-settings=wheel.tags=py3-none-linux_{platform.architecture}"]
    run("Building gemkiln's wheel", [*command, str(source)], environment)
    [wheel] = folder.glob("gemkiln-*.whl")
    library = library_in(wheel)
    if platform.target == "cuda" and not gpu_code(library) >= NEEDED_GPU_CODE:
        raise GemkilnError(
            "The CUDA kernels were not built. Put nvcc 13.0 on PATH, and a g++ that it takes."
        )
    if platform.name == "spark" and version_of(least_glibc(library)) > version_of(platform.glibc):
        raise GemkilnError(
            f"Built here, the library needs glibc {least_glibc(library)}, and a Spark has "
            f"{platform.glibc}. Build the kit on Ubuntu 24.04, or on an older system."
        )
    return wheel


def library_in(wheel: Path) -> bytes:
    with zipfile.ZipFile(wheel) as archive:
        return archive.read(LIBRARY)


def least_glibc(library: bytes) -> str:
    needs = ELFFile(io.BytesIO(library)).get_section_by_name(".dynstr")
    assert needs
    versions: list[str] = re.findall(r"GLIBC_(2\.\d+)", needs.data().decode("latin-1"))
    return max(versions, key=version_of)


def gpu_code(library: bytes) -> set[int]:
    """The architectures, as 80 for sm_80, of the machine code in an embedded fatbin."""
    if (start := library.find(FATBIN_MAGIC)) < 0:
        return set()
    header, size = struct.unpack_from("<HQ", library, start + len(FATBIN_MAGIC))
    at, found = start + header, set()
    while at < start + header + size:
        kind, entry_header, payload, architecture = struct.unpack_from("<H2xIQ12xI", library, at)
        found |= {architecture} if kind == MACHINE_CODE else set()
        at += entry_header + payload
    return found


def run(what: str, command: list[str], environment: dict[str, str] | None = None) -> str:
    done = subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if done.returncode:
        said = "\n".join((done.stderr.strip() or done.stdout).splitlines()[-25:])
        raise GemkilnError(f"{what} failed. Check the network, and what it said:\n{said}")
    return done.stdout


def _cross_compiling(platform: Platform) -> dict[str, str]:
    if platform.architecture == this_machine.machine():
        return {}
    compiler = f"{platform.architecture}-linux-gnu-g++"
    if not shutil.which(compiler):
        package = f"g++-{platform.architecture.replace('_', '-')}-linux-gnu"
        raise GemkilnError(f"This kit needs {compiler}. Install it: sudo apt-get install {package}")
    return {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": platform.architecture,
        "CMAKE_CXX_COMPILER": compiler,
    }


def _with_nvcc(source: Path) -> dict[str, str]:
    own = run("Getting nvcc", [str(source / "scripts/install-nvcc")]).strip()
    return {"CUDA_HOME": own} if own else {}
