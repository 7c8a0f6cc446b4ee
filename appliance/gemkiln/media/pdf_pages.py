"""Draws the pages of a PDF, in a process of its own.

No header says what a page will take to draw, and PDFium cannot be interrupted or shared between
threads. A process can be watched, and ended.
"""

import json
import math
import os
import selectors
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import psutil
from PIL import Image
from rich.filesize import decimal

from gemkiln.media.sources import UnusableError, size_of
from gemkiln.media.work import Work

# A page has more pixels than the largest budget shows. A long one also gets a side that can be read
# when it is cut into strips.
PAGE_PIXELS, SHORT_SIDE = 3_500_000, 1024
MOST_PAGE_PIXELS, LONGEST_SIDE = 40_000_000, 32_000
# For the process, its fonts and the pictures on a page, beside the file and the drawn page.
DRAWING_BYTES = 200_000_000
# Of the processor's time, for one answer.
MOST_SECONDS = 30
WATCH_SECONDS = 0.02
PIPE_BYTES = 1 << 20


def pdf_memory(file: BinaryIO, work: Work) -> int:
    """What the process may take, beside a drawn page."""
    return size_of(file) + min(DRAWING_BYTES, work.most_memory // 2)


class Pdf:
    def __init__(self, process: subprocess.Popen[bytes], memory: int, work: Work) -> None:
        assert process.stdin and process.stdout
        self._input, self._output = process.stdin, process.stdout
        self._process, self._memory, self._work = psutil.Process(process.pid), memory, work
        self._most_memory, self._most_seconds = memory, float(MOST_SECONDS)
        self._watched = 0.0
        self._unread = bytearray()
        self._points: list[list[float]] = []

    def __len__(self) -> int:
        return len(self._points)

    def load(self, file: BinaryIO) -> None:
        self._send(b"%d\n" % size_of(file))
        while part := file.read(PIPE_BYTES):
            self._send(part)
        answer = self._answer()
        if answer.get("locked"):
            raise UnusableError("it is locked with a password. Save a copy without one")
        if "sizes" not in answer:
            raise _broken()
        self._points = answer["sizes"]

    def size(self, index: int) -> tuple[int, int]:
        width, height = self._points[index]
        scale = _scale(width, height)
        return math.ceil(width * scale), math.ceil(height * scale)

    def draw(self, index: int) -> Image.Image:
        self._most_memory = self._memory + 4 * math.prod(self.size(index))
        self._most_seconds = sum(self._process.cpu_times()[:2]) + MOST_SECONDS
        self._send(json.dumps([index, _scale(*self._points[index])]).encode() + b"\n")
        width, height, mode, stride = self._answer()
        while len(self._unread) < height * stride:
            self._receive()
        pixels, self._unread = self._unread, bytearray()
        return Image.frombytes("RGB", (width, height), pixels, "raw", mode, stride)

    def _send(self, content: bytes) -> None:
        try:
            while content:
                content = content[os.write(self._input.fileno(), content) :]
        except BrokenPipeError:
            raise _broken() from None

    def _answer(self) -> Any:
        while b"\n" not in self._unread:
            self._receive()
        line, _, self._unread = self._unread.partition(b"\n")
        return json.loads(line)

    def _receive(self) -> None:
        with selectors.PollSelector() as selector:
            selector.register(self._output, selectors.EVENT_READ)
            self._watch()
            while not selector.select(WATCH_SECONDS):
                self._watch()
        if not (part := os.read(self._output.fileno(), PIPE_BYTES)):
            raise _broken()
        self._unread += part

    def _watch(self) -> None:
        if time.monotonic() - self._watched < WATCH_SECONDS:
            return
        self._watched = time.monotonic()
        if self._process.memory_info().rss > self._most_memory:
            raise _too_complex(f"{decimal(self._most_memory)} of memory")
        if sum(self._process.cpu_times()[:2]) > self._most_seconds:
            raise _too_complex(f"{MOST_SECONDS} s")
        self._process.suspend()  # nobody watches it while other requests have their turn
        self._work.pause()
        self._process.resume()


@contextmanager
def open_pdf(file: BinaryIO, most_pages: int, work: Work) -> Iterator[Pdf]:
    """Of a longer one, only one page beyond `most_pages` is seen."""
    with subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("pdf_worker.py"), str(most_pages)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        process_group=0,  # Ctrl-C is for this process to handle
    ) as process:
        try:
            pdf = Pdf(process, pdf_memory(file, work), work)
            pdf.load(file)
            yield pdf
        finally:
            process.kill()


def _scale(width: float, height: float) -> float:
    wanted = max(math.sqrt(PAGE_PIXELS / (width * height)), SHORT_SIDE / min(width, height))
    most = math.sqrt(MOST_PAGE_PIXELS / (width * height))
    return min(wanted, most, LONGEST_SIDE / max(width, height))


def _broken() -> ValueError:
    return ValueError("the PDF is cut short or broken")


def _too_complex(limit: str) -> UnusableError:
    return UnusableError(
        f"a page takes more than {limit} to draw. Send its pages as pictures", "request_too_large"
    )
