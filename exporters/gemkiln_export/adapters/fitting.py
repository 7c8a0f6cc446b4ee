"""Matches an adapter's updates to a model's weights, and to the kinds of row that they are for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gemkiln.bundle.contract import RowKind
from gemkiln.bundle.model import Model
from gemkiln.errors import ExportError
from gemkiln_export.adapters.checkpoint import Adapter, Update
from gemkiln_export.checkpoint.inventory import Tensor
from gemkiln_export.checkpoint.names import Names
from gemkiln_export.families import family_of
from gemkiln_export.generated.checkpoint import generated_checkpoint
from gemkiln_export.plan import plan_bundle
from gemkiln_export.weights.quantize import Floats

Kinds = tuple[RowKind, ...]
EVERY_ROW, ENCODER, DECODER = tuple(RowKind), (RowKind.TEXT, RowKind.IMAGE), (RowKind.CANVAS,)
# What a checkpoint, PEFT or a bundle's graph puts after a weight's own name.
ENDINGS = re.compile(r"(\.linear)?(\.weight)?(\.packed|\.codes|\.weights)?$")


@dataclass(frozen=True)
class AdaptedWeight:
    """A matrix or a stack of them, with an update for the encoder, the decoder, both or neither."""

    shape: tuple[int, ...]
    updates: dict[Kinds, Update]


@dataclass(frozen=True)
class Factors:
    """The updates of weights that stand one above another, as one A and one B.

    Each update has its own run of ranks, and a row's scales are zero outside those of its kind.
    """

    weights: Sequence[AdaptedWeight]

    @property
    def rank(self) -> int:
        return sum(update.rank for _, update in self._updates)

    @property
    def outputs(self) -> int:
        return sum(weight.shape[-2] for weight in self.weights)

    @property
    def inputs(self) -> int:
        return self.weights[0].shape[-1]

    @property
    def sources(self) -> list[Tensor]:
        return [tensor for _, update in self._updates for tensor in (update.a, update.b)]

    @property
    def scales(self) -> Floats:
        """[kind of row, rank]"""
        table = [
            [u.scale * (kind in kinds) for kinds, u in self._updates for _ in range(u.rank)]
            for kind in RowKind
        ]
        return np.array(table, np.float32)

    def a(self, expert: int = 0) -> Floats:
        return np.concatenate([update.factors(expert)[0] for _, update in self._updates])

    def b(self, expert: int = 0) -> Floats:
        joined, row, column = np.zeros((self.outputs, self.rank), np.float32), 0, 0
        for weight in self.weights:
            rows = joined[row : (row := row + weight.shape[-2])]
            for update in weight.updates.values():
                rows[:, column : (column := column + update.rank)] = update.factors(expert)[1]
        return joined

    @property
    def _updates(self) -> list[tuple[Kinds, Update]]:
        return [entry for weight in self.weights for entry in weight.updates.items()]


def common_name(names: Names, name: str) -> tuple[str, Kinds] | None:
    """A name that the encoder's and the decoder's copies of a weight share, however the model was
    saved, and the rows that pass through this copy. None for a name outside the model.
    """
    shared = names.encoder == names.text
    for prefix, part, kinds in (
        (names.tower, "vision.tower", EVERY_ROW),
        (names.projector, "vision.projector", EVERY_ROW),
        (names.encoder, "text", EVERY_ROW if shared else ENCODER),
        (names.text, "text", DECODER),
    ):
        if prefix and name.startswith(f"{prefix}."):
            return part + ENDINGS.sub("", name.removeprefix(prefix)), kinds
    return None


def fit(adapter: Adapter, model: Model) -> dict[str, AdaptedWeight]:
    """Every matrix of the model by its common name. Raises if an update has no place among them."""
    if not family_of(model).takes_adapters:
        raise ExportError(
            f"gemkiln takes no adapter for a {model.architecture} model. Merge it into "
            "its base with PEFT's merge_and_unload, and export that."
        )
    weights = {name: AdaptedWeight(shape, {}) for name, shape in _shapes(model).items()}
    names = family_of(model).names(model, [update.target for update in adapter.updates])
    for update in adapter.updates:
        name, kinds = common_name(names, update.target) or ("", EVERY_ROW)
        if name.startswith("vision.") and not model.vision:
            continue  # a bundle that reads only text never runs the tower
        if not name and not update.target.startswith("model."):
            raise ExportError(
                f"The adapter {adapter.source.name} adapts {update.target}, so PEFT was given only "
                "a part of the model. Give PEFT the whole, and choose parts with target_modules."
            )
        if name not in weights:
            raise _misfit(adapter, f"adapts {update.target}, and this model has no such matrix")
        *stack, outputs, inputs = weights[name].shape
        ranks = update.rank * (stack[0] if stack else 1)
        for tensor, due in ((update.a, (ranks, inputs)), (update.b, (outputs, ranks))):
            if tensor.shape != due:
                raise _misfit(
                    adapter,
                    f"has {tensor.name} in the shape {list(tensor.shape)}, where this model and "
                    f"a rank of {update.rank} imply {list(due)}",
                )
        # B starts at zero, and stays there in a part that training never reached.
        if any(update.b.read(rows).any() for rows in update.b.slices()):
            weights[name].updates[kinds] = update
    return weights


def _shapes(model: Model) -> dict[str, tuple[int, ...]]:
    regions = plan_bundle(generated_checkpoint(model), "full").regions
    names = family_of(model).names(model, ())
    return {
        found[0]: tensor.shape
        for region in regions
        for tensor in region.sources
        if len(tensor.shape) > 1 and (found := common_name(names, tensor.name))
    }


def _misfit(adapter: Adapter, fault: str) -> ExportError:
    base = f", which it names as {adapter.base}" if adapter.base else ""
    return ExportError(
        f"The adapter {adapter.source.name} {fault}. Use the model that it was trained on{base}."
    )
