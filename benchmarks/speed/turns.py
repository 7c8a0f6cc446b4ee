"""Lets contestants take turns, so that a change in the machine's speed falls on all alike."""

import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

Samples = dict[str, list[float]]
Figures = dict[str, float]
# Takes the name of one of worker.py's measurements.
Measure = Callable[[str], Samples]


class Tally:
    def __init__(self) -> None:
        self._samples: defaultdict[str, list[float]] = defaultdict(list)

    def add(self, name: str, samples: Samples) -> None:
        medians = (f"{part} {statistics.median(own):.4g}" for part, own in samples.items() if own)
        print(f"{name}: {', '.join(medians)}", file=sys.stderr, flush=True)
        for part, values in samples.items():
            self._samples[f"{name}.{part}"] += values

    def take(self, contestant: str, measure: Measure, *measurements: str) -> None:
        for measurement in measurements:
            self.add(f"{contestant}.{measurement}", measure(measurement))

    def medians(self) -> Figures:
        return {name: statistics.median(values) for name, values in self._samples.items() if values}


@contextmanager
def worker(
    bundle: Path,
    threads: int,
    python: Path = Path(sys.executable),
    profiles: Path | None = None,
    **environment: str,
) -> Iterator[Measure]:
    """A process that holds the bundle, with its weights already read."""
    command = [python, Path(__file__).with_name("worker.py"), bundle, str(threads)]
    with subprocess.Popen(
        [*map(str, command), *([str(profiles)] if profiles else [])],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | environment,
    ) as process:

        def measure(name: str) -> Samples:
            assert process.stdin and process.stdout
            print(name, file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                raise SystemExit(f"The measurement '{name}' of {bundle} failed; see above.")
            return dict(json.loads(line))

        measure("warm_up")
        yield measure
