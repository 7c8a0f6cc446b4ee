"""What a round with z-lab's DFlash costs on this CPU, which is the acceptance at which it pays.

The drafter and the head are whole. Of the target's 30 layers, `--layers` are run, and their time
is scaled up. Random tokens are checked in place of the drafts, since a generated drafter may repeat
one token, whose rows would share their experts.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from random import Random
from statistics import median
from typing import Any

from gemkiln.diagnostics.timing import TimedAppliance
from gemkiln.runner.drafters.blocks import Guesses
from gemkiln.runner.segments import Round
from gemkiln.store.opening import open_bundle
from gemkiln_export.export import write_bundle
from gemkiln_export.generated.checkpoint import generated_checkpoint, generated_drafter
from gemkiln_export.generated.geometry import FULL_SIZE, FULL_SIZE_DFLASH

DRAFTS = (0, 1, 3, 7, 15)
ALL_LAYERS = len(FULL_SIZE.text.layers)
Seconds = dict[str, float]


def write(folder: Path, layers: int) -> None:
    """The drafter has all of its six taps if there are six layers or more."""
    text = FULL_SIZE.text.model_copy(update={"layers": FULL_SIZE.text.layers[-layers:]})
    model = FULL_SIZE.model_copy(update={"text": text})
    taps = tuple(range(-1, layers - 1))[-len(FULL_SIZE_DFLASH.taps) :]
    drafter = FULL_SIZE_DFLASH.model_copy(update={"taps": taps, "target_layers": layers})
    write_bundle(generated_checkpoint(model), folder, "q4", None, generated_drafter(drafter))


def measure(folder: Path, prompt_tokens: int, rounds: int) -> dict[int, list[Seconds]]:
    """By the number of drafts, the parts of each round. The numbers take turns."""
    found: dict[int, list[Seconds]] = defaultdict(list)
    parts: Seconds = defaultdict(float)
    random = Random(0)

    def timed(part: str, work: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = work(*arguments)
            parts[part] += time.perf_counter() - started
            return result

        return run

    with TimedAppliance(folder, "cpu", context=4096, slots=1) as appliance:
        runner: Any = appliance.runner
        drafter, whole = runner.speculation.drafter, timed("whole", runner.run)
        runner.speculation.free_drafters.clear()
        runner.run_backbone = timed("layers", runner.run_backbone)
        guess, drafter.encode = timed("block", drafter.guess), timed("keys", drafter.encode)
        drafter.guess = lambda asked: [
            Guesses(random.choices(range(FULL_SIZE.text.vocabulary), k=len(own.tokens)))
            for own in guess(asked)
        ]

        def run(segments: list[Any]) -> Any:
            parts.clear()
            if not isinstance(segments[0], Round) or segments[0].most_drafts < DRAFTS[-1]:
                return whole(segments)
            drafts = DRAFTS[sum(map(len, found.values())) % len(DRAFTS)]
            outcomes = whole([replace(segments[0], most_drafts=drafts)])
            found[drafts].append(parts.copy())
            return outcomes

        runner.run = run
        options: dict[str, Any] = {"mode": "autoregressive", "seed": 0, "ignore_eos": True}
        tokens = rounds * len(DRAFTS) + DRAFTS[-1]
        appliance.chat("7" * prompt_tokens, draft_tokens=DRAFTS[-1], max_tokens=tokens, **options)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=9, help="of each size; 0 only writes")
    parser.add_argument("--keep", type=Path, help="where the bundle is kept for the next run")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = given.keep or Path(scratch, "bundle")
        if not folder.exists():
            write(folder, given.layers)
        if not given.rounds:
            return
        scale = ALL_LAYERS / len(open_bundle(folder).model.text.layers)
        found = measure(folder, given.prompt_tokens, given.rounds)
    times = {
        drafts: {
            part: median(own[part] for own in runs) for part in ("whole", "layers", "block", "keys")
        }
        for drafts, runs in found.items()
    }
    for own in times.values():
        own["whole"] += (scale - 1) * own["layers"]
    # The step of a bundle with no block drafter.
    plain = times[0]["whole"] - times[0]["keys"]
    print(f"A plain step of {ALL_LAYERS} layers: {1000 * plain:.0f} ms. In plain steps:\n")
    print(
        "| Drafts checked | The block | The drafter's keys | The whole round |\n|---|---|---|---|"
    )
    for drafts, own in times.items():
        cells = (f"{own[part] / plain:.2f}" for part in ("block", "keys", "whole"))
        print(f"| {drafts} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
