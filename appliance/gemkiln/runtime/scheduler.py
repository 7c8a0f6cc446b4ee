"""Runs requests on one thread, in order of arrival.

A caller only reads its own queue of events, so a slow or forgotten stream holds nobody up.
"""

import threading
from collections import deque
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from queue import SimpleQueue

from gemkiln.errors import GemkilnError
from gemkiln.events import Event, Progress, Reply
from gemkiln.runtime.generation import Generation
from gemkiln.runtime.pages import PagePool, PageTable
from gemkiln.runtime.runner import Runner
from gemkiln.runtime.segments import Chunk


def closed_error() -> GemkilnError:
    return GemkilnError("This Appliance is closed. Open a new one.")


@dataclass
class Job:
    generation: Generation
    events: SimpleQueue[Event | GemkilnError] = field(default_factory=SimpleQueue)
    cancelled: bool = False

    def send(self, events: Iterable[Event | GemkilnError]) -> None:
        for event in events:
            self.events.put(event)


class Scheduler:
    def __init__(self, runner: Runner, pool: PagePool, window: int, chunk_tokens: int) -> None:
        self._runner = runner
        self._pool = pool
        self._window = window
        self._chunk_tokens = chunk_tokens
        self._jobs: deque[Job] = deque()
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="gemkiln", daemon=True)
        self._thread.start()

    def stream(self, generation: Generation) -> Generator[Event, None, None]:
        job = Job(generation)
        with self._changed:
            if self._closed:
                raise closed_error()
            if self._jobs:
                job.send([Progress(stage="queue", done=0, total=len(self._jobs))])
            self._jobs.append(job)
            self._changed.notify()
        try:
            while True:
                event = job.events.get()
                if isinstance(event, GemkilnError):
                    raise event
                yield event
                if isinstance(event, Reply):
                    return
        finally:
            job.cancelled = True

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        if threading.current_thread() is not self._thread:  # the garbage collector may call us
            self._thread.join()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._closed)
                if not self._jobs:
                    break
                job = self._jobs[0]
            self._run(job)
            with self._changed:
                self._jobs.popleft()
        self._runner.close()

    def _run(self, job: Job) -> None:
        generation, table = job.generation, PageTable(self._pool, self._window)
        try:
            while not (generation.finished or job.cancelled):
                if self._closed:
                    raise closed_error()
                segment = generation.next_segment(table, self._chunk_tokens)
                job.send(generation.announce(segment))
                samples = self._runner.run([segment])
                if isinstance(segment, Chunk):
                    job.send(generation.finish_chunk(segment))
                else:
                    job.send(generation.finish_pass(samples[0]))
        except GemkilnError as error:
            job.send([error])
        except Exception as error:  # the thread must outlive any one request
            failure = GemkilnError(
                f"The model could not be run: {error}. "
                "If memory is short, use a shorter prompt or a lower image_tokens."
            )
            failure.__cause__ = error
            job.send([failure])
        finally:
            table.release()
