"""Runs `gemkiln pull` or `gemkiln import`, one at a time, and keeps what it says.

A process of its own keeps the exporter's imports and memory out of the server, outlasts the tab
that started it, and can be stopped at any point.
"""

import os
import re
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from typing import Literal

from gemkiln import RequestError

PROGRESS = re.compile(r"(.+): (\d+)%")
# The command line's advice on what to type next.
ADVICE = re.compile(r" Try it: .*")
STOPPING_SECONDS = 10


@dataclass
class Job:
    source: str
    process: subprocess.Popen[str]
    state: Literal["running", "done", "stopped", "failed"] = "running"
    stage: str = "Starting"
    percent: int | None = None
    lines: list[str] = field(default_factory=list)
    was_stopped: bool = False


class Puller:
    def __init__(self) -> None:
        self.job: Job | None = None
        self._lock = threading.Lock()

    @property
    def is_busy(self) -> bool:
        return self.job is not None and self.job.state == "running"

    def start(self, command: Literal["pull", "import"], source: str, name: str = "") -> None:
        source, name = source.strip(), name.strip()
        if not source or "\0" in source + name:
            raise RequestError(f"There is nothing to {command}. Name a model, or a folder.")
        words = [sys.executable, "-P", "-m", "gemkiln", command, *[f"--name={name}"] * bool(name)]
        with self._lock:
            if self.is_busy:
                raise RequestError("Another model is on its way. Wait for it, or stop it.")
            process = subprocess.Popen(
                [*words, "--", source],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                encoding="utf-8",
                errors="replace",
                env=os.environ | {"GEMKILN_FINE_PROGRESS": "1", "TTY_COMPATIBLE": "0"},
            )
            self.job = Job(source, process)
        threading.Thread(target=_follow, args=[self.job], name="gemkiln-pull", daemon=True).start()

    def stop(self) -> None:
        if (job := self.job) and self.is_busy:
            job.was_stopped = True
            job.process.terminate()
            try:
                job.process.wait(STOPPING_SECONDS)
            except subprocess.TimeoutExpired:
                job.process.kill()

    close = stop


def _follow(job: Job) -> None:
    with job.process as process:
        for line in map(str.rstrip, process.stderr or ()):
            if progress := PROGRESS.fullmatch(line):
                job.stage, job.percent = progress[1], int(progress[2])
            elif line:
                job.lines.append(ADVICE.sub("", line.removeprefix("Error: ")))
    job.state = "done" if not process.returncode else "stopped" if job.was_stopped else "failed"
