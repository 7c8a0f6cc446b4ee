"""Reads ranges of a file over HTTP, through dropped connections.

The hub refuses a plain GET of a file above 50 GB, and serves any range of it. The hub's client
waits out a busy hub, but leaves a body that breaks off to its caller.
"""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from huggingface_hub.utils import (
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
    httpx,
)

from gemkiln_export.hub.refusals import PASSING_STATUSES, first_line

SILENCE_SECONDS = 30
# Seconds before each new connection. Any progress starts the list again.
WAITS = (0.5, 1, 2, 4, 8, 15, 30)

# Some bytes of a file, after the offset of the first of them.
Piece = tuple[int, bytes]


@dataclass(frozen=True)
class _OpenBody:
    url: str
    piece: Piece
    rest: Iterator[Piece]


class RangeReader:
    """`has_ranges` is whether the last answer was a range. A mirror may send the whole file
    instead. That body stays open for the next range, and only one thread may then read.
    """

    def __init__(self) -> None:
        self.has_ranges = False
        self._open: _OpenBody | None = None
        self._quiet_until = 0.0

    def read(self, url: str, start: int, end: int) -> Iterator[bytes]:
        """Yields an empty piece after each wait, so that the caller can give up."""
        failures = 0
        while start < end:
            try:
                for content in self._attempt(url, start, end):
                    start, failures = start + len(content), 0
                    yield content
            except httpx.RequestError as error:
                if failures == len(WAITS):
                    raise
                self._wait(WAITS[failures], first_line(error))
                failures += 1
                yield b""

    def _attempt(self, url: str, start: int, end: int) -> Iterator[bytes]:
        left, self._open = self._open, None
        if left and left.url == url and left.piece[0] <= start:
            first, rest = [left.piece], left.rest
        else:
            first, rest = [], self._body(url, start, end)
        for offset, content in chain(first, rest):
            if wanted := content[max(0, start - offset) : max(0, end - offset)]:
                yield wanted
            start = max(start, offset + len(content))
            if start >= end and not self.has_ranges:
                self._open = _OpenBody(url, (offset, content), rest)
                return
        if start < end:
            raise httpx.ReadError("the connection closed early")

    def _body(self, url: str, start: int, end: int) -> Iterator[Piece]:
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        with http_stream_backoff(
            "GET",
            url,
            headers=build_hf_headers() | headers,
            timeout=SILENCE_SECONDS,
            retry_on_status_codes=PASSING_STATUSES,
            retry_on_exceptions=(),  # its retry closes the client that other threads are using
        ) as response:
            hf_raise_for_status(response)
            is_range = self.has_ranges = response.status_code == 206
            offset = start if is_range else 0
            for content in response.iter_bytes():
                yield offset, content
                offset += len(content)

    def _wait(self, seconds: float, fault: str) -> None:
        if (now := time.monotonic()) >= self._quiet_until:  # one outage breaks every connection
            self._quiet_until = now + seconds
            logging.getLogger("gemkiln").warning(
                "Interrupted: %s. Resuming in %g s.", fault, seconds
            )
        time.sleep(seconds)
