"""Many clients send a server of the starter mixed requests, mistakes and hang-ups, over HTTP.

The server's memory must stay flat, and replies must equal those of the same requests sent alone to
a server that remembers nothing. It exits with 1 if not.
"""

import argparse
import base64
import gc
import io
import json
import multiprocessing
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from multiprocessing.connection import Connection
from random import Random
from typing import Any

import httpx
import psutil

from gemkiln import Appliance
from gemkiln.api.holder import ModelHolder
from gemkiln.api.preparation.allocator import limit_arenas, return_free_memory
from gemkiln.scheduler.memory import plan
from gemkiln.server import listener
from gemkiln.server.access import Access
from gemkiln.server.site import build_site
from gemkiln_export.starter import babble
from gemkiln_export.starter.jobs import JOBS, draw_exchange

Json = dict[str, Any]

CONTEXT, SLOTS, QUEUE = 2048, 6, 6
CHAT = "/v1/chat/completions"
NO_PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
MISTAKES: list[Json] = [
    {"messages": [{"role": "user", "content": [NO_PICTURE]}]},
    {"temperature": "warm"},
    {"messages": []},
    {"messages": [{"role": "user", "content": "x" * 3 * CONTEXT}]},
    {"tools": [{"type": "function"}]},
    {"messages": [{"role": "user", "content": "bad \udcff byte"}]},
]
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
# Fields that differ between two runs of one request.
UNSTABLE = {"id", "call_id", "created", "created_at", "completed_at", "stats", "usage"}
CACHED = re.compile(r'"cached_tokens": ?(\d+)')

OUTCOMES = {"answered", "hung up", "mistake refused"}
ROUNDS = 10
# Over the second half. A request that stayed in memory would hold hundreds of Python's blocks.
MOST_GROWTH_MB, MOST_BLOCKS_A_REQUEST = 8, 20


@dataclass
class Result:
    outcomes: Counter[str] = field(default_factory=Counter)
    # Evidence that the run was a test of something.
    seen: Counter[str] = field(default_factory=Counter)
    # The server's, after each round.
    resident_mb: list[float] = field(default_factory=list)
    python_blocks: list[int] = field(default_factory=list)
    seconds: float = 0

    @property
    def passed(self) -> bool:
        megabytes, blocks = (
            each[-1] - each[ROUNDS // 2 - 1] for each in (self.resident_mb, self.python_blocks)
        )
        flat = (
            megabytes <= MOST_GROWTH_MB
            and blocks <= MOST_BLOCKS_A_REQUEST * self.outcomes.total() / 2
        )
        tested = all(self.seen[kind] for kind in ("busy", "cached", "compared"))
        return set(self.outcomes) == OUTCOMES and flat and tested


def chat_body(number: int) -> Json:
    """Few enough histories that requests share prefixes and pictures."""
    random, story = Random(number), Random(number % 23)
    messages: list[Json] = [{"role": "system", "content": babble.sentence(story, 40)}]
    for job in story.choices([job for job in JOBS if job != "tool call"], k=random.randint(0, 3)):
        messages += draw_exchange(story, job, held_out=False).as_history()
    exchange = draw_exchange(random, random.choice([*JOBS, "colour"]), held_out=False)
    body = {
        "messages": [*messages[random.randint(0, 1) :], *exchange.messages],
        "tools": exchange.tools,
        "seed": number,
        "thinking": random.random() < 0.2,
        "image_tokens": random.choice([70, 140]),
        "temperature": random.choice([1, 1, 0]),
        "max_tokens": random.choice([10, 100, 100]),
    }
    if random.random() < 0.25:
        body |= {"mode": "autoregressive", "logprobs": True}
    else:
        body |= {"max_steps": 12, "canvas_length": random.choice([None, None, 16, 48])}
        body |= {"stream": True, "stream_canvas": True} if random.random() < 0.5 else {}
    if not exchange.tools and number % 200 < 4:  # several at once outgrow the pool
        body |= {"ignore_eos": True, "max_tokens": 1000}
        body |= {} if "mode" in body else {"max_steps": 1, "canvas_length": 64}
    elif not exchange.tools and random.random() < 0.04:
        body["schema"] = SCHEMA
    return body


def request(number: int) -> tuple[str, Json]:
    random = Random(number)
    ask, short = f"Count from 1 to {random.randint(2, 30)}", {"seed": number, "max_tokens": 60}
    others: list[tuple[str, Json]] = [
        ("/v1/messages", short | {"messages": [{"role": "user", "content": ask}]}),
        ("/v1/responses", {"seed": number, "input": ask, "store": False}),
        ("/v1/completions", short | {"prompt": ask, "max_tokens": 8}),
        ("/v1/read", {"text": ask, "questions": {"Is it long?": ["yes", "no"]}}),
        ("/v1/fill", {"text": "Counting: 1 [___] 5", "prompt": ask, "seed": number}),
    ]
    return random.choice(others) if random.random() < 0.25 else (CHAT, chat_body(number))


def encoded(value: Any) -> Any:
    """A body as JSON has it, with its pictures as OpenAI's parts."""
    if isinstance(value, list):
        return list(map(encoded, value))
    if not isinstance(value, dict):
        return value
    if value.get("type") != "image":
        return {name: encoded(item) for name, item in value.items()}
    value["image"].save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def trace(lines: list[str]) -> int:
    """With every step's entropies or token's log probability, so that the last bit shows."""

    def stable(fields: Json) -> Json:
        return {name: value for name, value in fields.items() if name not in UNSTABLE}

    found = [
        json.loads(line.removeprefix("data: "), object_hook=stable)
        for line in lines
        if line.startswith(("{", "data: {"))
    ]
    if len(found) == 1:
        return hash(repr(found))
    deltas = [choice["delta"] for chunk in found for choice in chunk["choices"]]
    texts = [
        "".join(d.get(part) or "" for d in deltas) for part in ("content", "reasoning_content")
    ]
    return hash(repr(([chunk["step"] for chunk in found if "step" in chunk], texts)))


def serve(pipe: Connection, alone: bool) -> None:
    """In a process of its own, so that its memory is its own. It reports that when asked."""
    limit_arenas()  # as `gemkiln serve` does
    plan.CACHE_SHARE = 0  # the pool holds one context, so that requests contend for pages
    if alone:
        plan.LEAST_PREFIXES = plan.PREFIXES_PER_SLOT = 0
    appliance = Appliance("starter", context=CONTEXT, slots=SLOTS, max_queue=QUEUE, threads=1)
    with closing(ModelHolder(appliance)) as holder, listener.listen("127.0.0.1", 0, None) as socket:
        server = listener.Server(build_site(holder, Access(), None), drain_seconds=0)
        thread = threading.Thread(target=server.run, args=[[socket]], daemon=True)
        thread.start()
        pipe.send(listener.address(socket))
        while pipe.recv():
            gc.collect()
            return_free_memory()  # or what the allocator happens to keep would swing it by 10 MB
            resident = round(psutil.Process().memory_info().rss / 1e6, 1)
            pipe.send((resident, sys.getallocatedblocks(), appliance.load.set_backs))
        server.should_exit = True
        thread.join()


@contextmanager
def served(*, alone: bool = False) -> Iterator[tuple[httpx.Client, Callable[[], Any]]]:
    def measure() -> Any:
        ours.send(True)
        return ours.recv()

    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=serve, args=(theirs, alone))
    process.start()
    theirs.close()
    try:
        headers = {"content-type": "application/json"}
        with httpx.Client(base_url=ours.recv(), headers=headers, trust_env=False, timeout=300) as c:
            yield c, measure
    finally:
        if process.is_alive():
            ours.send(False)
        process.join()


def post(
    client: httpx.Client, route: str, body: Json, seen: Counter[str], most_lines: int | None = None
) -> tuple[int, list[str]]:
    """It tries again while the server is busy, and hangs up after `most_lines`."""
    content = json.dumps(encoded(body))
    while True:
        with client.stream("POST", route, content=content) as response:
            if response.status_code != httpx.codes.TOO_MANY_REQUESTS:
                return response.status_code, list(islice(response.iter_lines(), most_lines))
            response.read()
        seen["busy"] += 1
        time.sleep(0.25)


def soak(requests: int, clients: int, warm_up: int, compared: int) -> Result:
    result, traces, started = Result(), dict[int, int](), time.perf_counter()

    def send(number: int) -> str:
        fate, (route, body) = Random(f"fate {number}").random(), request(number)
        if fate < 0.1:
            mistake = chat_body(number) | MISTAKES[number % len(MISTAKES)]
            status, _ = post(client, CHAT, mistake, result.seen)
            return "mistake refused" if status == httpx.codes.BAD_REQUEST else f"mistake {status}"
        if fate < 0.25 and route not in ("/v1/read", "/v1/fill"):
            status, _ = post(client, route, body | {"stream": True}, result.seen, number % 7)
            return "hung up" if status == httpx.codes.OK else f"{route} {status}"
        status, lines = post(client, route, body, result.seen)
        if status != httpx.codes.OK or not (cached := CACHED.findall("".join(lines))):
            return f"{route} {status}: {''.join(lines)[-200:]}"
        result.seen["cached"] += int(cached[-1]) > 8
        if number % max(1, requests // compared) == 0:
            traces[number] = trace(lines)
        return "answered"

    with served() as (client, measure), ThreadPoolExecutor(clients) as pool:
        # These fill the caches and the allocators, and are not counted.
        list(pool.map(send, range(10**6, 10**6 + warm_up)))
        traces.clear()
        result.seen.clear()
        for done in range(ROUNDS):
            share = range(requests * done // ROUNDS, requests * (done + 1) // ROUNDS)
            result.outcomes.update(pool.map(send, share))
            resident, blocks, result.seen["set-backs"] = measure()
            result.resident_mb.append(resident)
            result.python_blocks.append(blocks)
            print(f"{share.stop:,} requests: {resident} MB", file=sys.stderr)
    with served(alone=True) as (client, _):
        for number, expected in traces.items():
            result.seen["compared"] += 1
            if trace(post(client, *request(number), result.seen)[1]) != expected:
                result.outcomes[f"request {number} differed from its solo run"] += 1
    result.seconds = round(time.perf_counter() - started)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--warm-up", type=int, default=400)
    parser.add_argument("--compared", type=int, default=1000, help="requests sent again, alone")
    result = soak(**vars(parser.parse_args()))
    print(json.dumps(vars(result)))
    sys.exit(not result.passed)


if __name__ == "__main__":
    main()
