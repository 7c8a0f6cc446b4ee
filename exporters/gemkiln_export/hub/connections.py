"""Downloads many ranges at once, each into a file whose size shows how far it has come."""

import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue

from gemkiln_export.hub.repository import RemoteFile, Repository

CONNECTIONS = 8


@dataclass(frozen=True)
class Download:
    file: RemoteFile
    start: int
    end: int
    path: Path

    @property
    def missing(self) -> int:
        return self.end - self.start - (self.path.stat().st_size if self.path.exists() else 0)


def download_all(
    repository: Repository, downloads: Sequence[Download], advance: Callable[[int], None]
) -> Generator[Download]:
    """Yields each download once it is whole, in order, while the later ones go on.

    Closing the generator ends all writing at once. The threads are daemons and are not joined,
    since one may be waiting on a silent connection or a rate limit.
    """
    waiting: SimpleQueue[Download] = SimpleQueue()
    events: SimpleQueue[int | Download | Exception] = SimpleQueue()
    writing, stopped = threading.Lock(), threading.Event()

    def fetch(download: Download) -> None:
        first = download.end - download.missing
        for content in repository.read(download.file, first, download.end):
            with writing:
                if stopped.is_set():
                    return
                with download.path.open("ab") as output:
                    events.put(output.write(content))
        events.put(download)

    def work() -> None:
        try:
            with suppress(Empty):
                while not stopped.is_set():
                    fetch(waiting.get_nowait())
        except Exception as error:
            events.put(error)

    for download in downloads:
        waiting.put(download)
    whole: set[Download] = set()
    threads = 0
    try:
        for download in downloads:
            while download not in whole:
                # One goes first, since each would read a mirror without ranges from its start.
                while threads < min(len(downloads), CONNECTIONS if repository.has_ranges else 1):
                    threading.Thread(target=work, name="gemkiln-download", daemon=True).start()
                    threads += 1
                match event := events.get():
                    case int():
                        advance(event)
                    case Download():
                        whole.add(event)
                    case _:
                        raise event
            yield download
    finally:
        with writing:
            stopped.set()
