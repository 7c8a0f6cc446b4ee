"""What the shortcuts change, against the same bundle with GEMKILN_SHORTCUTS=none.

    python benchmarks/shortcut_error.py [BUNDLE]

A second runner without shortcuts is fed every batch, so each step is compared on the same inputs.
With no bundle it takes the starter at q4, and also scores both on held-out prompts.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import numpy as np

from gemkiln import Appliance
from gemkiln.bundle.folder import Bundle
from gemkiln.runner.runner import Runner
from gemkiln.runner.segments import Outcome, Samples, Segment
from gemkiln.scheduler.memory.plan import MemoryPlan
from gemkiln.store import starter
from gemkiln_export.export import export
from gemkiln_export.starter import score


class ShadowedRunner(Runner):
    """Keeps each position's errors, as shares of what is allowed."""

    def __init__(self, bundle: Bundle, plan: MemoryPlan, threads: int) -> None:
        super().__init__(bundle, plan, threads)
        with mock.patch.dict(os.environ, GEMKILN_SHORTCUTS="none"):
            self._exact = Runner(bundle, plan, threads)
        self.errors: dict[str, list[float]] = {"entropy": [], "soft_embedding": []}

    def run(self, segments: Sequence[Segment]) -> list[Outcome]:
        outcomes = super().run(segments)
        for quick, exact in zip(outcomes, self._exact.run(segments), strict=True):
            if isinstance(quick, Samples) and isinstance(exact, Samples):
                allowed = np.maximum(0.01 * exact.entropy, 0.0005)
                self.errors["entropy"] += list(abs(quick.entropy - exact.entropy) / allowed)
                ours, due = np.asarray(quick.soft_embedding), np.asarray(exact.soft_embedding)
                if due.any():  # a last step has none
                    off, length = np.linalg.norm([ours - due, due], axis=2)
                    self.errors["soft_embedding"] += list(off / (0.01 * length))
        return outcomes

    def copy_page(self, kind: str, source: int, target: int) -> None:
        super().copy_page(kind, source, target)
        self._exact.copy_page(kind, source, target)

    def close(self) -> None:
        super().close()
        self._exact.close()


class ShadowedAppliance(Appliance):
    def _open_runner(self, bundle: Bundle, plan: MemoryPlan, threads: int) -> Runner:
        self._runner = ShadowedRunner(bundle, plan, threads)
        return self._runner

    def errors(self) -> dict[str, float]:
        figures: dict[str, float] = {"positions": len(self._runner.errors["entropy"])}
        for name, shares in self._runner.errors.items():
            figures[f"worst_{name}_share"] = float(max(shares))
            figures[f"{name}_beyond"] = int(np.greater(shares, 1).sum())
        return figures


def compare_on_starter(bundle: Path, cases: Sequence[score.Case]) -> dict[str, float]:
    figures: dict[str, float] = {"replies": len(cases)}
    with mock.patch.dict(os.environ, GEMKILN_SHORTCUTS="none"):
        exact = Appliance(bundle)
    with exact, ShadowedAppliance(bundle) as quick:
        for suffix, appliance in (("", quick), ("_without", exact)):
            marks = list(map(score.in_gemkiln(appliance), cases))
            figures[f"right{suffix}"] = sum(mark.right for mark in marks)
            figures[f"steps{suffix}"] = sum(mark.steps for mark in marks)
        return figures | quick.errors()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, nargs="?")
    parser.add_argument("--prompts", type=int, default=30, help="for each of the starter's rows")
    parser.add_argument("--steps", type=int, default=3, help="of another bundle")
    given = parser.parse_args()
    if given.bundle:
        with ShadowedAppliance(given.bundle, slots=1, context=2048) as appliance:
            appliance.chat("Explain tides.", seed=0, max_tokens=1, max_steps=given.steps)
            figures = appliance.errors()
    else:
        cases = [case for row in score.ROWS for case in score.held_out_cases(row, given.prompts)]
        with tempfile.TemporaryDirectory() as scratch:
            export(str(starter.CHECKPOINT), Path(scratch, "q4"), "q4")
            figures = compare_on_starter(Path(scratch, "q4"), cases)
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
