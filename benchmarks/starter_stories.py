"""What each precision and setting does to the starter's stories, which take many steps."""

import argparse
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args
from unittest import mock

from gemkiln import Appliance
from gemkiln.backends.library import instruction_set
from gemkiln.bundle.manifest import Precision
from gemkiln.store import starter
from gemkiln_export.export import export
from gemkiln_export.starter.score import in_gemkiln, in_transformers
from gemkiln_export.starter.story_score import Telling, share_read_rightly, tell_stories
from gemkiln_ui.chat.settings import PACES

# Each is one change from `q4` as it comes.
OPTIONS: dict[str, dict[str, Any]] = {
    **{f"The pace {name.title()}": options for name, options in PACES.items() if options},
    **{f"Canvases of {length}": {"canvas_length": length} for length in (16, 8)},
    "Left to right": {"mode": "autoregressive"},
}
SHORTCUTS = {"No shortcuts": "none"}
if instruction_set() in ("avx512", "avx512-bf16"):  # elsewhere the usual ones are all that run
    SHORTCUTS["All shortcuts"] = "all"


def tellings(checkpoint: Path, bundles: Path, seeds: int) -> Iterator[tuple[str, Telling]]:
    def told(precision: str = "q4", **settings: Any) -> Telling:
        with Appliance(bundles / precision, **settings) as appliance:
            return tell_stories(in_gemkiln(appliance), seeds)

    yield "transformers", tell_stories(in_transformers(checkpoint), seeds)
    for precision in reversed(get_args(Precision)):
        yield f"`{precision}`", told(precision)
    yield "The 8-bit cache", told(cache_bits=8)
    for name, shortcuts in SHORTCUTS.items():
        with mock.patch.dict(os.environ, GEMKILN_SHORTCUTS=shortcuts):
            telling = told()
        yield name, telling
    with Appliance(bundles / "q4") as appliance:
        for name, options in OPTIONS.items():
            yield name, tell_stories(in_gemkiln(appliance, **options), seeds)
        yield "After another story", tell_stories(in_gemkiln(appliance), seeds, after_another=True)


def row(name: str, telling: Telling, seeds: int) -> str:
    cells = [name, f"{telling.valid:.1%}", f"{telling.different}", "", "", ""]
    if telling.canvases:
        per_canvas, per_story = telling.steps / telling.canvases, telling.steps / seeds
        cells[3:] = f"{telling.settled:.1%}", f"{per_canvas:.1f}", f"{per_story:.1f}"
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, nargs="?", default=starter.CHECKPOINT)
    parser.add_argument("--seeds", type=int, default=500)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for precision in get_args(Precision):
            export(str(given.checkpoint), Path(scratch, precision), precision)
        print("| | Valid | Different | Settled | Steps a canvas | Steps a story |")
        print("|---" * 6 + "|")
        for name, telling in tellings(given.checkpoint, Path(scratch), given.seeds):
            print(row(name, telling, given.seeds), flush=True)
        for precision in get_args(Precision):
            with Appliance(Path(scratch, precision)) as appliance:
                print(f"read at {precision}: {share_read_rightly(appliance, given.seeds):.1%}")


if __name__ == "__main__":
    main()
