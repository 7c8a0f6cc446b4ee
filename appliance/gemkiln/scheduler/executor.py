"""Runs a batch so that it can be interrupted, and so that a fault ends only its own request."""

import threading
from collections.abc import Iterator, Mapping, Sequence

from gemkiln.runner.runner import Runner
from gemkiln.runner.segments import Outcome, Segment
from gemkiln.scheduler.job import Job


class Executor:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        # Re-entrant, since the garbage collector may close a stream on any thread at any time.
        self._lock = threading.RLock()
        self._in_flight: Sequence[Job] = ()
        self._stopped = False

    def run(self, batch: Mapping[Job, Segment]) -> Iterator[tuple[Job, Outcome]]:
        """The outcome of each job that did not fail and was not interrupted."""
        with self._lock:
            if self._stopped or all(job.cancelled for job in batch):
                return
            self._runner.resume()
            self._in_flight = list(batch)
        try:
            outcomes = self._runner.run(list(batch.values()))
        except Exception as error:
            # Running a segment again does no harm, and alone each shows whose fault this was.
            for job, segment in batch.items():
                if len(batch) > 1:
                    yield from self.run({job: segment})
                elif not (job.cancelled or self._stopped):
                    job.fail(error)
            return
        finally:
            self._in_flight = ()
        yield from zip(batch, outcomes, strict=True)

    def abandon(self, job: Job) -> None:
        """From any thread. Interrupts the cancelled job's batch, if nobody else waits for it."""
        with self._lock:
            if job in self._in_flight and all(other.cancelled for other in self._in_flight):
                self._runner.interrupt()

    def stop(self) -> None:
        """From any thread. Interrupts the current batch, and runs no other."""
        with self._lock:
            self._stopped = True
            self._runner.interrupt()
