"""The training loops. Run them with `python -m gemkiln_export.starter FOLDER`."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

import torch
from transformers import DiffusionGemmaForBlockDiffusion

from gemkiln_export.starter import models
from gemkiln_export.starter.batches import IGNORED, Batch, batches
from gemkiln_export.starter.losses import Outcome, drafter_loss, target_loss
from gemkiln_export.starter.optimiser import Optimiser
from gemkiln_export.starter.sequences import JOB_SHARES
from gemkiln_export.starter.team import Member, run_team

WORKERS = 2
REPORT_EVERY = 200
# Of the learning rates, for a model that has skills to keep.
RESUMED_PEAK = 0.35


def train_target(
    folder: Path, updates: int, seed: int, *, start: Path | None, emphasis: float, compiled: bool
) -> None:
    torch.manual_seed(seed)
    target = models.resumed_target(start) if start else models.new_target()
    target.set_experts_implementation("grouped_mm")
    if compiled:
        _compile_norms(target)

    def loss(batch: Batch, update: int) -> Outcome:
        return target_loss(target, batch, self_conditioned=update % 2 == 1)

    _train(target, loss, updates, seed, RESUMED_PEAK if start else 1, emphasis)
    models.save(target, folder)


def train_drafter(target_folder: Path, folder: Path, updates: int, seed: int) -> None:
    target = DiffusionGemmaForBlockDiffusion.from_pretrained(target_folder, dtype=torch.float32)
    torch.manual_seed(seed)
    drafter = models.new_drafter()
    _train(drafter, lambda batch, _: drafter_loss(drafter, target, batch), updates, seed + 1)
    models.save(drafter, folder)


def _compile_norms(model: Any) -> None:
    """Eleven norms a layer take a fifth of the time, unless each is fused into one pass."""
    torch._dynamo.config.recompile_limit = 64
    for module in model.modules():
        if type(module).__name__ == "DiffusionGemmaRMSNorm":
            module.compile(dynamic=True)


def _train(
    model: Any,
    loss: Callable[[Batch, int], Outcome],
    updates: int,
    seed: int,
    peak: float = 1,
    emphasis: float = 1,
) -> None:
    def work(member: Member) -> None:
        torch.manual_seed(WORKERS * seed + member.rank)
        optimiser = Optimiser(model, updates, member, peak)
        outcomes: list[Outcome] = []
        started = time.monotonic()
        random = Random(WORKERS * seed + member.rank)
        for update, batch in enumerate(batches(random, updates, emphasis)):
            outcome = loss(batch, update)
            optimiser.step(outcome.loss, update)
            outcomes.append(replace(outcome, loss=outcome.loss.detach()))
            if len(outcomes) == REPORT_EVERY:
                if member.rank == 0:
                    minutes = (time.monotonic() - started) / 60
                    print(
                        f"{update + 1}/{updates}, {minutes:.1f} min: {_report(outcomes)}",
                        flush=True,
                    )
                outcomes.clear()

    run_team(model, WORKERS, work)


def _report(outcomes: list[Outcome]) -> str:
    """The mean loss, and for each job the share of examples with no wrong token."""
    right: dict[str, list[bool]] = {job: [] for job in JOB_SHARES}
    for outcome in outcomes:
        rows = outcome.rows
        for owners, labels, jobs, wrong in zip(
            rows.owner, rows.labels, rows.job, outcome.wrong, strict=True
        ):
            for owner in owners[labels != IGNORED].unique():
                own = owners == owner
                right[[*JOB_SHARES][jobs[own][0]]].append(not wrong[own].any())
    shares = (f"{job} {sum(marks) / len(marks):.0%}" for job, marks in right.items() if marks)
    mean = sum(outcome.loss.item() for outcome in outcomes) / len(outcomes)
    return f"loss {mean:.3f}, {', '.join(shares)}"
