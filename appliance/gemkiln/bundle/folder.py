"""A bundle on disk, opened and checked."""

from dataclasses import dataclass
from pathlib import Path

from gemkiln.bundle.blocks import BlockModel
from gemkiln.bundle.contract import Element
from gemkiln.bundle.manifest import EMBEDDING_FILE, Manifest
from gemkiln.bundle.model import Model


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest
    model: Model
    # Its drafter, if that guesses blocks.
    blocks: BlockModel | None = None

    @property
    def embedding_element(self) -> Element:
        """Its file holds the table alone, so the size gives the type."""
        weights = self.model.text.vocabulary * self.model.text.width
        wide = self.manifest.files[EMBEDDING_FILE].size >= 4 * weights
        return Element.FLOAT if wide else Element.BFLOAT16
