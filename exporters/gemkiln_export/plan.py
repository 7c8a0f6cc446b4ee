"""Plans a bundle from a checkpoint's names and shapes, and writes all of it but the weights."""

import hashlib
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemkiln.bundle import manifest as files
from gemkiln.bundle.manifest import FORMAT_VERSION, Checksum, Manifest, Precision, Source
from gemkiln.bundle.model import Model
from gemkiln_export.checkpoint.folder import Checkpoint
from gemkiln_export.checkpoint.inventory import EMBEDDING, Inventory, Tensor, check_equal
from gemkiln_export.generated.checkpoint import generated_checkpoint
from gemkiln_export.graphs.backbone import build_backbone
from gemkiln_export.graphs.components import add_table, as_stored
from gemkiln_export.graphs.head import build_head
from gemkiln_export.graphs.vision import build_vision
from gemkiln_export.weights.file import Region, WeightFile
from gemkiln_export.weights.packing import Format


@dataclass(frozen=True)
class Plan:
    source: Source
    precision: Precision
    documents: dict[str, bytes]
    regions: tuple[Region, ...]

    @property
    def size(self) -> int:
        return sum(map(len, self.documents.values())) + sum(r.size for r in self.regions)

    def write_documents(self, folder: Path) -> int:
        return sum((folder / name).write_bytes(data) for name, data in self.documents.items())

    def write_manifest(self, folder: Path) -> Manifest:
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            exporter_version=version("gemkiln"),
            architecture="diffusion_gemma",
            source=self.source,
            target="cpu",
            precision=self.precision,
            files={name: _checksum(folder / name) for name in files.REQUIRED_FILES},
        )
        (folder / files.MANIFEST_FILE).write_text(manifest.model_dump_json(indent=1), "utf-8")
        return manifest


def plan_bundle(checkpoint: Checkpoint, precision: Precision) -> Plan:
    """Finds every fault in names and shapes, and the exact size, without reading a weight."""
    model, text = checkpoint.model, checkpoint.model.text
    inventory = Inventory(checkpoint.tensors)
    shared, backbone, vision = weights = tuple(map(WeightFile, files.WEIGHT_FILES))
    table = inventory.take(EMBEDDING, text.vocabulary, text.width)
    embedding = add_table(shared, table, as_stored(table) if precision == "full" else Format.BF16)
    documents = {
        files.MODEL_FILE: model.model_dump_json(indent=1).encode(),
        files.TOKENIZER_FILE: checkpoint.tokenizer,
        files.TEMPLATE_FILE: checkpoint.template.encode(),
        files.BACKBONE_FILE: build_backbone(text, precision, inventory, backbone, embedding),
        files.HEAD_FILE: build_head(text, precision, embedding),
        files.VISION_FILE: build_vision(model, precision, inventory, vision),
    }
    inventory.check_nothing_is_left()
    # Comparing a tied copy is work on weights like any other, which writes nothing.
    checks = [Region(shared.name, 0, 0, [partial(_compare, *p)], p) for p in inventory.copies()]
    regions = (*checks, *(region for file in weights for region in file.regions))
    return Plan(checkpoint.source, precision, documents, regions)


def bundle_size(model: Model, precision: Precision) -> int:
    """From the geometry alone, for a bf16 checkpoint, and without its tokenizer."""
    return plan_bundle(generated_checkpoint(model), precision).size


def _compare(original: Tensor, copy: Tensor) -> NDArray[Any]:
    check_equal(original, copy)
    return np.empty(0)


def _checksum(path: Path) -> Checksum:
    with path.open("rb") as file:
        return Checksum(sha256=hashlib.file_digest(file, "sha256").hexdigest(), size=file.tell())
