"""Continuous batching: schedule a batch, run it, and finish each request's part of it.

Older requests come first in everything. The pool holds one whole context, so the oldest always
makes progress.
"""

from collections.abc import Sequence
from functools import partial

from gemkiln.cache.paged_keys import empty_sequence
from gemkiln.cache.pool import CopyPage, PagePool, PoolFullError
from gemkiln.cache.prefixes import PrefixCache, Role
from gemkiln.runner.segments import Chunk, Outcome, Segment
from gemkiln.scheduler.admission import Admission
from gemkiln.scheduler.batching import Batching
from gemkiln.scheduler.executor import Executor
from gemkiln.scheduler.job import Job
from gemkiln.scheduler.memory.plan import MemoryPlan


class Policy:
    def __init__(self, plan: MemoryPlan, executor: Executor, copy: CopyPage) -> None:
        self.pool = pool = PagePool(plan.pages, copy)
        self.prefixes = PrefixCache(
            pool, partial(empty_sequence, pool, plan.windows), plan.most_prefixes
        )
        self._admission = Admission(plan, pool, self.prefixes)
        self._batching = Batching(plan)
        self._executor = executor
        self.set_backs = 0

    def step(self, jobs: Sequence[Job]) -> None:
        """`jobs` are in order of arrival."""
        batch = self._schedule(jobs)
        for job, outcome in self._executor.run(batch):
            with job.failing_alone():
                self._finish(job, batch[job], outcome)

    def _schedule(self, jobs: Sequence[Job]) -> dict[Job, Segment]:
        for job in jobs:
            if job.cancelled:
                self._leave(job)
                job.end()
        running = self._admission.admit([job for job in jobs if not job.ended])
        batch = {}
        for job, segment in self._batching.choose(running).items():
            with job.failing_alone():
                if self._reserve(job, segment, running):
                    job.send(job.task.announce(segment))
                    batch[job] = segment
        return batch

    def _reserve(self, job: Job, segment: Segment, running: Sequence[Job]) -> bool:
        """The pool forgets prefixes first. After that the youngest job is set back, which may be
        this one: it keeps its tokens and its place, and encodes them again when there is room.
        """
        while job.sequence:
            try:
                job.sequence.reserve(segment.written_end)
            except PoolFullError:
                *older, youngest = (other for other in running if other.sequence)
                if not older:
                    raise
                self._leave(youngest)
                self.set_backs += 1
            else:
                return True
        return False

    def _finish(self, job: Job, segment: Segment, outcome: Outcome) -> None:
        task, sequence = job.task, segment.sequence
        events: Sequence[object]
        if isinstance(segment, Chunk):
            events = task.finish_chunk(segment, outcome)
        else:
            events = task.finish_pass(outcome)
        if task.encoded > sequence.length:
            sequence.commit(task.encoded)
        sequence.roll_back(task.encoded)
        if isinstance(segment, Chunk) and (role := task.pin):
            self.prefixes.remember(task.encoded_keys, sequence, role)
        if task.finished:
            self._leave(job)
            job.end(events)
        else:
            job.send(events)

    def _leave(self, job: Job) -> None:
        """What it encoded may serve the next turn, the same prompt sent again, or its resuming."""
        if job.sequence:
            role: Role = "reply" if job.task.has_read_prompt else "prompt"
            self.prefixes.remember(job.task.encoded_keys, job.sequence, role)
            job.release()
