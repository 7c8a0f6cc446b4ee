"""The family seam: all that the rest of the exporter knows of an architecture."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import onnx_ir as ir
from tokenizers import Tokenizer

from gemkiln.bundle.manifest import Precision, Target
from gemkiln.bundle.model import Architecture, Model
from gemkiln_export.checkpoint.inventory import Inventory
from gemkiln_export.checkpoint.names import Names
from gemkiln_export.weights.file import WeightFile


@dataclass(frozen=True)
class Lowering:
    """What one graph is built from: the checkpoint's tensors, and the file for its weights."""

    model: Model
    precision: Precision
    target: Target
    inventory: Inventory
    file: WeightFile


class Family(ABC):
    # As config.json and the manifest name them.
    model_types: ClassVar[tuple[str, ...]]
    architectures: ClassVar[tuple[Architecture, ...]]
    # Published checkpoints, for errors to suggest.
    examples: ClassVar[tuple[str, ...]]
    takes_adapters: ClassVar[bool] = True

    @abstractmethod
    def check_variant(self, fields: Mapping[str, Any], name: str) -> None:
        """Refuses a member of the family that is not implemented, from config.json's fields."""

    @abstractmethod
    def describe(self, folder: Path, markers: Mapping[str, int], names: Mapping[str, str]) -> Model:
        """`markers` are the tokenizer's special tokens, and `names` those that a template uses."""

    def with_chat(self, model: Model, tokenizer: Tokenizer, template: str, name: str) -> Model:
        """With what its tokenizer and template tell. Refuses a chat format that gemkiln lacks."""
        return model

    @abstractmethod
    def names(self, model: Model, stored: Collection[str]) -> Names:
        """Where a checkpoint with these tensors keeps its weights."""

    @abstractmethod
    def build_backbone(self, lowering: Lowering, embedding: ir.ExternalTensor) -> bytes: ...

    def build_vision(self, lowering: Lowering) -> bytes:
        """Only for a family whose models may have a `vision`."""
        raise NotImplementedError

    def template_warning(self, model: Model, prompt: str) -> str | None:
        """Given a prompt that the checkpoint's own template rendered, what looks wrong with it."""
        return None
