"""Times plain steps and rounds of 7 drafts at Qwen3.5-27B's widths, in turns with the bandwidth.

    python benchmarks/hybrid_speed.py BUNDLE

If BUNDLE does not exist, one at q4 with generated weights and a DSpark is written there first. With
fewer layers, the vocabulary and the drafter shrink too, so that each keeps its share. The drafter
runs, and its drafts are then swapped for the right ones. All are accepted, which makes the replay
of the recurrent state the longest that it can be.
"""

import argparse
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from speed.peak import Peak

from gemkiln import Appliance, RawPrompt
from gemkiln.backends.library import instruction_set
from gemkiln.backends.machine import usable_cores
from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.manifest import BACKBONE_WEIGHTS_FILE, SCREEN_FILE
from gemkiln.runner.drafters.blocks import Guesses
from gemkiln.runner.runner import Runner
from gemkiln.runner.segments import Outcome, Round, Segment
from gemkiln.scheduler.memory.plan import MemoryPlan
from gemkiln_export.export import write_bundle
from gemkiln_export.generated.checkpoint import generated_checkpoint, generated_drafter
from gemkiln_export.generated.hybrid import LAYERS, VOCABULARY, dspark_for, qwen_27b

DRAFTS, ROUNDS, PROMPT_TOKENS = 7, 4, 64


class TimedRunner(Runner):
    starts: list[float]

    def run(self, segments: Sequence[Segment]) -> list[Outcome]:
        if isinstance(segments[0], Round):
            self.starts.append(time.perf_counter())
        return super().run(segments)


class Timed(Appliance):
    def _open_runner(self, bundle: Bundle, plan: MemoryPlan, threads: int) -> Runner:
        self.runner = TimedRunner(bundle, plan, threads)
        self.runner.speculation.free_drafters.clear()
        self._due: list[int] = []
        drafter: Any = self.runner.speculation.drafter
        guess = drafter.guess

        def foresee(asked: Sequence[tuple[Round, int]]) -> list[Guesses]:
            guess(asked)
            return [Guesses(self._due[round_.start + 1 :][:count]) for round_, count in asked]

        drafter.guess = foresee
        return self.runner

    def round_seconds(self, drafts: int) -> float:
        """From one round's start to the next, with Python's share. Plain steps come first."""
        self.runner.starts = []
        prompt, tokens = RawPrompt(list(range(300, 300 + PROMPT_TOKENS))), ROUNDS * (DRAFTS + 1)
        reply = self.chat(prompt, draft_tokens=drafts, max_tokens=tokens, seed=0, ignore_eos=True)
        assert reply.stats.drafts.rounds == tokens // (drafts + 1)
        self._due = [*reply.prompt_ids, *reply.token_ids]
        return float(np.median(np.diff(self.runner.starts)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--layers", type=int, default=LAYERS, choices=range(4, LAYERS + 1, 4))
    parser.add_argument("--turns", type=int, default=5, help="0 only writes the bundle")
    given = parser.parse_args()
    if not given.bundle.exists():
        model = qwen_27b(given.layers, VOCABULARY * given.layers // LAYERS)
        drafter = generated_drafter(dspark_for(model.text, given.layers))
        write_bundle(generated_checkpoint(model), given.bundle, "q4", None, drafter)
    if not given.turns:
        return
    read = sum(
        (given.bundle / name).stat().st_size for name in (BACKBONE_WEIGHTS_FILE, SCREEN_FILE)
    )
    peak, shares, costs = Peak(threads := usable_cores()), [], []
    print(f"{read / 1e9:.2f} GB a step, {threads} threads, {instruction_set()}")
    with Timed(given.bundle, "cpu", context=2048, slots=1) as timed:
        for _ in range(given.turns):
            [bandwidth] = peak()["memory"]
            plain, drafted = timed.round_seconds(0), timed.round_seconds(DRAFTS)
            shares.append(read / plain / bandwidth)
            costs.append(drafted / plain)
            print(f"{bandwidth / 1e9:.1f} GB/s; a step {plain:.3f} s; a round {drafted:.3f} s")
    for name, values in (("Share of the bandwidth", shares), ("A round in plain steps", costs)):
        print(f"{name}: {statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()
