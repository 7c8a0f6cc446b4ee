"""Runs `gemkiln pull` or `gemkiln import`, one at a time, and keeps what it reports.

A process of its own keeps the exporter's imports and memory out of the server, outlasts the tab
that started it, and can be stopped at any point.
"""

import os
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from typing import Literal

from gemkiln import RequestError
from gemkiln.store import reports

STOPPING_SECONDS = 10


@dataclass
class Job:
    """`name` is the model's name in the store, once it is there."""

    source: str
    process: subprocess.Popen[bytes]
    name: str | None = None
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
                stdout=subprocess.PIPE,  # a crash's traceback goes to the server's own log
                env=os.environ | {reports.VARIABLE: "1"},
            )
            self.job = Job(source, process)
        threading.Thread(target=_follow, args=[self.job], name="gemkiln-pull", daemon=True).start()

    def forget(self, name: str) -> None:
        """For when a model is removed, so that its pull no longer says that it is ready."""
        with self._lock:
            if self.job and not self.is_busy and self.job.name == name:
                self.job = None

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
        for report in reports.receive(process.stdout or ()):
            match report:
                case reports.Advance(stage=stage, done=done, total=total):
                    job.stage, job.percent = stage, 100 * done // total
                case reports.Notice(text=text):
                    job.lines.append(text)
                case reports.Stored(name=name):
                    job.name = name
    if process.returncode < 0 and not job.was_stopped:
        job.lines.append(
            f"The system ended it with signal {-process.returncode}, perhaps for lack of memory. "
            "A pull resumes when you start it again."
        )
    job.state = "done" if not process.returncode else "stopped" if job.was_stopped else "failed"
