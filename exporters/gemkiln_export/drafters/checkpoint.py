"""A drafter's checkpoint of any kind, and whether it fits a target."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gemkiln.bundle.blocks import BlockModel
from gemkiln.bundle.manifest import DrafterEntry, Source
from gemkiln.bundle.model import Assistant, TextModel
from gemkiln.errors import ExportError
from gemkiln_export.checkpoint.folder import check_layout, local_tensors, reading
from gemkiln_export.checkpoint.tensors import Tensors, read_json
from gemkiln_export.drafters.assistant.config import describe_assistant
from gemkiln_export.drafters.blocks.config import describe_blocks, layout_of
from gemkiln_export.families.gemma.config import ASSISTANT

DrafterModel = Assistant | BlockModel
# A property of the target, the value that a drafter is made for, and the target's own.
Expectation = tuple[str, object, object]


@dataclass(frozen=True)
class DrafterCheckpoint:
    source: Source
    model: DrafterModel
    tensors: Tensors

    @property
    def entry(self) -> DrafterEntry:
        if isinstance(self.model, Assistant):
            return DrafterEntry(architecture="gemma4_assistant", source=self.source)
        is_dspark = self.model.markov or self.model.confidence
        return DrafterEntry(architecture="dspark" if is_dspark else "dflash", source=self.source)


def check_drafter(folder: Path, name: str) -> None:
    config = read_json(folder / "config.json")
    if not layout_of(config, name) and (kind := config.get("model_type")) != ASSISTANT:
        raise ExportError(
            f"{name} is a model of type {kind!r}, and a drafter must be a {ASSISTANT!r}, a DFlash "
            "or a DSpark. Use one that was made for this model, such as "
            "google/gemma-4-26B-A4B-it-assistant for Gemma 4 26B."
        )


def describe_drafter(folder: Path, name: str) -> DrafterModel:
    check_layout(folder, name, check_drafter)
    is_block = layout_of(read_json(folder / "config.json"), name)
    return describe_blocks(folder, name) if is_block else describe_assistant(folder)


def read_drafter(folder: Path, source: Source) -> DrafterCheckpoint:
    with reading(folder):
        model = describe_drafter(folder, source.name)
        return DrafterCheckpoint(source, model, local_tensors(folder))


def check_fit(drafter: DrafterModel, name: str, target: TextModel) -> None:
    for what, its, due in _expectations(drafter, target):
        if its != due:
            raise ExportError(
                f"The drafter {name} is made for a target whose {what} is {its}, and this "
                f"model's is {due}. Use a drafter that was made for this model."
            )
    last = target.depth - 1
    for tap in drafter.taps if isinstance(drafter, BlockModel) else ():
        # Trainers disagree on whether the last layer's output is taken before the final norm.
        if not -1 <= tap < last:
            raise ExportError(
                f"The drafter {name} reads the output of layer {tap}, counted from 0, and this "
                f"model offers those up to {last - 1}. Use a drafter that was made for this "
                "model, and does not read its last layer."
            )


def _expectations(drafter: DrafterModel, target: TextModel) -> Iterator[Expectation]:
    width = drafter.target_width if isinstance(drafter, Assistant) else drafter.width
    yield "width", width, target.width
    yield "vocabulary", drafter.vocabulary, target.vocabulary
    if isinstance(drafter, BlockModel):
        yield "number of layers", drafter.target_layers or target.depth, target.depth
        return
    for layer in drafter.layers:
        if layer.kind not in target.kinds:
            yield "mix of layers", " and ".join(drafter.kinds), " and ".join(target.kinds)
        shared = target.layers[target.last_layer(layer.kind)]
        yield f"head size in {layer.kind} layers", layer.head_size, shared.head_size
        yield f"number of key heads in {layer.kind} layers", layer.kv_heads, shared.kv_heads
