"""Gives a finished bundle a LoRA adapter, or another one, and leaves its base as it is."""

import logging
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.manifest import ADAPTED_GRAPHS, ADAPTER_FILES, Manifest, Precision, Target
from gemkiln.bundle.model import Model
from gemkiln.store.integrity import mark_checked
from gemkiln.store.opening import open_bundle
from gemkiln_export.adapters.checkpoint import Adapter, read_adapter
from gemkiln_export.adapters.locate import locate_adapter
from gemkiln_export.adapters.plan import AdapterPlan, plan_adapter
from gemkiln_export.disk import amending, require_space, staged
from gemkiln_export.generated.checkpoint import generated_checkpoint
from gemkiln_export.plan import (
    OnProgress,
    plan_bundle,
    replace_manifest,
    save_manifest,
    swap_in,
    write_files,
)


def find_adapter(source: str) -> Adapter:
    return read_adapter(*locate_adapter(source))


def adapter_size(adapter: Adapter, model: Model, precision: Precision, target: Target) -> int:
    """What it adds to a bundle that is not written yet. Raises if it does not fit the model."""
    graphs = plan_bundle(generated_checkpoint(model), precision, target).documents
    return plan_adapter(adapter, model, target, graphs, Path()).size


def add_adapter(
    folder: Path,
    adapter: Adapter,
    on_progress: OnProgress | None = None,
    destination: Path | None = None,
) -> Manifest:
    """With a `destination`, the bundle stays as it is, and a new one there shares its files.

    Stopped at any point, it leaves a sound bundle: with the old adapter, none, or the new.
    """
    folder = folder.resolve()
    if destination and destination.resolve() != folder:
        return _write_sibling(folder, adapter, on_progress, destination.resolve())
    with amending(folder) as work:
        base = open_bundle(folder, with_adapter=False)
        plan = _plan(base, adapter)
        require_space(folder, plan.size, "The adapter")
        write_files([plan], work, on_progress)
        manifest = plan.added_to(base.manifest, work)
        swap_in(base.manifest, manifest, work, folder)
    mark_checked(folder, manifest)
    return manifest


def remove_adapter(folder: Path) -> Manifest:
    folder = folder.resolve()
    with amending(folder) as work:
        manifest = open_bundle(folder, with_adapter=False).manifest
        replace_manifest(manifest, work, folder)
        for name in ADAPTER_FILES:
            (folder / name).unlink(missing_ok=True)
    return manifest


def _write_sibling(
    folder: Path, adapter: Adapter, on_progress: OnProgress | None, destination: Path
) -> Manifest:
    base = open_bundle(folder, with_adapter=False)
    plan = _plan(base, adapter)
    with staged(destination, plan.size) as work:
        try:
            share_files(base, base.manifest.files, work, plan.size)
        finally:
            mark_checked(folder, base.manifest)  # a new link outdates a file's stamp
        write_files([plan], work, on_progress)
        manifest = plan.added_to(base.manifest, work)
        save_manifest(manifest, work)
    mark_checked(destination, manifest)
    return manifest


def share_files(base: Bundle, names: Iterable[str], work: Path, spare: int) -> None:
    """Hard links, so that either bundle can be removed. No file of a bundle is ever rewritten."""
    try:
        for name in names:
            os.link(base.folder / name, work / name)
    except OSError as error:
        logging.getLogger("gemkiln").warning(
            "Warning: copying the files of %s, since they cannot be linked to (%s).",
            *(base.folder, error.strerror),
        )
        require_space(work, base.manifest.size + spare, "A copy of the bundle")
        for name in names:
            if not (work / name).exists():
                shutil.copyfile(base.folder / name, work / name)


def _plan(base: Bundle, adapter: Adapter) -> AdapterPlan:
    names = ADAPTED_GRAPHS.keys() & base.manifest.files
    graphs = {name: (base.folder / name).read_bytes() for name in names}
    plan = plan_adapter(adapter, base.model, base.manifest.target, graphs, base.folder)
    plan.warn(base.manifest.source)
    return plan
