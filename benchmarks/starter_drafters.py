"""Tokens a round for the starter's own drafter and for others, on held-out prompts.

Replies are greedy, and lookup and grammar drafts are off.
"""

import argparse
import tempfile
from pathlib import Path

from gemkiln.diagnostics.timing import TimedAppliance
from gemkiln.store import starter
from gemkiln_export.export import export
from gemkiln_export.starter.jobs import JOBS
from gemkiln_export.starter.score import LONGEST_REPLY, held_out_cases


def tokens_a_round(appliance: TimedAppliance, drafts: int, prompts: int) -> float:
    stats = [
        appliance.chat(
            case.exchange.messages,
            tools=case.exchange.tools,
            mode="autoregressive",
            temperature=0,
            draft_tokens=drafts,
            max_tokens=LONGEST_REPLY,
        ).stats.drafts
        for job in JOBS
        if job != "colour"
        for case in held_out_cases(job, prompts)
    ]
    return 1 + sum(s.accepted for s in stats) / sum(s.rounds for s in stats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drafters", type=Path, nargs="*")
    parser.add_argument("--prompts", type=int, default=20, help="for each job")
    parser.add_argument("--drafts", type=int, nargs="+", default=[4, 7])
    given = parser.parse_args()
    for drafter in (starter.DRAFTER_CHECKPOINT, *given.drafters):
        with tempfile.TemporaryDirectory() as scratch:
            export(str(starter.CHECKPOINT), Path(scratch, "b"), "q4", drafter=str(drafter))
            with TimedAppliance(Path(scratch, "b"), context=4096) as appliance:
                appliance.runner.speculation.free_drafters.clear()
                for drafts in given.drafts:
                    tokens = tokens_a_round(appliance, drafts, given.prompts)
                    print(f"{drafter.name}, {drafts} drafts: {tokens:.2f} tokens a round")


if __name__ == "__main__":
    main()
