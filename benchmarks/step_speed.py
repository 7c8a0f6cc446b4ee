"""Times gemkiln, transformers, ONNX Runtime's stock operators and the machine itself, in turns.

    python benchmarks/step_speed.py CHECKPOINT BUNDLE [--whole BUNDLE] [--chart FILE]

CHECKPOINT has 6 layers at the published widths and the whole vision tower, and BUNDLE is its export
at q4. The other bundle has all 30 layers. docs/performance.md explains the method.
"""

import argparse
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from speed import report
from speed.heats import HEATS

from gemkiln.backends.library import instruction_set
from gemkiln.backends.machine import usable_cores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--whole", type=Path, help="a bundle of 30 layers")
    parser.add_argument("--heats", nargs="+", choices=HEATS, default=[*HEATS])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    given = parser.parse_args()
    results = {}
    for name in given.heats:
        if name == "whole" and not given.whole:
            continue
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[name] = process.submit(HEATS[name], given).result()
        print(json.dumps({name: results[name]}), file=sys.stderr)
    print(f"{given.threads} threads, {instruction_set()}\n", *report.tables(results), sep="\n")
    if given.chart:
        given.chart.write_text(report.chart(results))


if __name__ == "__main__":
    main()
