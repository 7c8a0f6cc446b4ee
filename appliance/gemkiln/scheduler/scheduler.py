"""Decides which rows run next. Requests join and leave between batches, on one thread.

A caller only reads its own queue of events, so a slow or forgotten stream holds nobody up.
"""

import os
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from queue import SimpleQueue

from gemkiln.cache.pages import PagePool, PageTable
from gemkiln.cache.prefixes import PrefixCache
from gemkiln.decoding.task import Task
from gemkiln.errors import BusyError, ClosedError, GemkilnError
from gemkiln.events import Load, Progress
from gemkiln.runner.runner import Runner
from gemkiln.runner.segments import Chunk, Outcome, Segment
from gemkiln.scheduler.batching import share_out
from gemkiln.scheduler.memory.plan import MemoryPlan


@dataclass(eq=False)
class Job:
    task: Task
    # Events, the result or a GemkilnError, and last None.
    events: SimpleQueue[object] = field(default_factory=SimpleQueue)
    # Called after events have been sent, to wake a reader on an event loop.
    on_events: Callable[[], None] | None = None
    cancelled: bool = False
    # Requests that were ahead of it in the queue: at first, and when it was last told.
    first_ahead: int = 0
    last_ahead: int = 0

    def send(self, events: Iterable[object]) -> None:
        for event in events:
            self.events.put(event)
        if wake := self.on_events:
            wake()


class Scheduler:
    def __init__(self, runner: Runner, plan: MemoryPlan, max_queue: int) -> None:
        self._runner = runner
        self._plan = plan
        self._max_queue = max_queue
        self._prefixes = PrefixCache(PagePool(plan.pages), plan.model.text.window, runner.copy_page)
        self._tables: dict[Job, PageTable] = {}
        # These three are shared with callers' threads, under `_changed`. It is re-entrant, since
        # the garbage collector may close a stream on any thread at any time.
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []
        self._in_flight: Sequence[Job] = ()
        self._changed = threading.Condition(threading.RLock())
        self._closed = False
        self._closed_because = "This Appliance is closed. Open a new one."
        self._stopped = threading.Event()
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="gemkiln", daemon=True)
        self._thread.start()

    @property
    def load(self) -> Load:
        with self._changed:
            active = sum(not job.cancelled for job in [*self._running, *self._waiting])
        return Load(
            running=min(active, self._plan.slots), waiting=max(0, active - self._plan.slots)
        )

    @property
    def closed(self) -> bool:
        return self._closed

    def check_room(self) -> int:
        """Returns how many requests would have to end before a new one ran."""
        if os.getpid() != self._process:
            raise GemkilnError("An Appliance does not survive fork(). Open one in this process.")
        with self._changed:
            if self._closed:
                raise ClosedError(self._closed_because)
            load = self.load
        ahead = load.waiting + (load.running == self._plan.slots)
        if ahead > self._max_queue:
            raise BusyError(
                f"The model is busy, with {self._plan.slots} running and {ahead - 1} waiting. "
                "Try again shortly, or allow a longer queue."
            )
        return ahead

    def submit(self, task: Task) -> Job:
        job = Job(task)
        with self._changed:
            if ahead := self.check_room():
                job.first_ahead = job.last_ahead = ahead
                job.send([Progress(stage="queue", done=0, total=ahead)])
            self._waiting.append(job)
            self._changed.notify()
        return job

    def cancel(self, job: Job) -> None:
        job.cancelled = True
        job.send([None])
        if os.getpid() != self._process:  # the lock may have been held at the fork
            return
        with self._changed:
            if job in self._in_flight and all(other.cancelled for other in self._in_flight):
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
        deferred: BaseException | None = None
        while not self._stopped.is_set():
            try:
                self._stopped.wait()
            except (KeyboardInterrupt, SystemExit) as signal:
                deferred = signal
        if isinstance(deferred, SystemExit):
            raise deferred

    def _serve(self) -> None:
        try:
            while self._admit():
                self._step()
                self._drop_cancelled()
        except BaseException as error:  # a library's panic, say; no caller may be left waiting
            self._closed_because = f"The model stopped with {error!r}. Open a new Appliance."
        finally:
            with self._changed:
                self._closed = True
                for job in [*self._running, *self._waiting]:
                    job.send([ClosedError(self._closed_because)])
                self._running, self._waiting = [], deque()
            self._runner.close()
            self._stopped.set()

    def _drop_cancelled(self) -> None:
        for job in [job for job in self._running if job.cancelled]:
            # A client that gave up on a long prompt is likely to send it again.
            if len(keys := job.task.encoded_keys) < len(job.task.keys):
                self._prefixes.remember(keys, self._tables[job])
            self._end(job, ())

    def _admit(self) -> bool:
        """Waits for work, and fills the free slots. Returns false once closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._running or self._waiting or self._closed)
            self._waiting = deque(job for job in self._waiting if not job.cancelled)
            while self._waiting and len(self._running) < self._plan.slots:
                self._running.append(self._waiting.popleft())
            for ahead, job in enumerate(self._waiting, 1):
                if ahead < job.last_ahead:
                    job.last_ahead, total = ahead, job.first_ahead
                    job.send([Progress(stage="queue", done=total - ahead, total=total)])
            return not self._closed

    def _step(self) -> None:
        for job in [job for job in self._running if job not in self._tables]:
            with self._failing(job):
                match = self._prefixes.match(job.task.keys)
                self._tables[job] = match.table
                job.send(job.task.begin(match.cached, match.common))
                self._pin(job)
        lengths = share_out([job.task for job in self._running], self._plan.chunk_tokens)
        batch: dict[Job, Segment] = {}
        for job in list(self._running):
            with self._failing(job):
                task, table = job.task, self._tables[job]
                if task in lengths:
                    batch[job] = task.next_chunk(table, lengths[task])
                    job.send(task.announce(batch[job]))
                elif not task.pending:
                    batch[job] = task.next_pass(table)
        self._run(batch)

    def _run(self, batch: dict[Job, Segment]) -> None:
        with self._changed:
            if self._closed or all(job.cancelled for job in batch):
                return
            self._runner.resume()
            self._in_flight = list(batch)
        try:
            outcomes = self._runner.run(list(batch.values()))
        except Exception as error:
            # Running a segment again does no harm, and alone each shows whose fault this was.
            for job, segment in batch.items():
                if len(batch) > 1:
                    self._run({job: segment})
                elif not (job.cancelled or self._closed):
                    self._fail(job, error)
            return
        finally:
            self._in_flight = ()
        for (job, segment), outcome in zip(batch.items(), outcomes, strict=True):
            with self._failing(job):
                self._finish(job, segment, outcome)

    def _finish(self, job: Job, segment: Segment, outcome: Outcome) -> None:
        if isinstance(segment, Chunk):
            job.send(job.task.finish_chunk(segment, outcome))
            self._pin(job)
            return
        events = job.task.finish_pass(outcome)
        if job.task.finished:
            self._end(job, events)
        else:
            job.send(events)

    def _pin(self, job: Job) -> None:
        if job.task.at_pin:
            self._prefixes.remember(job.task.encoded_keys, self._tables[job])

    @contextmanager
    def _failing(self, job: Job) -> Iterator[None]:
        """The thread must outlive any one request."""
        try:
            yield
        except Exception as error:
            self._fail(job, error)

    def _fail(self, job: Job, error: Exception) -> None:
        traceback.clear_frames(error.__traceback__)  # they hold the whole batch
        self._end(job, [error if isinstance(error, GemkilnError) else _explained(error)])

    def _end(self, job: Job, last_events: Iterable[object]) -> None:
        if table := self._tables.pop(job, None):
            table.release()
        with self._changed:
            self._running.remove(job)
        job.send([*last_events, None])  # only now, so that the caller's next request finds no queue


def _explained(cause: Exception) -> GemkilnError:
    error = GemkilnError(
        f"The model could not be run: {cause}. "
        "If memory is short, use a shorter prompt or a lower image_tokens."
    )
    error.__cause__ = cause
    return error
