"""Plans a bundle from a checkpoint's names and shapes, and then writes it."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from gemkiln.bundle import manifest as files
from gemkiln.bundle.integrity import mark_checked
from gemkiln.bundle.manifest import FORMAT_VERSION, Checksum, Manifest, Precision
from gemkiln_export.checkpoint.config import describe
from gemkiln_export.checkpoint.folder import Checkpoint, read_checkpoint
from gemkiln_export.checkpoint.inventory import EMBEDDING, Inventory
from gemkiln_export.checkpoint.locate import locate
from gemkiln_export.disk import require_space, require_vacant, same_disk, staged
from gemkiln_export.generated.checkpoint import generated_checkpoint
from gemkiln_export.graphs.backbone import build_backbone
from gemkiln_export.graphs.components import add_table, as_stored
from gemkiln_export.graphs.head import build_head
from gemkiln_export.graphs.vision import build_vision
from gemkiln_export.weights.file import WeightFile
from gemkiln_export.weights.packing import Format

# Called with the bytes written and the bundle's size.
OnProgress = Callable[[int, int], None]


@dataclass(frozen=True)
class Plan:
    documents: dict[str, bytes]
    weights: tuple[WeightFile, ...]

    @property
    def size(self) -> int:
        return sum(map(len, self.documents.values())) + sum(file.size for file in self.weights)


def export(
    source: str, destination: Path, precision: Precision, on_progress: OnProgress | None = None
) -> Manifest:
    def require_room(settings: Path, download: int) -> None:
        # A plan needs only shapes, which the config alone decides.
        size = plan_bundle(generated_checkpoint(describe(settings, {}, {})), precision).size
        if same_disk(settings, destination):
            require_space(destination, size + download, "The download with its bundle")
        require_space(destination, size, "The bundle")

    require_vacant(destination)  # before a download, and again under the lock
    checkpoint = read_checkpoint(*locate(source, require_room))
    return write_bundle(checkpoint, destination, precision, on_progress)


def plan_bundle(checkpoint: Checkpoint, precision: Precision) -> Plan:
    """Finds every fault in names and shapes, and the exact size, before a weight is written."""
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
    return Plan(documents, weights)


def write_bundle(
    checkpoint: Checkpoint,
    destination: Path,
    precision: Precision,
    on_progress: OnProgress | None = None,
) -> Manifest:
    destination = destination.resolve()
    plan = plan_bundle(checkpoint, precision)
    written = 0

    def write(path: Path, content: Iterable[bytes | memoryview]) -> Checksum:
        nonlocal written
        digest = hashlib.sha256()
        with path.open("wb") as file:
            for piece in content:
                digest.update(piece)
                written += file.write(piece)
                if on_progress:
                    on_progress(written, plan.size)
            return Checksum(size=file.tell(), sha256=digest.hexdigest())

    with staged(destination, plan.size) as folder:
        checksums = {name: write(folder / name, [data]) for name, data in plan.documents.items()}
        checksums |= {file.name: write(folder / file.name, file.content()) for file in plan.weights}
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            exporter_version=version("gemkiln"),
            architecture="diffusion_gemma",
            source=checkpoint.source,
            target="cpu",
            precision=precision,
            files=checksums,
        )
        (folder / files.MANIFEST_FILE).write_text(manifest.model_dump_json(indent=1), "utf-8")
    mark_checked(destination, manifest)
    return manifest
