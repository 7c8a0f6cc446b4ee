"""A drafter's checkpoint, and whether it fits a target."""

from dataclasses import dataclass
from pathlib import Path

from gemkiln.bundle.manifest import Source
from gemkiln.bundle.model import Assistant, TextModel
from gemkiln.errors import ExportError
from gemkiln_export.checkpoint.folder import check_layout, local_tensors, reading
from gemkiln_export.checkpoint.tensors import Tensors
from gemkiln_export.drafters.assistant.config import check_assistant, describe_assistant


@dataclass(frozen=True)
class DrafterCheckpoint:
    source: Source
    model: Assistant
    tensors: Tensors


def read_drafter(folder: Path, source: Source) -> DrafterCheckpoint:
    with reading(folder):
        check_layout(folder, source.name, check_assistant)
        return DrafterCheckpoint(source, describe_assistant(folder), local_tensors(folder))


def check_fit(drafter: Assistant, name: str, target: TextModel) -> None:
    def require(what: str, its: object, due: object) -> None:
        if its != due:
            raise ExportError(
                f"The drafter {name} is made for a target whose {what} is {its}, and this "
                f"model's is {due}. Use the assistant that was published for this model."
            )

    require("width", drafter.target_width, target.width)
    require("vocabulary", drafter.vocabulary, target.vocabulary)
    for layer in drafter.layers:
        if layer.kind not in target.kinds:
            require("mix of layers", " and ".join(drafter.kinds), " and ".join(target.kinds))
        shared = target.layers[target.last_layer(layer.kind)]
        require(f"head size in {layer.kind} layers", layer.head_size, shared.head_size)
        require(f"number of key heads in {layer.kind} layers", layer.kv_heads, shared.kv_heads)
