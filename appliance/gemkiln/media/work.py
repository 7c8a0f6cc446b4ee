"""What the readers of files and the prompt builder tell whoever limits their work."""

import sys
import time


class Work:
    """This one sets no limits. An Appliance passes its own, which may wait or raise in any call."""

    def __init__(self, most_memory: int = sys.maxsize) -> None:
        self.most_memory = most_memory
        self.received = time.perf_counter()

    def reserve(self, memory: int, what: str, kept: int = 0) -> None:
        """Waits until so many bytes are free, in place of any that were reserved before.

        `kept` of them stay in use until the request ends. A refusal calls the work `what`.
        """

    def pause(self) -> None:
        """Lets other requests have a turn, and raises if this one has been cancelled."""


UNLIMITED = Work()
