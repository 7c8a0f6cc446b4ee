"""Processes that train one model in shared memory, each on its own batches.

With operations this small, a process for each core is half as fast again as threads.
"""

import multiprocessing
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.synchronize import Barrier
from typing import Any

import torch
from torch import Tensor

PATIENCE_SECONDS = 1800


@dataclass(frozen=True)
class Member:
    rank: int
    size: int
    barrier: Barrier
    # For each weight, a gradient from each member.
    gradients: list[Tensor]


def run_team(model: Any, size: int, work: Callable[[Member], None]) -> None:
    model.share_memory()
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(size, timeout=PATIENCE_SECONDS)
    gradients = [torch.zeros(size, *w.shape).share_memory_() for w in trained(model).values()]
    first, *others = (Member(rank, size, barrier, gradients) for rank in range(size))
    processes = [context.Process(target=work, args=[member], daemon=True) for member in others]
    for process in processes:
        process.start()
    work(first)
    for process in processes:
        process.join()


def trained(model: Any) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
