"""Which requests run: in order of arrival, as far as slots and free pages go."""

from collections import Counter
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from gemkiln.bundle.contract import PAGE_TOKENS
from gemkiln.cache.pool import PagePool
from gemkiln.cache.prefixes import Keys, PrefixCache, common_length
from gemkiln.cache.sequence import SequenceState
from gemkiln.scheduler.job import Job
from gemkiln.scheduler.memory.plan import MemoryPlan

# A request is admitted with room for its tokens and this many more. Most replies are far shorter
# than their limit, so room for the whole limit would leave the pool idle.
HEADROOM_TOKENS = 256


class Admission:
    def __init__(self, plan: MemoryPlan, pool: PagePool, prefixes: PrefixCache) -> None:
        self._plan, self._pool, self._prefixes = plan, pool, prefixes
        # For a job that waits while an older one encodes what they share: that one, and how much.
        self._leaders: WeakKeyDictionary[Job, tuple[Job, int]] = WeakKeyDictionary()
        # The spare pages when a job was last refused. It is not tried again until they change.
        self._refused: WeakKeyDictionary[Job, Counter[str]] = WeakKeyDictionary()

    def admit(self, jobs: Sequence[Job]) -> list[Job]:
        """Returns those that run. Nobody passes a job that lacks pages, so none starves."""
        slotted, waiting = jobs[: self._plan.slots], list(jobs[self._plan.slots :])
        for place, job in enumerate(slotted):
            if job.sequence or self._follows(job):
                continue
            with job.failing_alone():
                self._try(job, slotted[:place], slotted)
            if job.lacks_pages:
                waiting[:0] = (later for later in slotted[place:] if not later.sequence)
                break
        for ahead, job in enumerate(waiting, 1):
            if not (job.ended or job.task.has_begun):
                job.tell_place(ahead)
        return [job for job in slotted if job.sequence]

    def _try(self, job: Job, older: Sequence[Job], slotted: Sequence[Job]) -> None:
        first = not any(other.sequence for other in older)
        if not first and job in self._refused and self._refused[job] == self._spare(slotted):
            return
        keys = job.task.known_keys
        match = self._prefixes.match(keys)
        job.sequence, job.lacks_pages = match.state, False
        if self._finds_leader(job, keys, match.state.length, older):
            job.release()
        elif not first and min(self._spare(slotted).values()) < 0:
            job.release()
            job.lacks_pages, self._refused[job] = True, self._spare(slotted)
        else:
            self._refused.pop(job, None)
            self._start(job, match.state, match.common)

    def _start(self, job: Job, sequence: SequenceState, common: int) -> None:
        self._prefixes.count_request()
        job.send(job.task.begin(sequence.length, common))
        if role := job.task.pin:
            self._prefixes.remember(job.task.encoded_keys, sequence, role)

    def _spare(self, jobs: Sequence[Job]) -> Counter[str]:
        """Of each kind, the pages that are neither in use nor due to a running job."""
        spare = Counter(self._pool.sizes)
        spare.subtract(self._pool.in_use)
        for job in jobs:
            if job.sequence:
                end = min(job.task.length + HEADROOM_TOKENS, self._plan.context)
                step = max(self._plan.chunk_tokens, job.task.largest_picture)
                spare.subtract(job.sequence.growth(end, step))
        return spare

    def _finds_leader(self, job: Job, keys: Keys, cached: int, older: Sequence[Job]) -> bool:
        """Whether an older job is about to encode a page or more of what this one needs."""
        reading = [other for other in older if other.sequence and not other.task.has_read_prompt]
        shared = {other: common_length(other.task.keys, keys) for other in reading}
        ahead = [other for other in reading if shared[other] > other.task.encoded]
        leader = max(ahead, key=shared.__getitem__, default=None)
        if leader is None or shared[leader] < cached + PAGE_TOKENS:
            return False
        self._leaders[job] = leader, leader.task.pin_near(shared[leader])
        return True

    def _follows(self, job: Job) -> bool:
        leader, point = self._leaders.get(job, (job, 0))
        if leader.sequence and leader.task.encoded < point:
            job.send(job.task.announce_wait(leader.task.encoded))
            return True
        self._leaders.pop(job, None)
        return False
