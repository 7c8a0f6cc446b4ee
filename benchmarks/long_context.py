"""Time and memory for one long prompt, with the peak held against the memory plan.

The plan is for the fullest case, so after the timed prompt this keeps every slot busy with others
and reads the largest picture. Run it once for each length: a peak cannot be taken back.
"""

import argparse
import json
import resource
from typing import Any

import numpy as np
import psutil
from PIL import Image

from gemkiln import IMAGE_BUDGETS, Appliance

TEMPLATE_TOKENS = 16


def digits(seed: int, count: int) -> str:
    return f"{seed}{''.join(map(str, np.random.default_rng(seed).integers(10, size=count - 1)))}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("tokens", type=int)
    parser.add_argument("--cache-bits", type=int)
    parser.add_argument("--slots", type=int, default=1)
    given = parser.parse_args()
    before = psutil.Process().memory_full_info().pss

    def peak() -> float:
        """Several graphs map the embedding table, and the resident size counts each mapping."""
        now = psutil.Process().memory_full_info()
        most = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return round((most - (now.rss - now.pss) - before) / 1e9, 2)

    context = given.tokens + 1400
    with Appliance(
        given.bundle, context=context, slots=given.slots, cache_bits=given.cache_bits
    ) as appliance:
        history = [{"role": "user", "content": digits(0, given.tokens - TEMPLATE_TOKENS)}]
        first = appliance.chat(history, max_tokens=1, max_steps=3, seed=0).stats
        figures = {
            "prompt_tokens": first.prompt_tokens,
            "prefill_seconds": round(first.prefill_seconds, 1),
            "step_seconds": round(
                (first.seconds - first.queue_seconds - first.prefill_seconds) / first.steps, 2
            ),
            "peak_gb": peak(),
        }
        history += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
        second = appliance.chat(history, max_tokens=1, max_steps=1).stats
        figures["second_turn_encoded"] = second.prompt_tokens - second.cached_tokens
        figures["second_turn_prefill_seconds"] = round(second.prefill_seconds, 2)
        picture = Image.effect_noise((1680, 1536), 80)
        brief: dict[str, Any] = {
            "max_tokens": 1,
            "max_steps": 2,
            "image_tokens": max(IMAGE_BUDGETS),
        }
        streams = [appliance.stream(digits(n + 1, 1400), **brief) for n in range(given.slots + 1)]
        for stream in [*streams, appliance.stream(history, [picture], **brief)]:
            list(stream)
        planned = appliance.planned_memory - appliance.preparation_memory
        figures |= {"fullest_gb": peak(), "planned_gb": round(planned / 1e9, 2)}
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
