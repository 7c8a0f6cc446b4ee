"""What lookup drafting gains on a reply that copies its prompt, and costs on one that does not.

    python benchmarks/lookup_speed.py BUNDLE [--layers N]

If BUNDLE does not exist, one with generated weights is written there first: the last N layers of
the 26B, with as large a share of its vocabulary, so that layers and head keep their proportion.

Generated weights copy nothing, so each reply's text is dictated: the whole model runs, and only the
tokens that it draws are replaced. Replies with and without drafts take turns round by round, so
that both meet the same machine. It exits with 1 if a target is missed.
"""

import argparse
import json
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from random import Random

from gemkiln import Appliance, RawPrompt, Reply
from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.model import Model
from gemkiln.runner.draft_planner import DraftPlanner
from gemkiln.runner.runner import Runner
from gemkiln.runner.segments import Outcome, Round, Segment
from gemkiln.scheduler.memory.plan import MemoryPlan
from gemkiln_export.export import write_bundle
from gemkiln_export.generated.checkpoint import generated_checkpoint
from gemkiln_export.generated.geometry import FULL_SIZE

LEAST_GAIN, MOST_COST = 2, 0.03
# The edited copy changes a few tokens this often.
EDIT_EVERY, EDIT_TOKENS = 48, 3


class DictatedRunner(Runner):
    """Runs each round of a batch by itself, and adds up the seconds by whether it could draft."""

    order = 1
    tokens: list[int]
    seconds: defaultdict[bool, float]
    # Apart, or the plain reply would spare the other its measurements of a plain step.
    planners: defaultdict[bool, DraftPlanner]

    def run(self, segments: Sequence[Segment]) -> list[Outcome]:
        self.order *= -1  # the second finds the processor's caches warmer
        return [self._run_alone(segment) for segment in segments[:: self.order]][:: self.order]

    def _run_alone(self, segment: Segment) -> Outcome:
        if not isinstance(segment, Round):
            return super().run([segment])[0]
        self.speculation.planner = self.planners[segment.adaptive]
        following, started = self.tokens[segment.start + 1 :], time.perf_counter()
        [outcome] = super().run([replace(segment, redraw=lambda d, *_: following[: len(d) + 1])])
        self.seconds[segment.adaptive] += time.perf_counter() - started
        return outcome


class Dictated(Appliance):
    def _open_runner(self, bundle: Bundle, plan: MemoryPlan, threads: int) -> Runner:
        self.runner = DictatedRunner(bundle, plan, threads)
        self.runner.speculation.drafter, self.runner.planners = None, defaultdict(DraftPlanner)
        return self.runner

    def compare(self, prompt: list[int], reply: list[int]) -> dict[str, float]:
        self.runner.tokens, self.runner.seconds = prompt + reply, defaultdict(float)
        streams = [
            self.stream(RawPrompt(prompt), max_tokens=len(reply), draft_tokens=n, ignore_eos=True)
            for n in (0, None)
        ]
        plain, drafted = (e for stream in streams for e in stream if isinstance(e, Reply))
        assert plain.token_ids == drafted.token_ids == reply
        seconds, drafts = self.runner.seconds, drafted.stats.drafts
        return {
            "plain_tokens_per_second": round(len(reply) / seconds[False], 2),
            "speed_up": round(seconds[False] / seconds[True], 3),
            "rounds": drafts.rounds,
            "drafted": drafts.drafted,
            "accepted": drafts.accepted,
        }


def part_of_the_model(layers: int) -> Model:
    whole = FULL_SIZE.text
    vocabulary = whole.vocabulary * layers // len(whole.layers) // 1024 * 1024
    text = whole.model_copy(update={"layers": whole.layers[-layers:], "vocabulary": vocabulary})
    return FULL_SIZE.model_copy(update={"text": text, "vision": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--tokens", type=int, default=192)
    parser.add_argument("--layers", type=int, default=len(FULL_SIZE.text.layers))
    given, random = parser.parse_args(), Random(0)
    if not given.bundle.exists():
        write_bundle(generated_checkpoint(part_of_the_model(given.layers)), given.bundle, "q4")

    def text() -> list[int]:
        """Of few different tokens, so that short matches by chance are common, as in prose."""
        return random.choices(range(50, 250), k=given.tokens)

    prompt, unrelated = text(), text()
    edited = [
        unrelated[n] if n % EDIT_EVERY >= EDIT_EVERY - EDIT_TOKENS else token
        for n, token in enumerate(prompt)
    ]
    with Dictated(given.bundle, slots=2, context=2 * given.tokens + 64) as appliance:
        appliance.compare(prompt, prompt[:24])  # maps the weights
        replies = {"copy": prompt, "copy with edits": edited, "unrelated": unrelated}
        figures = {name: appliance.compare(prompt, reply) for name, reply in replies.items()}
    print(json.dumps(figures, indent=1))
    gain, cost = figures["copy"]["speed_up"], 1 / figures["unrelated"]["speed_up"] - 1
    sys.exit(gain < LEAST_GAIN or cost > MOST_COST)


if __name__ == "__main__":
    main()
