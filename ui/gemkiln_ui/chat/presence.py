"""Notices that no tab is open any more."""

import threading
import time
from collections.abc import Callable

# Long enough for a reload, or a short loss of connection.
ABSENT_SECONDS = 30.0
CHECKS_PER_ABSENCE = 30


class Presence:
    """Calls `on_absence` again and again while no tab has been heard from."""

    def __init__(self, on_absence: Callable[[], None]) -> None:
        self._on_absence, self._closed = on_absence, threading.Event()
        self.note_tab()
        threading.Thread(target=self._watch, name="gemkiln-presence", daemon=True).start()

    def note_tab(self) -> None:
        self._last_heard = time.monotonic()

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(ABSENT_SECONDS / CHECKS_PER_ABSENCE):
            if time.monotonic() - self._last_heard > ABSENT_SECONDS:
                self._on_absence()
