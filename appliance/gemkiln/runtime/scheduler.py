"""Runs requests on one thread, in order of arrival.

A caller only reads its own queue of events, so a slow or forgotten stream holds nobody up.
"""

import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue

from gemkiln.errors import GemkilnError
from gemkiln.events import Event, Progress, Reply
from gemkiln.runtime.generation import Generation
from gemkiln.runtime.pages import PagePool, PageTable
from gemkiln.runtime.runner import Runner
from gemkiln.runtime.segments import Chunk

CLOSED = "This Appliance is closed. Open a new one."


@dataclass(eq=False)
class Job:
    generation: Generation
    # None wakes a reader whose job was cancelled.
    events: SimpleQueue[Event | GemkilnError | None] = field(default_factory=SimpleQueue)
    cancelled: bool = False

    def send(self, events: Iterable[Event | GemkilnError | None]) -> None:
        for event in events:
            self.events.put(event)


class Scheduler:
    def __init__(self, runner: Runner, pool: PagePool, window: int, chunk_tokens: int) -> None:
        self._runner = runner
        self._pool = pool
        self._window = window
        self._chunk_tokens = chunk_tokens
        self._jobs: deque[Job] = deque()
        self._running: Job | None = None
        self._changed = threading.Condition()
        self._closed = False
        self._stopped = threading.Event()
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="gemkiln", daemon=True)
        self._thread.start()

    def submit(self, generation: Generation) -> Job:
        if os.getpid() != self._process:
            raise GemkilnError("An Appliance does not survive fork(). Open one in this process.")
        job = Job(generation)
        with self._changed:
            if self._closed:
                raise GemkilnError(CLOSED)
            if ahead := sum(not other.cancelled for other in list(self._jobs)):
                job.send([Progress(stage="queue", done=0, total=ahead)])
            self._jobs.append(job)
            self._changed.notify()
        return job

    def cancel(self, job: Job) -> None:
        with self._changed:
            job.cancelled = True
            job.send([None])
            if job is self._running:
                self._runner.interrupt()

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        with self._changed:
            self._closed = True
            self._runner.interrupt()
            self._changed.notify()
        if threading.current_thread() is self._thread:  # the garbage collector may call us
            return
        # The wait is one operator long, and leaving Python in the middle of one would crash.
        while not self._stopped.is_set():
            with suppress(KeyboardInterrupt):
                self._stopped.wait()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._closed)
                if not self._jobs:
                    break
                self._running = job = self._jobs[0]
                self._runner.resume()
            last_events = self._run(job)
            with self._changed:
                self._jobs.popleft()
                self._running = None
            job.send(last_events)  # only now, so that the caller's next request finds no queue
        self._runner.close()
        self._stopped.set()

    def _run(self, job: Job) -> list[Event] | list[GemkilnError]:
        generation, table = job.generation, PageTable(self._pool, self._window)
        try:
            while not (job.cancelled or self._closed):
                segment = generation.next_segment(table, self._chunk_tokens)
                job.send(generation.announce(segment))
                samples = self._runner.run([segment])
                if isinstance(segment, Chunk):
                    events = generation.finish_chunk(segment)
                else:
                    events = generation.finish_pass(samples[0])
                if generation.finished:
                    return events
                job.send(events)
        except GemkilnError as error:
            return [error]
        except Exception as error:  # the thread must outlive any one request
            if not self._closed:
                failure = GemkilnError(
                    f"The model could not be run: {error}. "
                    "If memory is short, use a shorter prompt or a lower image_tokens."
                )
                failure.__cause__ = error
                return [failure]
        finally:
            table.release()
        return [GemkilnError(CLOSED)]


class Stream(Iterator[Event]):
    """A request's events. Any thread may close it, which ends its work and its iteration."""

    def __init__(self, scheduler: Scheduler, job: Job, owner: object) -> None:
        self._scheduler = scheduler
        self._job = job
        self._owner = owner  # kept from being collected, and so closed, while this is in use

    def __next__(self) -> Event:
        try:
            event = None if self._job.cancelled else self._job.events.get()
            if event is None or self._job.cancelled:
                raise StopIteration
            if isinstance(event, GemkilnError):
                raise event
        except BaseException:  # Ctrl-C too
            self.close()
            raise
        if isinstance(event, Reply):
            self.close()
        return event

    def close(self) -> None:
        if not self._job.cancelled:
            self._scheduler.cancel(self._job)

    def __del__(self) -> None:
        self.close()
