"""The starter's share of exact replies, and its steps a canvas, on held-out prompts."""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import get_args

import torch
from transformers import DiffusionGemmaForBlockDiffusion, Gemma4AssistantForCausalLM

from gemkiln import Appliance
from gemkiln.bundle.manifest import Precision
from gemkiln.store import starter
from gemkiln_export.export import export
from gemkiln_export.starter import score
from gemkiln_export.starter.drafting import follow_replies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, nargs="?", default=starter.CHECKPOINT)
    parser.add_argument("--prompts", type=int, default=100, help="for each row")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as opened:
        engines = {"transformers": score.in_transformers(given.checkpoint)}
        for precision in reversed(get_args(Precision)):
            export(str(given.checkpoint), Path(scratch, precision), precision)
            appliance = opened.enter_context(Appliance(Path(scratch, precision)))
            engines[precision] = score.in_gemkiln(appliance)
        small = opened.enter_context(Appliance(Path(scratch, "q4"), cache_bits=8))
        engines["q4, 8-bit cache"] = score.in_gemkiln(small)
        print(f"| Job | {' | '.join(engines)} |\n{'|---' * (len(engines) + 1)}|")
        steps = dict.fromkeys(engines, 0)
        for row in score.ROWS:
            cases, cells = score.held_out_cases(row, given.prompts), []
            for name, engine in engines.items():
                marks = [engine(case) for case in cases]
                taken = sum(mark.steps for mark in marks)
                steps[name] += taken
                right = sum(mark.right for mark in marks) / len(marks)
                cells.append(f"{right:.0%} in {taken / sum(m.canvases for m in marks):.1f}")
            print(f"| {row} | {' | '.join(cells)} |", flush=True)
        print(f"| All steps | {' | '.join(f'{count:,}' for count in steps.values())} |")
    target = DiffusionGemmaForBlockDiffusion.from_pretrained(given.checkpoint, dtype=torch.float32)
    beside = given.checkpoint.with_name(starter.DRAFTER_CHECKPOINT.name)
    drafter = Gemma4AssistantForCausalLM.from_pretrained(beside, dtype=torch.float32)
    print(follow_replies(target, drafter, given.prompts))


if __name__ == "__main__":
    main()
