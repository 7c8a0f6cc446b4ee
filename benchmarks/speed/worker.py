"""Holds one model and measures it on request: `python worker.py BUNDLE THREADS [PROFILE_FOLDER]`.

Each line of input names a measurement, and each line of output has its samples as JSON. Earlier
releases run this file too, so it uses only gemkiln's public names, and times graphs from outside.
"""

import io
import json
import re
import sys
import time
from collections import defaultdict
from contextlib import closing
from itertools import count, pairwise
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

from gemkiln import Appliance, Progress, Step

# After gemkiln, which turns its telemetry off.
from onnxruntime import InferenceSession  # isort: skip

PROMPT_TOKENS, TIMED_STEPS, TIMED_TOKENS = 512, 2, 24
# Each graph, by an input that only it has.
GRAPHS = {"row_kinds": "layers", "chosen_rows": "head", "pixels": "tower", "states": "drafter"}

Samples = dict[str, list[float]]


class Worker:
    def __init__(self, bundle: str, threads: int, profiles: Path | None) -> None:
        self._runs: list[tuple[str, float, float]] = []
        self._sessions: list[Any] = []
        self._seeds = count()
        self._watch_sessions(profiles)
        self._app = Appliance(bundle, "cpu", threads=threads, context=2048, slots=1)
        self._prompt = self._new_prompt()

    def warm_up(self) -> Samples:
        """Maps the weights, and opens the graphs that are made on demand."""
        self.prefill()
        return self.tokens()

    def prefill(self) -> Samples:
        self._prompt = self._new_prompt()
        stats = self._app.chat(self._prompt, mode="autoregressive", max_tokens=1).stats
        return {"rate": [(stats.prompt_tokens - stats.cached_tokens) / stats.prefill_seconds]}

    def steps(self) -> Samples:
        """After the last prefill's prompt. A first step has no self-conditioning."""
        times, entropies = self._denoise(1 + TIMED_STEPS)
        first, *later = (end - start for start, end in pairwise(times))
        parts = {graph: self._seconds(graph, times[1], times[-1]) for graph in ("layers", "head")}
        return {"first": [first], "seconds": later, "entropy": entropies, **parts}

    def auto_steps(self) -> Samples:
        times, _ = self._denoise(1 + TIMED_STEPS, canvas_length="auto")
        first, *later = (end - start for start, end in pairwise(times))
        return {"first": [first], "seconds": later}

    def tokens(self, drafts: int = 0) -> Samples:
        """Runs of the model a second, after a short prompt as llama-bench has it."""
        options: dict[str, Any] = {"max_tokens": 1 + TIMED_TOKENS + drafts, "draft_tokens": drafts}
        started = time.perf_counter()
        stats = self._app.chat("Hello", mode="autoregressive", seed=0, **options).stats
        starts = [start for graph, start, _ in self._runs if graph == "layers" and start > started]
        # The last rounds have no room for all their drafts.
        starts = starts[-stats.drafts.rounds :][: stats.drafts.rounds - drafts]
        return {
            "rate": [(len(starts) - 1) / (starts[-1] - starts[0])],
            "layers": self._seconds("layers", starts[0], starts[-1]),
            "head": self._seconds("next token", starts[0], starts[-1]),
        }

    def rounds(self) -> Samples:
        return self.tokens(drafts=4)

    def tower(self) -> Samples:
        """A picture of this shape fills the default budget of 280 soft tokens exactly."""
        random = np.random.default_rng(next(self._seeds))
        picture, started = io.BytesIO(), time.perf_counter()
        Image.fromarray(random.integers(256, size=(672, 960, 3), dtype=np.uint8)).save(
            picture, "PNG"
        )
        self._app.chat("Describe it.", [picture.getvalue()], mode="autoregressive", max_tokens=1)
        ended = time.perf_counter()
        return {"seconds": self._seconds("tower", started, ended), "reply": [ended - started]}

    def memory(self) -> Samples:
        """The peak resident size, less the repeats of a file that several graphs map."""
        [peak] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        mapped = re.findall(
            r"(/\S+\.weights)\n(?:.*\n)*?Rss:\s*(\d+)", Path("/proc/self/smaps").read_text()
        )
        by_file = defaultdict(list)
        for name, size in mapped:
            by_file[name].append(int(size))
        repeats = sum(
            max(0, sum(own) - Path(name).stat().st_size // 1024) for name, own in by_file.items()
        )
        return {"peak": [1024 * (int(peak) - repeats)]}

    def profile(self) -> Samples:
        """Each operator's seconds in a late step. It ends the profiling."""
        seconds: defaultdict[str, float] = defaultdict(float)
        for session in self._sessions:
            events = json.loads(Path(session.end_profiling()).read_text())
            if _graph(session) not in ("layers", "head"):
                continue
            # The very last run may be one that was cancelled.
            run = [event for event in events if event["name"] == "model_run"][-2]
            for event in events:
                if (
                    event["name"].endswith("_kernel_time")
                    and 0 <= event["ts"] - run["ts"] < run["dur"]
                ):
                    seconds[event["args"]["op_name"]] += event["dur"] / 1e6
        return {name: [total] for name, total in seconds.items()}

    def _denoise(self, steps: int, **options: Any) -> tuple[list[float], list[float]]:
        """When the prompt was read and each step ended, and the steps' mean entropies."""
        times, entropies = [0.0], []
        with closing(self._app.stream(self._prompt, seed=0, **options)) as events:
            for event in events:
                if isinstance(event, Progress):
                    times[0] = time.perf_counter()
                elif isinstance(event, Step):
                    times.append(time.perf_counter())
                    entropies.append(float(np.mean(event.entropy)))
                    if event.step == steps:
                        break
        while self._app.load.running:  # or the step under way would run into the next turn
            time.sleep(0.01)
        return times, entropies

    def _new_prompt(self) -> str:
        """A character is a token, and new ones miss the prefix cache."""
        length = PROMPT_TOKENS - self._app.count_tokens("0") + 1
        codes = np.random.default_rng(next(self._seeds)).integers(33, 127, size=length)
        return "".join(map(chr, codes))

    def _seconds(self, graph: str, start: float, end: float) -> list[float]:
        return [b - a for name, a, b in self._runs if name == graph and start <= b <= end]

    def _watch_sessions(self, profiles: Path | None) -> None:
        create, run = InferenceSession.__init__, InferenceSession.run_with_iobinding

        def created(session: Any, graph: Any, options: Any, **others: Any) -> None:
            if profiles:
                options.enable_profiling = True
                options.profile_file_prefix = str(profiles / str(len(self._sessions)))
                self._sessions.append(session)
            create(session, graph, options, **others)

        def timed(session: Any, *arguments: Any) -> None:
            started = time.perf_counter()
            run(session, *arguments)
            self._runs.append((_graph(session), started, time.perf_counter()))

        mock.patch.multiple(InferenceSession, __init__=created, run_with_iobinding=timed).start()


def _graph(session: Any) -> str:
    return next((GRAPHS[i.name] for i in session.get_inputs() if i.name in GRAPHS), "next token")


if __name__ == "__main__":
    worker = Worker(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]) if sys.argv[3:] else None)
    for line in sys.stdin:
        print(json.dumps(getattr(worker, line.strip())()), flush=True)
