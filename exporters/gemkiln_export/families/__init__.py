"""Each model family's config, tensor names and layer formulas."""

from pathlib import Path

from gemkiln.bundle.model import Model
from gemkiln.errors import ExportError
from gemkiln_export.checkpoint.tensors import read_json
from gemkiln_export.families.family import Family
from gemkiln_export.families.gemma.family import Gemma
from gemkiln_export.families.llama.family import Llama

FAMILIES: tuple[Family, ...] = (Gemma(), Llama())


def family_in(folder: Path, name: str) -> Family:
    """The family of the checkpoint `name`. Raises for one that cannot be exported."""
    fields = read_json(folder / "config.json")
    kind = fields.get("model_type")
    for family in FAMILIES:
        if kind in family.model_types:
            family.check_variant(fields, name)
            return family
    examples = ", ".join(example for family in FAMILIES for example in family.examples)
    raise ExportError(
        f"{name} is a model of type {kind!r}, which gemkiln does not export. "
        f"Use {examples} or a fine-tune of one."
    )


def family_of(model: Model) -> Family:
    return next(family for family in FAMILIES if model.architecture in family.architectures)
