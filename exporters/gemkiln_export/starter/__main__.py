"""Writes FOLDER/checkpoint and FOLDER/drafter."""

import argparse
from pathlib import Path

import torch

from gemkiln.store.starter import CHECKPOINT, DRAFTER_CHECKPOINT
from gemkiln_export.starter.train import train_drafter, train_target

parser = argparse.ArgumentParser("python -m gemkiln_export.starter", description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--start", type=Path, help="an earlier starter's checkpoint to go on from")
parser.add_argument("--emphasis", type=float, default=2.5, help="on stories and questions at first")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument(
    "--updates", type=int, default=10_000, help="0 keeps the checkpoint that is there"
)
parser.add_argument("--drafter-updates", type=int, default=1200)
parser.add_argument("--eager", action="store_true", help="slower, but needs no C++ compiler")
given = parser.parse_args()

torch.set_num_threads(1)
torch.set_flush_denormal(True)  # attention weights of masked keys are slow otherwise
target, drafter = (given.folder / path.name for path in (CHECKPOINT, DRAFTER_CHECKPOINT))
if given.updates:
    train_target(
        target,
        given.updates,
        given.seed,
        start=given.start,
        emphasis=given.emphasis,
        compiled=not given.eager,
    )
if given.drafter_updates:
    train_drafter(target, drafter, given.drafter_updates, given.seed)
