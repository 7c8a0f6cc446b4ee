"""Plans a bundle from a checkpoint's names and shapes, and writes its files."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from gemkiln.bundle import manifest as files
from gemkiln.bundle.contract import Element
from gemkiln.bundle.manifest import FORMAT_VERSION, Checksum, Manifest, Precision, Target
from gemkiln.bundle.model import Assistant, Model, TextModel
from gemkiln.bundle.readme import README_FILE, readme
from gemkiln_export.checkpoint.folder import Checkpoint
from gemkiln_export.checkpoint.inventory import Inventory, Tensor, check_equal
from gemkiln_export.checkpoint.names import HEAD, Names
from gemkiln_export.disk import flush
from gemkiln_export.drafters.assistant.graph import build_assistant
from gemkiln_export.drafters.blocks.graphs import build_blocks
from gemkiln_export.drafters.checkpoint import DrafterCheckpoint, check_fit
from gemkiln_export.families import family_of
from gemkiln_export.families.family import Lowering
from gemkiln_export.generated.checkpoint import generated_checkpoint
from gemkiln_export.graphs.components import add_table, as_stored
from gemkiln_export.graphs.head import (
    add_screen,
    build_cuda_head,
    build_cuda_next_token,
    build_head,
)
from gemkiln_export.weights.file import Region, WeightFile, fill
from gemkiln_export.weights.packing import Format

# Called with the bytes that are done, and their total.
OnProgress = Callable[[int, int], None]


@dataclass(frozen=True)
class Plan:
    """Some files of a bundle: documents that are ready, and weights that are still to compute."""

    documents: dict[str, bytes]
    regions: tuple[Region, ...]

    @property
    def size(self) -> int:
        return sum(map(len, self.documents.values())) + sum(r.size for r in self.regions)

    def write_documents(self, folder: Path) -> int:
        return sum((folder / name).write_bytes(data) for name, data in self.documents.items())


@dataclass(frozen=True)
class BundlePlan(Plan):
    checkpoint: Checkpoint
    precision: Precision
    target: Target
    embedding: Element

    def write_manifest(self, folder: Path) -> Manifest:
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            exporter_version=version("gemkiln"),
            architecture=self.checkpoint.model.architecture,
            source=self.checkpoint.source,
            target=self.target,
            precision=self.precision,
            has_vision=self.checkpoint.model.vision is not None,
            files=checksums(
                folder, [*self.documents, *dict.fromkeys(r.file for r in self.regions)]
            ),
        )
        save_manifest(manifest, folder)
        return manifest


def plan_bundle(checkpoint: Checkpoint, precision: Precision, target: Target = "cpu") -> BundlePlan:
    """Finds every fault in names and shapes, and the exact size, without reading a weight."""
    model, text = checkpoint.model, checkpoint.model.text
    family = family_of(model)
    inventory = Inventory(checkpoint.tensors, family.names(model, checkpoint.tensors.names()))
    shared, backbone = WeightFile(files.EMBEDDING_FILE), WeightFile(files.BACKBONE_WEIGHTS_FILE)
    vision, lowering = (
        WeightFile(files.VISION_WEIGHTS_FILE),
        partial(Lowering, model, precision, target, inventory),
    )
    table = inventory.take(inventory.names.embedding, text.vocabulary, text.width)
    exact = precision == "full" and target == "cpu"
    head = table if text.tied_head else inventory.take(HEAD, *table.shape)
    form = as_stored(table, head) if exact else Format.BF16
    embedding = add_table(shared, table, form)
    documents = {
        README_FILE: readme(model, precision, target),
        files.MODEL_FILE: model.model_dump_json(indent=1).encode(),
        files.TOKENIZER_FILE: checkpoint.tokenizer,
        files.TEMPLATE_FILE: checkpoint.template.encode(),
        files.BACKBONE_FILE: family.build_backbone(lowering(backbone), embedding),
    }
    if model.vision:
        documents[files.VISION_FILE] = family.build_vision(lowering(vision))
    screen, untied = WeightFile(files.SCREEN_FILE), WeightFile(files.HEAD_TABLE_FILE)
    if target == "cpu":
        packed = None if exact else add_screen(screen, head)
        scoring = embedding if text.tied_head else add_table(untied, head, form)
        documents[files.HEAD_FILE] = build_head(text, precision, scoring, packed)
    else:
        documents[files.HEAD_FILE] = build_cuda_head(text, precision)
        documents[files.NEXT_TOKEN_FILE] = build_cuda_next_token(text, precision, head, backbone)
    regions = _regions(inventory, shared, untied, screen, backbone, vision)
    return BundlePlan(documents, regions, checkpoint, precision, target, Element(embedding.dtype))


def plan_drafter(
    drafter: DrafterCheckpoint,
    text: TextModel,
    precision: Precision,
    embedding: Element,
    target: Target = "cpu",
) -> Plan:
    """`text` is the model to draft for, and `embedding` the type of its table, which is shared."""
    check_fit(drafter.model, drafter.source.name, text)
    model = drafter.model
    names = Names("model", "model", tied_head=isinstance(model, Assistant) and model.tied_head)
    inventory, weights = Inventory(drafter.tensors, names), WeightFile(files.DRAFTER_WEIGHTS_FILE)
    shape, dtype = (text.vocabulary, text.width), ir.DataType(embedding).numpy()
    table = WeightFile(files.EMBEDDING_FILE).add("target_embedding", dtype, shape, [], [])
    given = text, precision, target, inventory, weights, table
    documents = {files.DRAFTER_MODEL_FILE: model.model_dump_json(indent=1).encode()}
    if isinstance(model, Assistant):
        documents[files.DRAFTER_GRAPH_FILE] = build_assistant(model, *given)
    else:
        documents |= build_blocks(model, *given)
    return Plan(documents, _regions(inventory, weights))


def bundle_size(model: Model, precision: Precision, target: Target = "cpu") -> int:
    """From the geometry alone, for a bf16 checkpoint, and without its tokenizer."""
    return plan_bundle(generated_checkpoint(model), precision, target).size


def write_files(plans: Sequence[Plan], folder: Path, on_progress: OnProgress | None) -> None:
    written, total = 0, sum(plan.size for plan in plans)

    def advance(size: int) -> None:
        nonlocal written
        written += size
        if on_progress:
            on_progress(written, total)

    for plan in plans:
        advance(plan.write_documents(folder))
        fill(folder, plan.regions, advance)


def checksums(folder: Path, names: Iterable[str]) -> dict[str, Checksum]:
    return {name: _checksum(folder / name) for name in names}


def save_manifest(manifest: Manifest, folder: Path) -> Path:
    (folder / files.MANIFEST_FILE).write_text(manifest.model_dump_json(indent=1), "utf-8")
    return folder / files.MANIFEST_FILE


def swap_in(
    bare: Manifest, manifest: Manifest, work: Path, folder: Path, old: Iterable[str] = ()
) -> None:
    """Moves the files that `manifest` adds to `bare` from `work` into the bundle, and deletes the
    `old` ones. Meanwhile the bundle has the `bare` manifest, so a stop leaves it sound.
    """
    flush(*work.iterdir())
    replace_manifest(bare, work, folder)
    for name in old:
        (folder / name).unlink(missing_ok=True)
    for name in manifest.files.keys() - bare.files.keys():
        (work / name).replace(folder / name)
    replace_manifest(manifest, work, folder)


def replace_manifest(manifest: Manifest, work: Path, folder: Path) -> None:
    """In one step, from the folder `work` on the same disk."""
    written = save_manifest(manifest, work)
    flush(written, folder)
    written.replace(folder / files.MANIFEST_FILE)
    flush(folder)


def _compare(original: Tensor, copy: Tensor) -> NDArray[Any]:
    check_equal(original, copy)
    return np.empty(0)


def _regions(inventory: Inventory, *weights: WeightFile) -> tuple[Region, ...]:
    inventory.check_nothing_is_left()
    # Comparing a tied copy is work on weights like any other, which writes nothing.
    checks = [Region(weights[0].name, 0, 0, [partial(_compare, *p)], p) for p in inventory.copies()]
    return (*checks, *(region for file in weights for region in file.regions))


def _checksum(path: Path) -> Checksum:
    with path.open("rb") as file:
        return Checksum(sha256=hashlib.file_digest(file, "sha256").hexdigest(), size=file.tell())
