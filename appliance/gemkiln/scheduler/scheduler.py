"""The queue of requests, and the thread that serves it. What runs next is decided in policy.py."""

import os
import threading
from collections.abc import Callable

from gemkiln.decoding.task import Task
from gemkiln.errors import BusyError, ClosedError, GemkilnError
from gemkiln.events import Load
from gemkiln.runner.runner import Runner
from gemkiln.scheduler.executor import Executor
from gemkiln.scheduler.job import Job
from gemkiln.scheduler.memory.plan import MemoryPlan
from gemkiln.scheduler.policy import Policy

__all__ = ["Job", "Scheduler"]


class Scheduler:
    """Any thread may call it."""

    def __init__(self, runner: Runner, plan: MemoryPlan, max_queue: int) -> None:
        self._runner, self._slots, self._max_queue = runner, plan.slots, max_queue
        self._executor = Executor(runner)
        self._policy = Policy(plan, self._executor, runner.copy_page)
        # In order of arrival, and changed under `_changed`. That lock is re-entrant, since the
        # garbage collector may close a stream on any thread at any time.
        self._jobs: list[Job] = []
        self._changed = threading.Condition(threading.RLock())
        self._closed = False
        self._closed_because = "This Appliance is closed. Open a new one."
        self._stopped = threading.Event()
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="gemkiln", daemon=True)
        self._thread.start()

    @property
    def load(self) -> Load:
        active = self._active()
        running = min(len(active), self._slots)
        if any(job.lacks_pages for job in active):
            running = sum(job.sequence is not None for job in active)
        in_use, filled = self._policy.pool.shares()
        return Load(
            running=running,
            waiting=len(active) - running,
            cache_in_use=in_use,
            cache_filled=filled,
            set_backs=self._policy.set_backs,
        )

    @property
    def closed(self) -> bool:
        return self._closed

    def check_process(self) -> None:
        """A child of fork() has no scheduler's thread, and may have inherited its locks held."""
        if os.getpid() != self._process:
            raise GemkilnError("An Appliance does not survive fork(). Open one in this process.")

    def check_room(self) -> int:
        """Returns how many requests would have to end before a new one had a slot."""
        self.check_process()
        if self._closed:
            raise ClosedError(self._closed_because)
        ahead = max(0, len(self._active()) + 1 - self._slots)
        if ahead > self._max_queue:
            load = self.load
            raise BusyError(
                f"The model is busy, with {load.running} running and {load.waiting} waiting. "
                "Try again shortly, or allow a longer queue."
            )
        return ahead

    def submit(self, task: Task, on_end: Callable[[], None] | None = None) -> Job:
        """Unless this raises, `on_end` is called once, however the job ends."""
        self.check_process()
        job = Job(task, on_end)
        with self._changed:
            if self.check_room():
                job.tell_place(self.load.waiting + 1)
            self._jobs.append(job)
            self._changed.notify()
        return job

    def cancel(self, job: Job) -> None:
        job.cancelled = True
        if os.getpid() == self._process:
            job.send([None])
            self._executor.abandon(job)

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._executor.stop()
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

    def _active(self) -> list[Job]:
        return [job for job in self._jobs.copy() if not (job.cancelled or job.ended)]

    def _serve(self) -> None:
        try:
            while self._await_work():
                self._policy.step(self._jobs.copy())
        except BaseException as error:  # a library's panic, say; no caller may be left waiting
            self._closed_because = f"The model stopped with {error!r}. Open a new Appliance."
        finally:
            with self._changed:
                self._closed = True
                jobs, self._jobs = self._jobs, []
            for job in jobs:
                job.end([ClosedError(self._closed_because)])
            self._runner.close()
            self._stopped.set()

    def _await_work(self) -> bool:
        """Returns false once closed."""
        with self._changed:
            self._jobs = [job for job in self._jobs if not job.ended]
            self._changed.wait_for(lambda: self._jobs or self._closed)
            return not self._closed
