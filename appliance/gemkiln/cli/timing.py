"""The measurements of `gemkiln bench`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gemkiln.appliance import Appliance
from gemkiln.events import Reply, Stats, Step
from gemkiln.options import Mode

WARM_UP_TOKENS = 512


def time_prompt(appliance: Appliance, mode: Mode, prompt_tokens: int, steps: int) -> dict[str, Any]:
    """The prefill, and in diffusion mode the steps of the first canvas."""
    # A digit is one token in every tokenizer that these models use. The first differs, or the
    # warm-up would leave the prompt in the cache.
    digits = "".join(map(str, np.random.default_rng(0).integers(10, size=prompt_tokens - 1)))

    def options(steps: int) -> dict[str, Any]:
        denoising = {"max_steps": steps, "confidence_threshold": 0} if mode == "diffusion" else {}
        return {"mode": mode, "seed": 0, "max_tokens": 1, **denoising}

    appliance.chat(f"0{digits}"[:WARM_UP_TOKENS], **options(2))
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
        figures["step_seconds"] = round(_writing_seconds(stats) / stats.steps, 6)
    return figures


def time_decoding(
    appliance: Appliance, prompts: Sequence[str], tokens: int, drafts: int
) -> dict[str, Any]:
    """Each prompt gets the same reply twice, without and with drafts."""

    def run(prompt: str, drafts: int, tokens: int) -> Stats:
        options: dict[str, Any] = {"draft_tokens": drafts, "max_tokens": tokens, "seed": 0}
        return appliance.chat(prompt, mode="autoregressive", **options).stats

    def speed(runs: Sequence[Stats]) -> float:
        return sum(stats.returned_tokens for stats in runs) / sum(map(_writing_seconds, runs))

    counts = (0, drafts) if appliance.has_drafter else (0,)
    run("Warm up", counts[-1], 8)
    plain, *others = zip(*([run(p, n, tokens) for n in counts] for p in prompts), strict=True)
    figures: dict[str, Any] = {"plain_tokens_per_second": round(speed(plain), 2)}
    for drafted in others:
        rounds = sum(stats.drafts.rounds_with_drafts for stats in drafted)
        accepted = sum(stats.drafts.accepted for stats in drafted)
        figures |= {
            "draft_tokens": drafts,
            "acceptance_length": round(1 + accepted / rounds, 2) if rounds else None,
            "drafted_tokens_per_second": round(speed(drafted), 2),
            "drafting_speed_up": round(speed(drafted) / speed(plain), 2),
        }
    return figures


def _writing_seconds(stats: Stats) -> float:
    return stats.seconds - stats.queue_seconds - stats.prefill_seconds
