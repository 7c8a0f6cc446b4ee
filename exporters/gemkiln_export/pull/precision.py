"""The precision of a pull that names none."""

import logging
from pathlib import Path

from gemkiln.bundle.manifest import Precision, Target
from gemkiln.scheduler.memory.fitting import least_plan, room_for
from gemkiln.store.names import unfinished_pull
from gemkiln_export.checkpoint.decoding import ROUNDS_TWICE, Decoded
from gemkiln_export.checkpoint.folder import Checkpoint
from gemkiln_export.disk import free_space
from gemkiln_export.plan import plan_bundle
from gemkiln_export.pull.journal import read_journal
from gemkiln_export.pull.schedule import SPARE_BYTES

# Of a q8 bundle. Below it, 4 bits save little memory and cost much accuracy.
SMALL_BYTES = 10**9


def usual_precision(checkpoint: Checkpoint, target: Target, destination: Path) -> Precision:
    """q4, or q8 for a small Llama or Qwen, and for an NVFP4 release where it fits. It says why."""
    log = logging.getLogger("gemkiln")
    is_llama_family = checkpoint.model.architecture in ("llama", "qwen3_5")
    if is_llama_family and plan_bundle(checkpoint, "q8", target).size <= SMALL_BYTES:
        log.warning("A small model loses much at 4 bits. Taking q8. --precision q4 overrides that.")
        return "q8"
    if not (isinstance(checkpoint.tensors, Decoded) and checkpoint.tensors.is_nvfp4):
        return "q4"
    begun = read_journal(unfinished_pull(destination))
    if begun and begun.source == checkpoint.source.name:  # free room has changed since
        return "q8" if begun.precision == "q8" else "q4"
    if obstacle := _obstacle_to_q8(checkpoint, target, destination):
        log.warning(
            "Warning: %s. Taking q4 all the same, since %s. --precision q8 overrides that.",
            *(ROUNDS_TWICE, obstacle),
        )
        return "q4"
    log.warning("%s. Taking q8, which fits here. --precision q4 overrides that.", ROUNDS_TWICE)
    return "q8"


def _obstacle_to_q8(checkpoint: Checkpoint, target: Target, destination: Path) -> str | None:
    size = plan_bundle(checkpoint, "q8", target).size
    plan, memory = room_for(least_plan(checkpoint.model, size, "q8", target))
    if memory is None:
        return "there is no GPU here to measure q8 against"
    if plan.total > memory.available:
        return "q8 does not fit in the memory that is free"
    if size + min(size, SPARE_BYTES) > free_space(destination):
        return "q8 does not fit on the disk"
    return None
