"""What this machine has, and all that keeps a kit from running on it."""

from __future__ import annotations

import ctypes
import os
import platform
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gemkiln_installer import size_text
from gemkiln_installer.description import Description, version_of

LEAST_DRIVER = 13_000
SELF_TEST_MEMORY = 10**9
# Distributions leave some of the standard library out. ensurepip is not needed.
MODULES = ("venv", "ssl", "sqlite3", "ctypes", "zlib")
PROBE = f"""
import importlib, platform, sys
print(platform.python_implementation(), "%d.%d" % sys.version_info[:2])
for name in {MODULES}:
    try:
        importlib.import_module(name)
    except ImportError:
        print(name)
"""


@dataclass(frozen=True)
class Python:
    path: str
    implementation: str
    version: str
    lacking: list[str]

    def is_version(self, version: str) -> bool:
        return (self.implementation, self.version) == ("CPython", version)


@dataclass(frozen=True)
class Machine:
    """`driver` is the CUDA version that it serves, as 13000 for 13.0."""

    system: str
    architecture: str
    glibc: str | None
    python: Python | None
    driver: int | None
    total_memory: int
    available_memory: int


def inspect(kit: Description, python: str | None) -> Machine:
    memory = {"MemTotal": 0, "MemAvailable": 0}
    with suppress(OSError):
        lines = (line.split() for line in Path("/proc/meminfo").read_text().splitlines())
        memory.update({name.rstrip(":"): 1024 * int(size) for name, size, *_ in lines})
    return Machine(
        system=platform.system(),
        architecture=platform.machine(),
        glibc=_glibc(),
        python=_find_python(kit.python, python),
        driver=_driver() if kit.needs_driver else None,
        total_memory=memory["MemTotal"],
        available_memory=memory["MemAvailable"],
    )


def problems(
    kit: Description, machine: Machine, *, needs_gpu: bool, models: list[str]
) -> Iterator[str]:
    if (machine.system, machine.architecture) != ("Linux", kit.architecture):
        yield (
            f"This kit is for Linux on {kit.architecture}, and this machine is {machine.system} on "
            f"{machine.architecture}. Build a kit with another --platform."
        )
    yield from _python_problems(kit.python, machine.python)
    if not machine.glibc or version_of(machine.glibc) < version_of(kit.glibc):
        yield (
            f"This kit needs glibc {kit.glibc} or later, and this machine has "
            f"{machine.glibc or 'none'}. Upgrade the system, or build the kit on one like it."
        )
    if needs_gpu and (machine.driver or 0) < LEAST_DRIVER:
        found = machine.driver and f"one for CUDA {machine.driver // 1000}"
        yield (
            f"This kit needs NVIDIA's driver 580 or later, and this machine has {found or 'none'}. "
            "Install it, or add --allow-cpu."
        )
    if machine.available_memory < SELF_TEST_MEMORY:
        yield (
            f"The self-test needs {size_text(SELF_TEST_MEMORY)} of memory, and "
            f"{size_text(machine.available_memory)} is available. Close other programs."
        )
    for name in models:
        if kit.models[name] > machine.total_memory:
            yield (
                f"The model {name} needs {size_text(kit.models[name])} of memory, and this machine "
                f"has {size_text(machine.total_memory)}. Add --no-models to install without it."
            )


def disk_problems(needs: list[tuple[Path, int, str]]) -> Iterator[str]:
    """Each need is a folder, its bytes and the flag that moves it. One disk's needs add up."""
    disks: dict[int, list[tuple[Path, int, str]]] = {}
    for folder, size, flag in needs:
        nearest = next(p for p in (folder, *folder.parents) if os.path.exists(p))  # noqa: PTH110
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            yield f"{folder} cannot be written. Choose a folder of your own with {flag}."
        else:
            disks.setdefault(nearest.stat().st_dev, []).append((nearest, size, flag))
    for shared in disks.values():
        folder, needed = shared[0][0], sum(size for _, size, _ in shared)
        if needed > (free := shutil.disk_usage(folder).free):
            yield (
                f"The disk of {folder} has {size_text(free)} free, and {size_text(needed)} is "
                f"needed. Free some, or choose another with {' and '.join(n[2] for n in shared)}."
            )


def is_port_free(port: int) -> bool:
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


def _python_problems(version: str, python: Python | None) -> Iterator[str]:
    if python is None or not python.is_version(version):
        found = python and f"{python.path} is {python.implementation} {python.version}"
        yield (
            f"This kit needs Python {version}, and {found or 'the one named does not run'}. "
            "Name one with --python, or build the kit with --python for this machine's."
        )
    elif python.lacking:
        yield (
            f"{python.path} lacks {', '.join(python.lacking)}. Install its whole standard library, "
            "or name another with --python."
        )


def _find_python(version: str, named: str | None) -> Python | None:
    """The system's comes before one of conda's, say, which may be removed some day."""
    names = [named] if named else [f"/usr/bin/python{version}", sys.executable, f"python{version}"]
    found = [python for python in map(_probe, names) if python]
    return next((p for p in found if p.is_version(version)), found[0] if found else None)


def _probe(name: str) -> Python | None:
    if not (path := shutil.which(name)):
        return None
    try:
        answer = subprocess.run([path, "-I", "-c", PROBE], capture_output=True, text=True)
        implementation, version, *lacking = answer.stdout.split()
    except (OSError, ValueError):
        return None
    return Python(str(Path(path).absolute()), implementation, version, lacking)


def _glibc() -> str | None:
    with suppress(ValueError, OSError):
        return (os.confstr("CS_GNU_LIBC_VERSION") or "").partition(" ")[2] or None
    return None


def _driver() -> int | None:
    """From the library itself, since nvidia-smi need not be installed."""
    version = ctypes.c_int()
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value or None
