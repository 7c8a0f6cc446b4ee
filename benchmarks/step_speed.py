"""Times a denoising step in gemkiln and in transformers (bf16), in turns, in one run.

    python benchmarks/step_speed.py CHECKPOINT BUNDLE

Both read the same prompt on the same number of threads. A canvas's first step is left out, since
transformers computes no soft embedding in it. "Layers" is transformers' decoder layers alone
against our whole backbone graph, and transformers gets the faster of its expert implementations.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from transformers import DiffusionGemmaForBlockDiffusion

from gemkiln import Appliance, Step
from gemkiln.bundle.folder import Bundle
from gemkiln.runtime.memory import MemoryPlan
from gemkiln.runtime.runner import Runner
from gemkiln.runtime.segments import CanvasPass, Rows, States
from gemkiln.runtime.sessions import instruction_set

STEPS = 3
Times = dict[str, list[float]]


class TimedRunner(Runner):
    layer_seconds: list[float]

    def run_backbone(self, segments: Sequence[Rows]) -> States:
        started = time.perf_counter()
        states = super().run_backbone(segments)
        if isinstance(segments[0], CanvasPass):
            self.layer_seconds.append(time.perf_counter() - started)
        return states


class TimedAppliance(Appliance):
    def _open_runner(self, bundle: Bundle, plan: MemoryPlan, threads: int) -> Runner:
        self.runner = TimedRunner(bundle, plan, threads)
        self.runner.layer_seconds = []
        return self.runner

    def time_steps(self, prompt: str) -> Times:
        self.runner.layer_seconds = []
        with closing(self.stream(prompt, seed=0)) as events:
            steps = (time.perf_counter() for event in events if isinstance(event, Step))
            marks = list(islice(steps, STEPS))
        layers = self.runner.layer_seconds[1:STEPS]
        self.chat("", max_steps=1, canvas_length=1, max_tokens=1)  # waits out the cancelled step
        return {"step": np.diff(marks).tolist(), "layers": layers}


class EnoughStepsError(Exception):
    pass


class StepClock:
    """A streamer for `generate`, which hands it each step's draft."""

    def __init__(self) -> None:
        self.marks: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        pass

    def put_draft(self, value: torch.Tensor) -> None:
        self.marks.append(time.perf_counter())
        if len(self.marks) == STEPS:
            raise EnoughStepsError


def time_transformers(model: Any, prompt_ids: list[int]) -> Times:
    decoder, clock = model.model.decoder, StepClock()
    marks: defaultdict[str, list[float]] = defaultdict(list)

    def mark(name: str) -> Any:
        return lambda *_: marks[name].append(time.perf_counter())

    with ExitStack() as hooks, suppress(EnoughStepsError):
        hooks.enter_context(decoder.layers[0].register_forward_pre_hook(mark("first")))
        hooks.enter_context(decoder.layers[-1].register_forward_hook(mark("last")))
        hooks.enter_context(decoder.register_forward_pre_hook(mark("called")))
        hooks.enter_context(model.lm_head.register_forward_hook(mark("returned")))
        model.generate(torch.tensor([prompt_ids]), streamer=clock)
    return {
        "step": np.diff(clock.marks).tolist(),
        "forward": np.subtract(marks["returned"], marks["called"])[1:].tolist(),
        "layers": np.subtract(marks["last"], marks["first"])[1:].tolist(),
    }


def prompt_of(appliance: Appliance, vocabulary: int, tokens: int) -> str:
    words = (
        appliance.decode([token]) for token in np.random.default_rng(0).permutation(vocabulary)
    )
    whole_words = (word for word in words if word[:1] == " " and word[1:].isalpha())
    return "".join(islice(whole_words, tokens))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    model: Any = DiffusionGemmaForBlockDiffusion.from_pretrained(
        arguments.checkpoint, dtype=torch.bfloat16
    )
    samples: defaultdict[str, Times] = defaultdict(lambda: defaultdict(list))
    with TimedAppliance(arguments.bundle, threads=arguments.threads) as appliance:
        prompt = prompt_of(appliance, model.config.text_config.vocab_size, 503)
        prompt_ids = appliance.chat(prompt, max_steps=2, max_tokens=1).prompt_ids
        for _ in range(arguments.rounds):
            for experts in ("eager", "grouped_mm"):
                model.set_experts_implementation(experts)
                times = {"gemkiln": appliance.time_steps(prompt)}
                times[experts] = time_transformers(model, prompt_ids)
                for engine, parts in times.items():
                    for part, seconds in parts.items():
                        samples[engine][part] += seconds
    ours = samples.pop("gemkiln")
    print(f"{len(prompt_ids)} prompt tokens, {arguments.threads} threads, {instruction_set()}")
    print(f"{'median seconds':<34}{'gemkiln':>10}{'transformers':>14}{'ratio':>8}")
    for label, our_part, their_part in (
        ("whole step", "step", "step"),
        ("whole step, without their sampler", "step", "forward"),
        ("layers alone", "layers", "layers"),
    ):
        mine = statistics.median(ours[our_part])
        theirs = min(statistics.median(parts[their_part]) for parts in samples.values())
        print(f"{label:<34}{mine:>10.3f}{theirs:>14.3f}{theirs / mine:>7.1f}x")


if __name__ == "__main__":
    main()
