"""Which rows of the running requests go into a batch. The memory plan bounds each kind of row."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gemkiln.decoding.task import Task
from gemkiln.runner.segments import CanvasPass, Round, Segment
from gemkiln.scheduler.job import Job
from gemkiln.scheduler.memory.plan import MemoryPlan


class Batching:
    def __init__(self, plan: MemoryPlan) -> None:
        self._chunk_tokens = plan.chunk_tokens
        self._canvas_room, self._round_room = plan.canvas_room, plan.round_rows
        self._batches = 0

    def choose(self, running: Sequence[Job]) -> dict[Job, Segment]:
        """In the order of `running`. Replies that do not all fit take turns."""
        self._batches += 1
        lengths = share_out([job.task for job in running], self._chunk_tokens)
        offered: dict[Job, Segment] = {}
        for job in sorted(running, key=lambda job: job.last_turn):
            assert job.sequence
            with job.failing_alone():
                if job.task in lengths:
                    offered[job] = job.task.next_chunk(job.sequence, lengths[job.task])
                elif not job.task.pending:
                    offered[job] = job.task.next_pass(job.sequence)
        canvases = {job: s for job, s in offered.items() if isinstance(s, CanvasPass)}
        rounds = {job: s for job, s in offered.items() if isinstance(s, Round)}
        chunks = {job: s for job, s in offered.items() if job not in canvases and job not in rounds}
        passes = {**self._canvases(canvases), **self._rounds(rounds)}
        for job in passes:
            job.last_turn = self._batches
        chosen = {**chunks, **passes}
        return {job: chosen[job] for job in running if job in chosen}

    def _canvases(self, offered: Mapping[Job, CanvasPass]) -> dict[Job, Segment]:
        """The first goes in whatever its length, for which the plan allows."""
        chosen: dict[Job, Segment] = {}
        room = self._canvas_room
        for job, canvas in offered.items():
            if len(canvas.ids) <= room or not chosen:
                chosen[job], room = canvas, room - len(canvas.ids)
        return chosen

    def _rounds(self, offered: Mapping[Job, Round]) -> dict[Job, Segment]:
        """Rounds give up drafts before any has to wait."""
        turn = list(offered.items())[: self._round_room]
        most = self._round_room // max(1, len(turn)) - 1
        return {
            job: replace(round_, most_drafts=most) if round_.most_drafts > most else round_
            for job, round_ in turn
        }


def share_out(tasks: Sequence[Task], chunk_tokens: int) -> dict[Task, int]:
    """The length of each chunk, for running tasks in order of arrival.

    Beside a reply, prompts get half their room, so that they slow it but never stall it. They share
    the room equally, and what a short one leaves goes to the rest. One picture may exceed its
    share, and any other that would waits for the next batch.
    """
    reading = [task for task in tasks if task.pending]
    room = chunk_tokens if len(reading) == len(tasks) else -(-chunk_tokens // 2)
    reading, shares = reading[:room], {}
    for done, task in enumerate(sorted(reading, key=lambda task: task.pending)):
        shares[task] = min(task.pending, room // (len(reading) - done))
        room -= shares[task]
    lengths = {task: task.chunk_length(shares[task]) for task in reading}
    exceeding = [task for task in reading if lengths[task] > shares[task]]
    return {task: length for task, length in lengths.items() if task not in exceeding[1:]}
