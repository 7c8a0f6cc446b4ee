"""The heats of the benchmark. Each has its own process, as they do not fit in memory together."""

import ctypes
import re
import resource
import socket
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from urllib.request import urlopen

from gemkiln.backends.library import instruction_set, instruction_sets
from speed import operators
from speed.ours import FLAT_TEMPERATURE, TimedAppliance
from speed.peak import Peak
from speed.turns import Contestant, Figures, seconds, take_turns

GEMKILN = (sys.executable, "-m", "gemkiln")


def _peaked_and_flat(ours: TimedAppliance) -> dict[str, Contestant]:
    return {
        "peaked": partial(ours.time_steps, ours.peaked_temperature()),
        "flat": partial(ours.time_steps, FLAT_TEMPERATURE, prefill=False),
    }


def peers(given: Namespace) -> Figures:
    from speed.theirs import Transformers  # torch, which no other heat should hold

    with (
        TimedAppliance(given.bundle, given.threads) as ours,
        TimedAppliance(given.bundle, given.threads, GEMKILN_SHORTCUTS="all") as rounded,
    ):
        theirs = Transformers(given.checkpoint, given.threads, ours.read_prompt(1))
        picture = ours.picture(280)
        assert ours._bundle.model.vision
        patches = picture.patches(ours._bundle.model.vision)
        contestants: dict[str, Contestant] = {
            **_peaked_and_flat(ours),
            "transformers": theirs.time_steps,
            "tower": partial(ours.time_vision, picture),
            "rounded_tower": partial(rounded.time_vision, picture),
            "their_tower": partial(theirs.time_vision, *patches),
        }
        if instruction_set() != "avx512-bf16":  # elsewhere the shortcut changes nothing
            del contestants["rounded_tower"]
        return take_turns(contestants, given.rounds)


def stock(given: Namespace) -> Figures:
    return take_turns(operators.contestants(given.threads), 4 * given.rounds)


def variants(given: Namespace) -> Figures:
    others = [name for name in instruction_sets() if name not in (instruction_set(), "scalar")]
    opened = partial(TimedAppliance, given.bundle)
    with ExitStack() as stack:
        appliances = {
            instruction_set(): opened(given.threads),
            "one thread": opened(1),
            **({"two threads": opened(2)} if given.threads != 2 else {}),
            "no shortcuts": opened(given.threads, GEMKILN_SHORTCUTS="none"),
            "all shortcuts": opened(given.threads, GEMKILN_SHORTCUTS="all"),
            **{name: opened(given.threads, GEMKILN_ISA=name) for name in others},
        }
        temperature = appliances[instruction_set()].peaked_temperature()
        contestants: dict[str, Contestant] = {
            name: partial(stack.enter_context(appliance).time_steps, temperature)
            for name, appliance in appliances.items()
        }
        return take_turns(contestants, given.rounds)


def whole(given: Namespace) -> Figures:
    with TimedAppliance(given.whole, given.threads) as ours:
        figures = take_turns({"peak": Peak(given.threads), **_peaked_and_flat(ours)}, given.rounds)
    resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return figures | {"resident": resident, "ready": _start_to_ready(given.whole, given.threads)}


def _start_to_ready(bundle: Path, threads: int) -> float:
    """Until a new server answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--device", "cpu", "--threads", str(threads), "--port", str(port)]
    started = time.perf_counter()
    with subprocess.Popen([*GEMKILN, "serve", str(bundle), *options], stdout=sys.stderr) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
                    return time.perf_counter() - started
                time.sleep(0.1)
        finally:
            server.terminate()
    raise RuntimeError("The server stopped before it was ready.")


def tower(given: Namespace) -> Figures:
    """The tower keeps the most that it has needed, so what it holds afterwards is its peak."""

    def anonymous() -> int:
        return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    figures: Figures = {}
    for tokens in (280, 1120):
        with TimedAppliance(given.bundle, given.threads) as ours:
            picture = ours.picture(tokens)
            ctypes.CDLL(None).malloc_trim(0)  # or the tower would reuse what the start has freed
            before = anonymous()
            ours.runner.run_vision(picture)
            figures[f"{tokens}.bytes"] = anonymous() - before
    return figures


def export(given: Namespace) -> Figures:
    with tempfile.TemporaryDirectory(dir=given.bundle.parent) as scratch:
        command = [*GEMKILN, "export", given.checkpoint, "-o", Path(scratch, "q4"), "--target=cpu"]
        return {
            "seconds": seconds(lambda: subprocess.run(command, check=True, capture_output=True))
        }


HEATS = {heat.__name__: heat for heat in (peers, stock, variants, tower, export, whole)}
