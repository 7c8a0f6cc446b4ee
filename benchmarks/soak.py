"""Many threads send the starter a mixture of requests, cancellations and mistakes.

Every valid reply must equal that of the same request alone on a cold cache, and memory stay flat.
"""

import argparse
import gc
import json
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from random import Random
from typing import Any

import psutil

from gemkiln import Appliance, BusyError, Reply, RequestError, Step
from gemkiln_export.starter import babble
from gemkiln_export.starter.jobs import JOBS, draw_exchange

CONTEXT = 2048
MISTAKES: list[dict[str, Any]] = [
    {"images": [b"not a picture"]},
    {"max_tokens": 0},
    {"prompt": []},
    {"prompt": "x" * 3 * CONTEXT},
    {"tools": [{"type": "function"}]},
    {"prompt": "bad \udcff byte"},
]


OUTCOMES = {"answered", "cancelled", "mistake refused"}
# These fill the caches and the allocators, and are not counted.
WARM_UP = range(10**6, 10**6 + 400)
ROUNDS = 10
# Over the second half. A request that stayed in memory would hold hundreds of Python's blocks.
MOST_GROWTH_MB, MOST_BLOCKS_A_REQUEST = 8, 20


@dataclass
class Result:
    outcomes: Counter[str] = field(default_factory=Counter)
    # Evidence that the run was a test of something.
    seen: Counter[str] = field(default_factory=Counter)
    # After each round.
    resident_mb: list[float] = field(default_factory=list)
    python_blocks: list[int] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        megabytes, blocks = (
            each[-1] - each[ROUNDS // 2 - 1] for each in (self.resident_mb, self.python_blocks)
        )
        flat = (
            megabytes <= MOST_GROWTH_MB
            and blocks <= MOST_BLOCKS_A_REQUEST * self.outcomes.total() / 2
        )
        tested = all(self.seen[kind] for kind in ("busy", "cached", "overlapped"))
        return set(self.outcomes) == OUTCOMES and flat and tested


def request(number: int) -> dict[str, Any]:
    """Few enough histories that requests share prefixes and pictures."""
    random, story = Random(number), Random(number % 23)
    messages: list[dict[str, Any]] = [{"role": "system", "content": babble.sentence(story, 40)}]
    for job in story.choices([job for job in JOBS if job != "tool call"], k=random.randint(0, 3)):
        messages += draw_exchange(story, job, held_out=False).as_history()
    exchange = draw_exchange(random, random.choice([*JOBS, "colour"]), held_out=False)
    return {
        "prompt": [*messages[random.randint(0, 1) :], *exchange.messages],
        "tools": exchange.tools,
        "seed": number,
        "thinking": random.random() < 0.2,
        "image_tokens": random.choice([70, 140]),
        "canvas_length": random.choice([None, None, 16, 48]),
        "temperature": random.choice([1, 1, 0]),
        "max_tokens": random.choice([10, 100, 100]),
        "max_steps": 12,
    }


def trace(events: list[Any]) -> int:
    """Every step's entropies too, so that a difference in the last bit shows."""
    reply: Reply = events[-1]
    steps = [event for event in events if isinstance(event, Step)]
    return hash(repr((steps, reply.text, reply.thinking, reply.tool_calls, reply.token_ids)))


def soak(requests: int, threads: int) -> Result:
    result, traces, lock = Result(), dict[int, int](), threading.Lock()
    last_end = 0.0

    def send(number: int) -> str:
        nonlocal last_end
        fate = Random(-number).random()
        try:
            if fate < 0.1:
                appliance.stream(**request(number) | MISTAKES[number % len(MISTAKES)])
                return "mistake accepted"
            stream = appliance.stream(**request(number))
        except RequestError:
            return "mistake refused" if fate < 0.1 else "valid one refused"
        if fate < 0.25:
            list(islice(stream, number % 5))
            if number % 2:  # or else it is only dropped
                stream.close()
            return "cancelled"
        events: list[Any] = list(stream)
        traces[number] = trace(events)
        stats, ended = events[-1].stats, time.perf_counter()
        with lock:
            result.seen["cached"] += stats.cached_tokens > 8
            result.seen["overlapped"] += ended - (stats.seconds - stats.queue_seconds) < last_end
            last_end = ended
        return "answered"

    def patiently(number: int) -> str:
        while True:
            try:
                return send(number)
            except BusyError:
                result.seen["busy"] += 1
                time.sleep(0.05)

    with (
        Appliance("starter", context=CONTEXT, max_queue=10) as appliance,
        ThreadPoolExecutor(threads) as pool,
    ):
        list(pool.map(patiently, WARM_UP))
        traces.clear()
        result.seen.clear()
        for first in range(ROUNDS):
            result.outcomes.update(pool.map(patiently, range(first, requests, ROUNDS)))
            gc.collect()
            result.resident_mb.append(round(psutil.Process().memory_info().rss / 1e6, 1))
            result.python_blocks.append(sys.getallocatedblocks())
    for number, expected in traces.items():
        with Appliance("starter", context=CONTEXT, slots=1) as alone:
            if trace(list(alone.stream(**request(number)))) != expected:
                result.outcomes["differed from its solo run"] += 1
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--threads", type=int, default=16)
    given = parser.parse_args()
    result = soak(given.requests, given.threads)
    print(json.dumps(vars(result)))
    sys.exit(not result.passed)


if __name__ == "__main__":
    main()
