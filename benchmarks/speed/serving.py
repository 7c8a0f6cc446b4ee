"""The main job: `gemkiln serve` starts, and answers a question about a photograph in both modes."""

import base64
import json
import mimetypes
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

from .turns import Samples

REPLY_TOKENS = 16
# Generated weights never settle, so a canvas takes exactly this many steps.
STEPS = 14
# Another budget for each mode, or the second would find the picture in the cache.
MODES: dict[str, dict[str, Any]] = {
    "diffusion": {"canvas_length": "auto", "max_steps": STEPS, "image_tokens": 280},
    "autoregressive": {"ignore_eos": True, "image_tokens": 140},
}


def time_serving(bundle: Path, threads: int, photograph: Path | None) -> Samples:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    options = ["--device", "cpu", "--threads", str(threads), "--port", str(port)]
    command = [sys.executable, "-m", "gemkiln", "serve", str(bundle), *options]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=sys.stderr) as server:
        try:
            _wait_until_ready(server, address)
            samples = {"ready": [time.perf_counter() - started]}
            for mode in MODES if photograph else ():
                assert photograph
                samples[mode] = [_time_answer(address, photograph, mode)]
            return samples
        finally:
            server.terminate()


def _wait_until_ready(server: subprocess.Popen[bytes], address: str) -> None:
    while server.poll() is None:
        with suppress(OSError), urlopen(f"{address}/health"):
            return
        time.sleep(0.1)
    raise SystemExit("The server stopped before it was ready.")


def _time_answer(address: str, photograph: Path, mode: str) -> float:
    encoded = base64.b64encode(photograph.read_bytes()).decode()
    url = f"data:{mimetypes.guess_type(photograph)[0]};base64,{encoded}"
    content = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What is in this photograph?"},
    ]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": REPLY_TOKENS}
    request = Request(
        f"{address}/v1/chat/completions",
        json.dumps({**body, "mode": mode, "seed": 0, **MODES[mode]}).encode(),
        {"Content-Type": "application/json"},
    )
    started = time.perf_counter()
    with urlopen(request) as response:
        usage = json.load(response)["usage"]
    if usage["completion_tokens"] != REPLY_TOKENS:
        raise SystemExit(f"The reply in {mode} mode is not whole: {usage}")
    return time.perf_counter() - started
