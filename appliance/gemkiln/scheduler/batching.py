"""How one batch's prompt tokens are shared among the requests that have some pending."""

from collections.abc import Sequence

from gemkiln.decoding.task import Task


def share_out(tasks: Sequence[Task], chunk_tokens: int) -> dict[Task, int]:
    """The length of each chunk, for running tasks in order of arrival.

    Each reply gets a pass or round in each batch, so a prompt can slow it but not stall it; beside
    one, prompts get half their room. They share it equally, and what a short one leaves goes to
    the rest. One picture may exceed its share, and any other that would waits for the next batch.
    """
    reading = [task for task in tasks if task.pending]
    room = chunk_tokens if len(reading) == len(tasks) else -(-chunk_tokens // 2)
    shares = {}
    for done, task in enumerate(sorted(reading, key=lambda task: task.pending)):
        shares[task] = min(task.pending, max(1, room // (len(reading) - done)))
        room -= shares[task]
    lengths = {task: task.chunk_length(shares[task]) for task in reading}
    exceeding = [task for task in reading if lengths[task] > shares[task]]
    return {task: length for task, length in lengths.items() if task not in exceeding[1:]}
