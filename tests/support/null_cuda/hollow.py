"""A CUDA bundle of any size in seconds, for the null runtime, which reads no weight."""

from collections.abc import Iterable
from pathlib import Path
from unittest import mock

from gemkiln.bundle.manifest import Checksum, Precision
from gemkiln.bundle.model import Model
from gemkiln.store.integrity import ALWAYS_HASHED_BYTES
from gemkiln_export import add_drafter, disk, export, plan
from gemkiln_export.drafters.checkpoint import DrafterModel
from gemkiln_export.generated.checkpoint import generated_checkpoint, generated_drafter
from gemkiln_export.weights.file import Region


def hollow_bundle(folder: Path, model: Model, drafter: DrafterModel, precision: Precision) -> Path:
    """Its weights are holes. The large files open on their stamps, under this GEMKILN_HOME."""
    hashed = plan.checksums

    def leave_holes(within: Path, regions: Iterable[Region], _: object) -> None:
        for region in regions:
            with (within / region.file).open("ab") as file:
                file.truncate(region.offset + region.size)

    def checksums(within: Path, names: Iterable[str]) -> dict[str, Checksum]:
        sizes = {name: (within / name).stat().st_size for name in names}
        small = hashed(within, [name for name in sizes if sizes[name] <= ALWAYS_HASHED_BYTES])
        return {name: Checksum(size=size, sha256="") for name, size in sizes.items()} | small

    with (
        mock.patch.object(plan, "fill", leave_holes),
        mock.patch.object(plan, "checksums", checksums),
        mock.patch.object(add_drafter, "checksums", checksums),
        mock.patch.object(disk, "require_space"),
    ):
        checkpoints = generated_checkpoint(model), generated_drafter(drafter)
        export.write_bundle(checkpoints[0], folder, precision, None, checkpoints[1], "cuda")
    return folder


def with_layers(model: Model, count: int) -> Model:
    """The last layers of the text model, and no more than that of the tower."""
    text = model.text.model_copy(update={"layers": model.text.layers[-count:]})
    vision = model.vision and model.vision.model_copy(
        update={"layers": min(count, model.vision.layers)}
    )
    return model.model_copy(update={"text": text, "vision": vision})
