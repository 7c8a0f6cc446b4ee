"""Serves requests of every kind over the null runtime, and reports what that took."""

import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest import mock

from PIL import Image

from gemkiln import Appliance, Reply, Stream
from gemkiln.backends import sessions
from gemkiln.backends.cuda import gpu, selftest
from gemkiln.backends.cuda.engine import CudaEngine
from gemkiln.bundle.folder import Bundle
from gemkiln.runner.runner import Runner
from gemkiln.runner.segments import Outcome, Segment
from gemkiln.scheduler.memory.cuda_plan import CudaPlan
from gemkiln.scheduler.memory.plan import MemoryPlan
from tests.support import null_cuda

SPARK_GB = 115


def dry_run(
    bundle: Path, environment: Mapping[str, str], failing: Sequence[str] = (), **settings: Any
) -> dict[str, Any]:
    """No kernel runs there, so the self-test is taken to pass all but `failing`."""
    job = json.dumps({"bundle": str(bundle), "failing": failing, "settings": settings})
    command = [sys.executable, "-m", __name__, job]
    root = Path(__file__).parents[3]
    done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return {"warnings": done.stderr, **json.loads(done.stdout)}


class CountingRunner(Runner):
    batches: list[dict[str, Any]]

    def run(self, segments: Sequence[Segment]) -> list[Outcome]:
        before = null_cuda.counts()
        with null_cuda.traced() as events:
            outcomes = super().run(segments)
        pictures = any(getattr(segment, "images", ()) for segment in segments)
        kinds = ["Picture"] * pictures + [type(segment).__name__ for segment in segments]
        self.batches.append(
            {"kinds": kinds, **asdict(null_cuda.counts() - before)} | _summary(events)
        )
        return outcomes


def _summary(events: Sequence[null_cuda.Event]) -> dict[str, int]:
    """Each layer of the backbone stores its keys once."""
    launched = [event.detail for event in events if event.kind == "launch"]
    layers = [place for place, name in enumerate(launched) if name == "store_rows"]
    return {
        "launches_a_layer": max((b - a for a, b in pairwise(layers)), default=0),
        "uploads": sum(event.kind == "upload" for event in events),
        "widened": sum("Dequantize" in name for name in launched),
    }


class Counting(Appliance):
    def _open_runner(self, bundle: Bundle, plan: MemoryPlan, threads: int) -> Runner:
        runner = CountingRunner(bundle, plan, threads)
        self.batches = runner.batches = []
        return runner


def _serve(appliance: Appliance) -> list[Reply]:
    """Each kind alone, and then all at once, with long prompts and pictures of several shapes."""
    modes: list[dict[str, Any]] = [{"mode": "autoregressive", "draft_tokens": 4, "max_tokens": 60}]
    if "diffusion" in appliance.modes:
        modes.append({"max_tokens": 300, "max_steps": 5, "confidence_threshold": 0})
        appliance.read("A text", {"Is it?": ["yes", "no"]})
        appliance.fill("One [___] three [___]")
    photo = Image.new("RGB", (640, 480), "teal")
    replies = [
        appliance.chat("What is this?", [photo] * appliance.has_vision, **mode) for mode in modes
    ]
    streams = [
        appliance.stream(
            "What is this?" + "!" * (100 * number),
            [photo.resize((480, 300 + 60 * number))] * appliance.has_vision,
            image_tokens=(1120, 70, 560, 1120)[number % 4],
            logprobs=number < 2,
            **modes[number % len(modes)],
        )
        for number in range(8)
    ]
    replies += _replies(streams)
    for mode in modes:  # and last the fullest batches, with every slot taken
        brief = {"draft_tokens": 16} if "draft_tokens" in mode else {"max_tokens": 1}
        crowd = [appliance.stream(f"{n}?", None, **mode | brief) for n in range(appliance.slots)]
        replies += _replies(crowd)
    return replies


def _replies(streams: Sequence[Stream]) -> list[Reply]:
    return [event for stream in streams for event in stream if isinstance(event, Reply)]


def _report(bundle: str, failing: Sequence[str], settings: Mapping[str, Any]) -> dict[str, Any]:
    plain_options, plain_session = sessions.session_options, CudaEngine._session
    placed: Counter[str] = Counter()

    def recording_options(threads: int) -> Any:
        options = plain_options(threads)
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        return options

    def recorded_session(*arguments: Any) -> Any:
        session = plain_session(*arguments)
        for part in session.get_provider_graph_assignment_info():
            placed.update(f"{part.ep_name} {node.op_type}" for node in part.get_nodes())
        return session

    def verdicts(_: object, names: Sequence[str]) -> selftest.Faults:
        return {name: "it was told to" if name in failing else None for name in names}

    is_spark = os.environ["NULL_CUDA_SM"] == "121"
    # A Spark's plan follows the system's free memory, which other tests would change.
    settings = {"memory_gb": SPARK_GB if is_spark else None, **settings}
    with (
        mock.patch.object(gpu, "machine", lambda: "aarch64" if is_spark else "x86_64"),
        mock.patch.object(sessions, "session_options", recording_options),
        mock.patch.object(CudaEngine, "_session", recorded_session),
        mock.patch.object(selftest, "self_test", verdicts),
        Counting(bundle, "cuda", **settings) as appliance,
    ):
        started, replies, plan = null_cuda.counts(), _serve(appliance), appliance._plan
    assert isinstance(plan, CudaPlan)
    parts = ("context", "slots", "weights", "cache", "buffers", "total", "unified")
    return {
        "reason": appliance.device_reason,
        "plan": {name: getattr(plan, name) for name in parts},
        "placed": placed,
        "own_kernels": null_cuda.own_kernels_launched(),
        "started": asdict(started),
        "closed": asdict(null_cuda.counts()),
        "batches": appliance.batches,
        "tokens": [len(reply.token_ids) for reply in replies],
        "drafted": sum(reply.stats.drafts.drafted for reply in replies),
    }


if __name__ == "__main__":
    print(json.dumps(_report(**json.loads(sys.argv[1]))))
