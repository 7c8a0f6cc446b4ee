"""Finds a bundle by its name or path, and checks its files."""

from pathlib import Path

from gemkiln.bundle.blocks import BlockModel
from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.manifest import DRAFTER_MODEL_FILE, MODEL_FILE, Target, read_manifest
from gemkiln.bundle.model import Model
from gemkiln.errors import BundleError
from gemkiln.store.integrity import check_files
from gemkiln.store.names import STARTER, find_model
from gemkiln.store.starter import starter_bundle


def open_bundle(
    model: str | Path,
    *,
    trust_stamps: bool = True,
    with_drafter: bool = True,
    with_adapter: bool = True,
    starter_target: Target = "cpu",
) -> Bundle:
    try:
        folder = starter_bundle(starter_target) if model == STARTER else find_model(model)
        manifest = read_manifest(folder)
        manifest = manifest if with_drafter else manifest.without_drafter()
        manifest = manifest if with_adapter else manifest.without_adapter()
        check_files(folder, manifest, trust_stamps=trust_stamps)
        description = Model.model_validate_json((folder / MODEL_FILE).read_bytes())
        blocks = None
        if manifest.drafter and manifest.drafter.drafts_blocks:
            blocks = BlockModel.model_validate_json((folder / DRAFTER_MODEL_FILE).read_bytes())
    except OSError as error:
        raise BundleError(
            f"Cannot read {error.filename or model}: {error.strerror}. "
            "Check the path, the disk and the permissions."
        ) from error
    return Bundle(folder.resolve(), manifest, description, blocks)
