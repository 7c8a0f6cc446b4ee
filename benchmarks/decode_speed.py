"""Times plain steps and rounds of drafts at full size, in turns with the memory's bandwidth.

    python benchmarks/decode_speed.py BUNDLE

If BUNDLE does not exist, a full-size one with generated weights is written there first (17 GB).
"""

import argparse
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray

from gemkiln import Appliance
from gemkiln.backends.library import instruction_set
from gemkiln.backends.machine import usable_cores
from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.manifest import BACKBONE_FILE
from gemkiln.runner.runner import Runner
from gemkiln.runner.segments import Outcome, Round, Rows, Segment, States
from gemkiln.scheduler.memory.plan import MemoryPlan
from gemkiln.store.opening import open_bundle
from gemkiln_export.export import write_bundle
from gemkiln_export.generated.checkpoint import generated_checkpoint, generated_drafter
from gemkiln_export.generated.geometry import FULL_SIZE, FULL_SIZE_DRAFTER

DRAFTS = 4
PROBE_BYTES = 2 << 30


class TimedRunner(Runner):
    """Keeps, by a round's rows, its seconds in all and by part, and the experts that it reached."""

    samples: defaultdict[int, defaultdict[str, list[float]]]

    def run(self, segments: Sequence[Segment]) -> list[Outcome]:
        started = time.perf_counter()
        outcomes = super().run(segments)
        if isinstance(segments[0], Round):
            marks = [started, *self._marks, time.perf_counter()]
            sample = self.samples[self._routes.shape[1]]
            for part, seconds in zip(("drafter", "backbone", "head"), np.diff(marks), strict=True):
                sample[part].append(seconds)
            sample["experts"].append(statistics.mean(len(np.unique(r)) for r in self._routes))
            sample["started"].append(started)
        return outcomes

    def run_backbone(self, segments: Sequence[Rows]) -> States:
        started = time.perf_counter()
        states = super().run_backbone(segments)
        self._marks, self._routes = (started, time.perf_counter()), np.asarray(states.routes)
        return states


class TimedAppliance(Appliance):
    def _open_runner(self, bundle: Bundle, plan: MemoryPlan, threads: int) -> Runner:
        self.runner = TimedRunner(bundle, plan, threads)
        return self.runner

    def time_rounds(self, prompt: str, drafts: int, tokens: int, seed: int) -> dict[str, float]:
        """Medians. `whole` runs from one round's start to the next, so Python's share is in it."""
        self.runner.samples = defaultdict(lambda: defaultdict(list))
        self.chat(prompt, mode="autoregressive", draft_tokens=drafts, max_tokens=tokens, seed=seed)
        sample = self.runner.samples[drafts + 1]
        sample["whole"] = np.diff(sample.pop("started")).tolist()
        return {part: statistics.median(values) for part, values in sample.items()}


def bytes_of_a_plain_step(bundle: Bundle) -> float:
    """The table, every dense weight that a text row needs, and the chosen experts."""
    text, total = bundle.model.text, 0.0
    graph = onnx.load_model(bundle.folder / BACKBONE_FILE, load_external_data=False).graph
    for tensor in graph.initializer:
        size = next(int(entry.value) for entry in tensor.external_data if entry.key == "length")
        if "self_conditioning" not in tensor.name:
            total += size * (
                text.experts_per_token / text.experts if ".experts." in tensor.name else 1
            )
    return total


def bandwidths(memory: NDArray[np.uint8], threads: int) -> list[float]:
    """Bytes a second, of several passes over far more memory than the caches hold."""

    def one_pass() -> float:
        workers = [threading.Thread(target=part.max) for part in np.array_split(memory, threads)]
        started = time.perf_counter()
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        return memory.nbytes / (time.perf_counter() - started)

    return [one_pass() for _ in range(6)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--prompt-tokens", type=int, default=512)
    arguments = parser.parse_args()
    if not arguments.bundle.exists():
        target, drafter = generated_checkpoint(FULL_SIZE), generated_drafter(FULL_SIZE_DRAFTER)
        write_bundle(target, arguments.bundle, "q4", drafter=drafter)
    threads, weights = usable_cores(), bytes_of_a_plain_step(open_bundle(arguments.bundle))
    memory = np.ones(PROBE_BYTES, np.uint8)
    letters = np.random.default_rng(0).integers(33, 127, size=arguments.prompt_tokens)
    prompt, turns = "".join(map(chr, letters)), []
    with TimedAppliance(arguments.bundle, slots=1, context=4096) as appliance:
        appliance.time_rounds(prompt, DRAFTS, 32, seed=-1)  # maps the weights
        for seed in range(arguments.turns):
            turn: dict[str, float] = {}
            passes: list[float] = []
            for name, drafts in (("plain", 0), ("round", DRAFTS)):
                passes += bandwidths(memory, threads)
                times = appliance.time_rounds(prompt, drafts, 16, seed)
                turn |= {f"{name} {part}": value for part, value in times.items()}
            turn["bandwidth"] = statistics.median(passes)
            turn["share of best"] = weights / turn["plain whole"] / max(passes)
            turn["share"] = weights / turn["plain whole"] / turn["bandwidth"]
            turn["cost"] = turn["round whole"] / turn["plain whole"]
            turns.append(turn)
    report(turns, weights, threads)


def report(turns: list[dict[str, float]], weights: float, threads: int) -> None:
    def middle(name: str) -> float:
        return statistics.median(turn[name] for turn in turns)

    def spread(name: str, form: str) -> str:
        values = [turn[name] for turn in turns]
        return f"{middle(name):{form}} ({min(values):{form}} to {max(values):{form}})"

    print(f"{threads} threads, {instruction_set()}, medians of {len(turns)} turns")
    print(f"{'':<20}{'plain step':>12}{f'{DRAFTS} drafts':>12}")
    for part in ("whole", "drafter", "backbone", "head"):
        cells = (f"{1000 * middle(f'{name} {part}'):>12.0f}" for name in ("plain", "round"))
        print(f"{f'{part}, ms':<20}{''.join(cells)}")
    print(
        f"{'experts a layer':<20}{middle('plain experts'):>12.1f}{middle('round experts'):>12.1f}"
    )
    print(f"bandwidth: {middle('bandwidth') / 1e9:.1f} GB/s; a plain step: {weights / 1e9:.2f} GB")
    print(f"a plain step's share of the bandwidth: {spread('share', '.0%')}")
    print(f"and of each turn's fastest pass: {spread('share of best', '.0%')}")
    print(f"a round, in plain steps: {spread('cost', '.2f')}")


if __name__ == "__main__":
    main()
