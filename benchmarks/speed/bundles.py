"""Writes bundles of generated weights at the published widths, in about the time the disk takes."""

import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from gemkiln.bundle import manifest as files
from gemkiln.bundle.manifest import Precision
from gemkiln.bundle.model import Denoising, Model
from gemkiln.store.integrity import mark_checked
from gemkiln_export.add_drafter import add_drafter
from gemkiln_export.generated.checkpoint import generated_checkpoint, generated_drafter
from gemkiln_export.generated.geometry import FULL_SIZE, FULL_SIZE_DRAFTER
from gemkiln_export.plan import checksums, plan_bundle, save_manifest, write_files
from gemkiln_export.weights.file import Piece, Region

# Smaller regions are norms, scales and routers, which stay each layer's own.
REUSED_FROM = 1 << 20
DISTINCT_EXPERTS = 8
# These do not depend on the precision of the layers.
COMMON_FILES = (files.EMBEDDING_FILE, files.SCREEN_FILE, files.VISION_WEIGHTS_FILE)
RELEASED_FORMAT = 2
# It brings the mean entropy to about 3.5 nats, the middle of what is reported for a first step.
DENOISING = Denoising(min_temperature=0.68, max_temperature=0.68)


def model_of(layers: int) -> Model:
    """With the last so many layers of the published model."""
    text = FULL_SIZE.text.model_copy(update={"layers": FULL_SIZE.text.layers[-layers:]})
    return FULL_SIZE.model_copy(update={"text": text, "denoising": DENOISING})


def write_bundle(folder: Path, layers: int, precision: Precision, like: Path | None = None) -> Path:
    """It links the table and the tower of a bundle `like` it."""
    plan = plan_bundle(generated_checkpoint(model_of(layers)), precision)
    folder.mkdir(parents=True)
    linked = COMMON_FILES if like else ()
    for name in linked:
        os.link(Path(like or "", name), folder / name)
    regions = tuple(r for r in _with_reused_pieces(plan.regions) if r.file not in linked)
    write_files([replace(plan, regions=regions)], folder, None)
    mark_checked(folder, plan.write_manifest(folder))
    return folder


def as_released(bundle: Path, folder: Path) -> Path:
    """The same weights as an earlier release would have exported them: without the screen."""
    manifest = files.read_manifest(bundle)
    kept = {name: file for name, file in manifest.files.items() if name != files.SCREEN_FILE}
    folder.mkdir()
    for name in kept.keys() - {files.HEAD_FILE}:
        os.link(bundle / name, folder / name)
    head = onnx.load_model(bundle / files.HEAD_FILE, load_external_data=False)
    head.graph.node[-1].input.pop()
    head.functions[0].input.pop()
    head.graph.initializer.pop()
    onnx.save_model(head, folder / files.HEAD_FILE)
    kept |= checksums(folder, [files.HEAD_FILE])
    released = manifest.model_copy(update={"format_version": RELEASED_FORMAT, "files": kept})
    save_manifest(released, folder)
    mark_checked(folder, released)  # a new link changes a file's stamp
    return folder


def with_drafter(bundle: Path, folder: Path) -> Path:
    shutil.copytree(bundle, folder, copy_function=os.link)
    mark_checked(folder, files.read_manifest(folder))
    add_drafter(folder, generated_drafter(FULL_SIZE_DRAFTER))
    return folder


def _with_reused_pieces(regions: tuple[Region, ...]) -> Iterator[Region]:
    """Packing is the slow part, so matrices of one shape share their panels, in another order.

    Every matrix has its own place in the file, so no cache of the processor's is flattered.
    """
    first: dict[object, list[Callable[[], NDArray[Any]]]] = {}
    for number, region in enumerate(regions):
        if region.size < REUSED_FROM or region.file in (files.EMBEDDING_FILE, files.SCREEN_FILE):
            yield region
            continue
        *pieces, padding = region.pieces
        shapes = tuple(source.shape for source in region.sources)
        originals = first.setdefault((region.size, shapes), list(map(cache, pieces)))
        is_experts = len(pieces) == FULL_SIZE.text.experts
        distinct = DISTINCT_EXPERTS if is_experts else len(pieces)
        rolled: list[Piece] = [
            partial(_rolled, originals[index % distinct], number + index // distinct)
            for index in range(len(pieces))
        ]
        yield replace(region, pieces=[*rolled, padding])


def _rolled(piece: Piece, panels: int) -> NDArray[Any]:
    return np.roll(piece(), panels, axis=0)
