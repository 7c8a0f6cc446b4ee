"""Writes the bundle of a checkpoint that is on disk, or can be put there whole."""

import logging
from pathlib import Path

from gemkiln.bundle.manifest import Manifest, Precision, Target
from gemkiln.store.integrity import mark_checked
from gemkiln.store.names import unfinished_export
from gemkiln_export.adapters.checkpoint import Adapter
from gemkiln_export.adapters.plan import plan_adapter
from gemkiln_export.add_adapter import adapter_size, find_adapter
from gemkiln_export.add_drafter import find_drafter, with_drafter
from gemkiln_export.checkpoint.decoding import ROUNDS_TWICE, Decoded
from gemkiln_export.checkpoint.folder import Checkpoint
from gemkiln_export.disk import require_space, require_vacant, same_disk, staged
from gemkiln_export.drafters.checkpoint import DrafterCheckpoint, check_fit
from gemkiln_export.families import family_in
from gemkiln_export.hub.locate import locate
from gemkiln_export.plan import (
    OnProgress,
    Plan,
    bundle_size,
    plan_bundle,
    plan_drafter,
    save_manifest,
    write_files,
)
from gemkiln_export.reading import read_checkpoint


def export(
    source: str,
    destination: Path,
    precision: Precision,
    on_progress: OnProgress | None = None,
    template: Path | None = None,
    drafter: str | None = None,
    target: Target = "cpu",
    adapter: str | None = None,
) -> Manifest:
    def require_room(settings: Path, download: int) -> None:
        model = family_in(settings, source).describe(settings, {}, {})
        if drafting:
            check_fit(drafting.model, drafting.source.name, model.text)
        size = bundle_size(model, precision, target)
        size += adapter_size(lora, model, precision, target) if lora else 0
        if same_disk(settings, destination):
            require_space(destination, size + download, "The download with its bundle")
        require_space(destination, size, "The bundle")

    require_vacant(destination)  # before a download, and again under the lock
    drafting = None if drafter is None else find_drafter(drafter)
    lora = None if adapter is None else find_adapter(adapter)
    checkpoint = read_checkpoint(*locate(source, require_room), template=template)
    tensors = checkpoint.tensors
    if precision.startswith("q4") and isinstance(tensors, Decoded) and tensors.is_nvfp4:
        logging.getLogger("gemkiln").warning("Warning: %s. Prefer --precision q8.", ROUNDS_TWICE)
    return write_bundle(checkpoint, destination, precision, on_progress, drafting, target, lora)


def write_bundle(
    checkpoint: Checkpoint,
    destination: Path,
    precision: Precision,
    on_progress: OnProgress | None = None,
    drafter: DrafterCheckpoint | None = None,
    target: Target = "cpu",
    adapter: Adapter | None = None,
) -> Manifest:
    destination = destination.resolve()
    plan = plan_bundle(checkpoint, precision, target)
    plans: list[Plan] = [plan]
    if drafter:
        plans.append(
            plan_drafter(drafter, checkpoint.model.text, precision, plan.embedding, target)
        )
    if adapter:
        written_in = unfinished_export(destination)
        adapted = plan_adapter(adapter, checkpoint.model, target, plan.documents, written_in)
        adapted.warn(checkpoint.source)
        plans.append(adapted)
    with staged(destination, sum(part.size for part in plans)) as folder:
        write_files(plans, folder, on_progress)
        manifest = plan.write_manifest(folder)
        if drafter:
            manifest = with_drafter(manifest, drafter, folder)
        if adapter:
            manifest = adapted.added_to(manifest, folder)
        save_manifest(manifest, folder)
    mark_checked(destination, manifest)
    return manifest
