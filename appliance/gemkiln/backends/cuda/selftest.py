"""The self-test at a first start on a device, and the record of what has passed it.

It runs in another process, since one bad access spoils a GPU for the process that made it.
"""

import ctypes
import hashlib
import json
import logging
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gemkiln.backends import library, sessions
from gemkiln.backends.cuda.gpu import Gpu
from gemkiln.backends.cuda.switches import tunes_experts
from gemkiln.bundle.manifest import Precision
from gemkiln.paths import home

CHECKS_FOLDER = Path(__file__).with_name("checks")
# Beside these, each of our kernels has a check of its own name.
CODES_CHECK, GRAPHS_CHECK = "8-bit-cache", "cuda-graphs"
# This kernel has no standard-ONNX body, and only a hybrid needs it.
DELTA_NET = "DeltaNet"
FUSED_PRODUCTS_CHECK, PLAIN_PRODUCTS_CHECK = "fused-products", "plain-products"
EXPERT_CHECKS: dict[Precision, str] = {
    "q4": "experts-q4",
    "q8": "experts-q8",
    "full": "experts-full",
}
COMMAND = (sys.executable, "-P", "-m", "gemkiln.backends.cuda.checks")
# A GPU for which no code was compiled ahead compiles it first.
PATIENCE_SECONDS = 600

Faults = dict[str, str | None]


def built_kernels() -> tuple[str, ...]:
    """Those that have a body. The library lists attention once for each type of cache."""
    listed = dict.fromkeys(library.listed_by_library("gemkiln_cuda_operator"))
    return tuple(name for name in listed if name != DELTA_NET)


def kernel_build() -> str:
    """Whether and how they were built, as a phrase."""
    phrase = ctypes.CDLL(library.library_path()).gemkiln_cuda_build
    phrase.restype = ctypes.c_char_p
    return str(phrase().decode())


def experts_check(precision: Precision) -> str:
    return EXPERT_CHECKS["q4" if precision == "q4-small" else precision]


def all_checks() -> list[str]:
    stock = [FUSED_PRODUCTS_CHECK, PLAIN_PRODUCTS_CHECK, *EXPERT_CHECKS.values()]
    return (
        [*built_kernels(), DELTA_NET, CODES_CHECK, *stock, GRAPHS_CHECK]
        if built_kernels()
        else stock
    )


def self_test(gpu: Gpu, names: Sequence[str], *, anew: bool = False) -> Faults:
    """Each check's fault, or None. Only passes are recorded: a failure may have been a busy GPU."""
    folder = _record(gpu)
    due = [name for name in names if anew or not (folder / name).exists()]
    if due and not anew:
        logging.getLogger("gemkiln").warning("Testing the kernels on the %s", gpu.describe())
    faults: Faults = {}
    while left := [name for name in due if name not in faults]:
        faults |= _run_checks(left)
    with suppress(OSError):  # without a record the next start is only slower
        folder.mkdir(parents=True, exist_ok=True)
        for name, fault in faults.items():
            (folder / name).unlink(missing_ok=True) if fault else (folder / name).touch()
    return {name: faults.get(name) for name in names}


def _run_checks(names: Sequence[str]) -> Faults:
    """Of the first check at least. A crash or a hang is the fault of the one that was running."""
    try:
        done = subprocess.run(
            [*COMMAND, *names],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PATIENCE_SECONDS,
            check=False,
        )
        printed, stopped = done.stdout, done.returncode and f"it crashed ({done.returncode})"
    except subprocess.TimeoutExpired as late:
        printed, stopped = late.stdout or b"", f"it did not end in {PATIENCE_SECONDS} s"
    reports = [json.loads(line) for line in printed.splitlines() if line.startswith(b'{"name"')]
    faults: Faults = {report["name"]: report["fault"] for report in reports}
    if len(faults) < len(names) and (stopped or not faults):
        faults[names[len(faults)]] = stopped or "it gave no result"
    return faults


def _record(gpu: Gpu) -> Path:
    """A pass holds for this GPU, driver, ONNX Runtime, expert tactic, kernel build and checks."""
    digest = hashlib.sha256(f"{gpu} {sessions.RUNTIME_VERSION} {tunes_experts()}".encode())
    for path in (Path(library.library_path()), *sorted(CHECKS_FOLDER.glob("*.py"))):
        digest.update(path.read_bytes())
    return home() / "self-test" / digest.hexdigest()[:16]
