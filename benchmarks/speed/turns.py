"""Lets contestants take turns, so that a change in the machine's speed falls on all alike."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping

Samples = dict[str, list[float]]
Contestant = Callable[[], Samples]
Figures = dict[str, float]


def take_turns(contestants: Mapping[str, Contestant], rounds: int) -> Figures:
    """The median of each sample, as "contestant.sample"."""
    samples: defaultdict[str, list[float]] = defaultdict(list)
    for _ in range(rounds):
        for name, contestant in contestants.items():
            for part, values in contestant().items():
                samples[f"{name}.{part}"] += values
    return {name: statistics.median(values) for name, values in samples.items()}


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
