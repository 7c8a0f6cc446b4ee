"""Sends a server the costliest requests within its limits, and watches /health and its memory.

Each request is streamed, and its client hangs up at the status line, so the time is that of
preparing it. The model is a small generated one with the published tokenizer, template, picture
sizes and context. FOLDER holds the published tokenizer.json and chat_template.jinja.
"""

import argparse
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import psutil
from neighbour_requests import COSTLIEST, SCALED, Sent, chat, prose
from tokenizers import Tokenizer

from gemkiln.families.gemma import markers
from gemkiln_export.export import write_bundle
from gemkiln_export.generated.checkpoint import generated_checkpoint
from gemkiln_export.generated.geometry import FULL_SIZE

MOST_HEALTH_SECONDS = 0.3
# Ten times the size may take this many times as long.
MOST_RATIO = 15
WATCH_SECONDS = 0.01


@dataclass
class Result:
    status: int = 0
    seconds: float = 0
    health: float = 0
    memory: int = 0


def write_model(published: Path, folder: Path) -> None:
    assert FULL_SIZE.vision
    tokenizer = (published / "tokenizer.json").read_bytes()
    token = Tokenizer.from_buffer(tokenizer).token_to_id
    layers = tuple(
        layer.model_copy(update={"heads": 1, "kv_heads": 1}) for layer in FULL_SIZE.text.layers[4:6]
    )
    narrow = {"width": 64, "experts": 8, "mlp_width": 64, "expert_width": 32, "layers": layers}
    tokens = {
        "end": (token(markers.TURN_CLOSE),),
        "image": token(markers.IMAGE),
        "image_start": token(markers.IMAGE_OPEN),
        "image_end": token(markers.IMAGE_CLOSE),
    }
    parts = {
        "text": FULL_SIZE.text.model_copy(update=narrow),
        "vision": FULL_SIZE.vision.model_copy(update={"width": 64, "layers": 0}),
        "tokens": FULL_SIZE.tokens.model_copy(update=tokens),
    }
    checkpoint = generated_checkpoint(FULL_SIZE.model_copy(update=parts))
    template = (published / "chat_template.jinja").read_text(encoding="utf-8")
    write_bundle(replace(checkpoint, tokenizer=tokenizer, template=template), folder, "q4")


class Server:
    def __init__(self, process: psutil.Process, port: int) -> None:
        self._process, self._port = process, port
        self.idle_memory = 0

    def get(self, path: str) -> str:
        with closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("GET", path)
            return connection.getresponse().read().decode()

    def gauge(self, name: str) -> float:
        return float(re.findall(rf"^gemkiln_{name} (\S+)", self.get("/metrics"), re.M)[0])

    def post(self, sent: Sent) -> int:
        with closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("POST", sent.path, sent.body)
            with connection.getresponse() as response:
                return response.status

    def memory(self) -> int:
        """With that of the processes which draw PDFs."""
        total = int(self._process.memory_info().rss)
        for child in self._process.children():
            with suppress(psutil.Error):
                if "pdf_worker" in "".join(child.cmdline()):  # or it still shares the server's
                    total += child.memory_info().rss
        return total

    def measure(self, sent: Sent) -> Result:
        """`memory` is the peak above the idle server's, with what earlier requests left."""
        result, done = Result(), threading.Event()

        def watch_health() -> None:
            started = time.perf_counter()
            self.get("/health")
            result.health = max(result.health, time.perf_counter() - started)

        def watch_memory() -> None:
            result.memory = max(result.memory, self.memory() - self.idle_memory)

        def repeat(watch: Callable[[], None]) -> None:
            while not done.wait(WATCH_SECONDS):
                watch()

        with ThreadPoolExecutor(2 + sent.clients) as threads:
            watches = [threads.submit(repeat, watch) for watch in (watch_health, watch_memory)]
            try:
                started = time.perf_counter()
                result.status = max(threads.map(self.post, [sent] * sent.clients))
                result.seconds = time.perf_counter() - started
                while self.gauge("preparation_bytes") or self.gauge("requests_running"):
                    time.sleep(WATCH_SECONDS)
            finally:
                done.set()
            for watch in watches:
                watch.result()
        return result


@contextmanager
def serving(folder: Path, memory_gb: float) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "gemkiln", "serve", str(folder / "model"), f"--port={port}"]
    command += ["--context=262144", "--slots=4", "--threads=1", f"--memory-gb={memory_gb}"]
    with subprocess.Popen(command, env=os.environ | {"GEMKILN_HOME": str(folder)}) as process:
        try:
            server = Server(psutil.Process(process.pid), port)
            while process.poll() is None:
                with suppress(ConnectionError):
                    server.get("/health")
                    break
                time.sleep(0.1)
            yield server
        finally:
            process.kill()


def stored(folder: Path, name: str, make: Callable[[], Sent]) -> Sent:
    """Some take longer to make than to send."""
    path = folder / re.sub(r"\W+", "-", name)
    if not path.exists():
        sent = make()
        path.write_bytes(json.dumps([sent.path, sent.clients]).encode() + b"\n" + sent.body)
    head, _, body = path.read_bytes().partition(b"\n")
    return Sent(body, *json.loads(head))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--memory-gb", type=float, default=6)
    parser.add_argument("--only", default="", help="a pattern for the requests' names")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the model and the requests")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (folder := arguments.keep or Path(temporary)).mkdir(exist_ok=True)
        if not (folder / "model").exists():
            write_model(arguments.folder, folder / "model")
        with serving(folder, arguments.memory_gb) as server:
            sys.exit(0 if run(server, folder, arguments.only) else "A bound was exceeded.")


def run(server: Server, folder: Path, only: str) -> bool:
    planned, passed = server.gauge("preparation_limit_bytes"), True
    server.measure(chat(prose(60_000)))  # a heavy request also frees what loading left behind
    server.idle_memory = server.memory()
    print(f"The plan has {planned / 1e6:.0f} MB for preparing.\n")
    print(
        "| Request | Status | Seconds | Slowest `/health`, s | Memory, MB |\n|---|---|---|---|---|"
    )

    def measured(name: str, make: Callable[[], Sent]) -> Result:
        nonlocal passed
        result = server.measure(stored(folder, name, make))
        passed &= result.status < 500 and result.health <= MOST_HEALTH_SECONDS
        passed &= result.memory <= planned
        return result

    for name in filter(re.compile(only).search, COSTLIEST):
        r = measured(name, COSTLIEST[name])
        figures = f"{r.status} | {r.seconds:.1f} | {r.health:.2f} | {r.memory / 1e6:.0f}"
        print(f"| {name} | {figures} |", flush=True)
    print("\n| Request | Seconds | At ten times the size | Ratio |\n|---|---|---|---|")
    for name in filter(re.compile(only).search, SCALED):
        usual, tenfold = (
            min(
                (measured(f"{name} {times}", partial(SCALED[name], times)) for _ in range(2)),
                key=lambda result: result.seconds,
            )
            for times in (1, 10)
        )
        ratio = tenfold.seconds / usual.seconds
        passed &= usual.status == tenfold.status == 200 and ratio <= MOST_RATIO
        print(f"| {name} | {usual.seconds:.2f} | {tenfold.seconds:.2f} | {ratio:.1f} |", flush=True)
    return passed


if __name__ == "__main__":
    main()
