"""Writes its own bundles at the published widths, and prints the tables of docs/performance.md.

With all 30 layers it needs 22 GB of free memory, 32 GB of disk and about 12 minutes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from gemkiln.backends.library import instruction_set
from gemkiln.backends.machine import measure_memory, usable_cores
from gemkiln.diagnostics.projection import measure_rates, project

from . import bundles, report
from .peak import Peak
from .peer import time_peer
from .serving import time_serving
from .turns import Tally, worker


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("--layers", type=int, default=30, choices=range(2, 31), metavar="N")
    add("--turns", type=int, default=2, help="how often each contestant is measured")
    add("--threads", type=int, default=usable_cores())
    add("--baseline", type=Path, help="the python of an earlier release's install")
    add("--llama-bench", type=Path, help="a native build of llama.cpp's llama-bench")
    add("--gguf", type=Path, help="its model: Gemma 4 26B at Q4_0, with as many layers")
    add("--photograph", type=Path, help="a picture to ask `gemkiln serve` about")
    add("--folder", type=Path, default=Path(), help="where the bundles lie meanwhile; on a disk")
    given = parser.parse_args()
    if bool(given.llama_bench) != bool(given.gguf):
        parser.error("give both --llama-bench and --gguf, or neither")
    for path in (given.baseline, given.llama_bench, given.gguf, given.photograph, given.folder):
        if path and not path.exists():
            parser.error(f"{path} does not exist")
    return given


def against_the_baseline(tally: Tally, given: argparse.Namespace, bundle: Path) -> None:
    """All map the same weights, so they fit in memory together."""
    with ExitStack() as stack:
        workers = {"ours": stack.enter_context(worker(bundle, given.threads))}
        if given.baseline:
            released = bundles.as_released(bundle, bundle.with_name("released"))
            workers["baseline"] = stack.enter_context(
                worker(released, given.threads, given.baseline.absolute())
            )
        rounded = stack.enter_context(worker(bundle, given.threads, GEMKILN_SHORTCUTS="all"))
        for _ in range(given.turns):
            tally.take("rounded", rounded, "steps", "tower")
            for measurement in ("prefill", "steps", "tokens", "tower"):
                for name, measure in workers.items():
                    tally.take(name, measure, measurement)
            tally.take("ours", workers["ours"], "auto_steps")
        tally.take("ours", workers["ours"], "memory")


def details(tally: Tally, given: argparse.Namespace, bundle: Path) -> None:
    with worker(bundle, given.threads, profiles=bundle.parent) as measure:
        measure("steps")
        tally.take("ours", measure, "profile")
    with worker(
        bundles.with_drafter(bundle, bundle.with_name("drafted")), given.threads
    ) as measure:
        measure("rounds")  # reads the drafter's weights
        tally.take("drafted", measure, "tokens", "rounds")
    for name, chosen in (("generated", [str(bundle)]), ("starter", ["--prompts", "10"])):
        command = [sys.executable, "-m", "benchmarks.shortcut_error", *chosen]
        errors = json.loads(subprocess.check_output(command))
        tally.add(f"shortcuts.{name}", {part: [value] for part, value in errors.items()})
    tally.add("serving", time_serving(bundle, given.threads, given.photograph))


def against_the_peer(tally: Tally, given: argparse.Namespace, bundle: Path, small: Path) -> None:
    """These do not fit in memory together, so each turn loads its weights anew."""
    for _ in range(given.turns):
        with worker(small, given.threads) as measure:
            tally.take("small", measure, "tokens", "tokens")
        if given.llama_bench:
            tally.add("peer", time_peer(given.llama_bench, given.gguf, given.threads))
        with worker(bundle, given.threads) as measure:
            tally.take("q4", measure, "prefill", "tokens", "tokens")


def the_machine(tally: Tally, given: argparse.Namespace) -> None:
    tally.add("peak", Peak(given.threads)())
    rates = measure_rates(given.threads, measure_memory().available)
    projected = project(bundles.model_of(given.layers), rates)
    figures = {
        "prefill": projected["prefill_tokens_per_second"],
        "step": projected["step_seconds"],
        "tokens": projected["settings"]["--mode autoregressive"]["tokens_per_second"],
    }
    tally.add("doctor", {name: [value] for name, value in figures.items()})


def main() -> None:
    given, tally, started = arguments(), Tally(), time.perf_counter()
    with tempfile.TemporaryDirectory(prefix="speed-", dir=given.folder.resolve()) as scratch:
        os.environ["GEMKILN_HOME"] = str(Path(scratch, "home"))
        the_machine(tally, given)
        small = bundles.write_bundle(Path(scratch, "q4-small"), given.layers, "q4-small")
        bundle = bundles.write_bundle(Path(scratch, "q4"), given.layers, "q4", like=small)
        os.sync()  # or the disk's writes would slow the first turns
        against_the_baseline(tally, given, bundle)
        against_the_peer(tally, given, bundle, small)
        details(tally, given, bundle)
    minutes = (time.perf_counter() - started) / 60
    print(f"{given.layers} layers, {given.threads} threads, {instruction_set()}, {minutes:.1f} min")
    print(*report.tables(tally.medians()), sep="\n")


if __name__ == "__main__":
    main()
