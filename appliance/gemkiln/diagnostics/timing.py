"""The measurements of `gemkiln bench`."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from gemkiln.api.appliance import Appliance
from gemkiln.api.waiting import ASSUMED_STEPS
from gemkiln.bundle.folder import Bundle
from gemkiln.events import Reply, Stats, Step
from gemkiln.options import Mode
from gemkiln.runner.runner import Runner
from gemkiln.runner.segments import CanvasPass, Outcome, Rows, Segment, States
from gemkiln.scheduler.memory.plan import MemoryPlan

WARM_UP_TOKENS = 512


class _TimedRunner(Runner):
    """Adds up the seconds of denoising passes, and of the backbone within them."""

    seconds: defaultdict[str, float]

    def run(self, segments: Sequence[Segment]) -> list[Outcome]:
        started = time.perf_counter()
        outcomes = super().run(segments)
        self._count("passes", segments, started)
        return outcomes

    def run_backbone(self, segments: Sequence[Rows]) -> States:
        started = time.perf_counter()
        states = super().run_backbone(segments)
        self._count("layers", segments, started)
        return states

    def _count(self, part: str, segments: Sequence[Segment], started: float) -> None:
        if isinstance(segments[0], CanvasPass):
            self.seconds[part] += time.perf_counter() - started


class TimedAppliance(Appliance):
    def _open_runner(self, bundle: Bundle, plan: MemoryPlan, threads: int) -> Runner:
        self.bundle, self.plan = bundle, plan
        self.runner = runner = _TimedRunner(bundle, plan, threads)
        self.seconds = runner.seconds = defaultdict(float)
        return runner


def time_prompt(
    appliance: TimedAppliance, mode: Mode, prompt_tokens: int, steps: int
) -> dict[str, Any]:
    """The prefill, and in diffusion mode the steps of the first canvas."""
    # A digit is one token in every tokenizer that these models use. The first differs, or the
    # warm-up would leave the prompt in the cache.
    digits = "".join(map(str, np.random.default_rng(0).integers(10, size=prompt_tokens - 1)))

    def options(steps: int) -> dict[str, Any]:
        denoising = {"max_steps": steps, "confidence_threshold": 0} if mode == "diffusion" else {}
        return {"mode": mode, "seed": 0, "max_tokens": 1, **denoising}

    appliance.chat(f"0{digits}"[:WARM_UP_TOKENS], **options(2))
    appliance.seconds.clear()
    *events, reply = appliance.stream(f"1{digits}", **options(steps))
    assert isinstance(reply, Reply)
    stats = reply.stats
    encoded = stats.prompt_tokens - stats.cached_tokens
    figures = {
        "prompt_tokens": stats.prompt_tokens,
        "prefill_tokens_per_second": round(encoded / stats.prefill_seconds, 1),
    }
    if mode == "diffusion":
        figures["canvas_length"] = next(len(e.canvas) for e in events if isinstance(e, Step))
        figures["steps"] = stats.steps
        whole = _writing_seconds(stats)
        passes, layers = appliance.seconds["passes"], appliance.seconds["layers"]
        parts = {"": whole, "_layers": layers, "_head": passes - layers, "_other": whole - passes}
        for part, seconds in parts.items():
            figures[f"step{part}_seconds"] = round(seconds / stats.steps, 6)
    return figures


def time_replies(appliance: Appliance, prompts: Sequence[str], tokens: int) -> dict[str, Any]:
    """Diffusion with the model's own settings, from the request to the reply."""
    runs = [appliance.chat(p, mode="diffusion", max_tokens=tokens, seed=0).stats for p in prompts]
    canvases = [canvas for stats in runs for canvas in stats.canvases]
    returned, seconds = sum(s.returned_tokens for s in runs), sum(s.seconds for s in runs)
    return {
        "canvases": len(canvases),
        "settled_canvases": sum(canvas.settled for canvas in canvases),
        "steps_per_canvas": round(sum(canvas.steps for canvas in canvases) / len(canvases), 1),
        "returned_tokens": returned,
        "returned_tokens_per_second": round(returned / seconds, 2),
    }


def project_replies(figures: dict[str, Any]) -> dict[str, Any]:
    """For generated weights, which never settle. A canvas is denoised, and then encoded."""
    length = figures["canvas_length"]
    seconds = (
        ASSUMED_STEPS * figures["step_seconds"] + length / figures["prefill_tokens_per_second"]
    )
    return {
        "assumed_steps_per_canvas": ASSUMED_STEPS,
        "projected_tokens_per_second": round(length / seconds, 2),
    }


def time_decoding(
    appliance: Appliance, prompts: Sequence[str], tokens: int, drafts: int | None
) -> dict[str, Any]:
    """Each prompt gets the same reply twice, without and with drafts."""

    def run(prompt: str, drafts: int | None, tokens: int) -> Stats:
        options: dict[str, Any] = {"draft_tokens": drafts, "max_tokens": tokens, "seed": 0}
        return appliance.chat(prompt, mode="autoregressive", **options).stats

    def speed(runs: Sequence[Stats]) -> float:
        return sum(stats.returned_tokens for stats in runs) / sum(map(_writing_seconds, runs))

    run("Warm up", drafts, 8)
    plain, drafted = zip(*([run(p, n, tokens) for n in (0, drafts)] for p in prompts), strict=True)
    rounds = sum(stats.drafts.rounds_with_drafts for stats in drafted)
    accepted = sum(stats.drafts.accepted for stats in drafted)
    return {
        "plain_tokens_per_second": round(speed(plain), 2),
        "draft_tokens": drafts,
        "acceptance_length": round(1 + accepted / rounds, 2) if rounds else None,
        "drafted_tokens_per_second": round(speed(drafted), 2),
        "drafting_speed_up": round(speed(drafted) / speed(plain), 2),
    }


def _writing_seconds(stats: Stats) -> float:
    return stats.seconds - stats.queue_seconds - stats.prefill_seconds
