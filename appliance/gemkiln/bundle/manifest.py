"""The manifest, and the names of a bundle's files."""

import json
from pathlib import Path
from typing import Annotated, Literal

from pydantic import StringConstraints, ValidationError

from gemkiln.bundle.model import Architecture, Record
from gemkiln.errors import BundleError

Precision = Literal["q4", "q4-small", "q8", "full"]
Target = Literal["cpu", "cuda"]

# It only keeps an older gemkiln from misreading a bundle. What a bundle holds is told by its files
# and its graphs' inputs, since a new drafter raises the version of an older bundle too.
FORMAT_VERSION = 4

MANIFEST_FILE = "manifest.json"
MODEL_FILE = "model.json"
TOKENIZER_FILE = "tokenizer.json"
TEMPLATE_FILE = "chat_template.jinja"
BACKBONE_FILE = "backbone.onnx"
HEAD_FILE = "head.onnx"
VISION_FILE = "vision.onnx"
NEXT_TOKEN_FILE = "next_token.onnx"
EMBEDDING_FILE = "embedding.weights"
# The embedding table again, packed in 4 bits, with which the CPU's heads find the likely tokens.
SCREEN_FILE = "screen.weights"
# On the CPU, the table of a head that is not tied to the embedding. The screen is then of this.
HEAD_TABLE_FILE = "head.weights"
BACKBONE_WEIGHTS_FILE, VISION_WEIGHTS_FILE = "backbone.weights", "vision.weights"
REQUIRED_FILES = (
    *(MODEL_FILE, TOKENIZER_FILE, TEMPLATE_FILE),
    *(BACKBONE_FILE, HEAD_FILE, EMBEDDING_FILE, BACKBONE_WEIGHTS_FILE),
)
VISION_FILES = (VISION_FILE, VISION_WEIGHTS_FILE)
DRAFTER_FILES = DRAFTER_MODEL_FILE, DRAFTER_GRAPH_FILE, DRAFTER_WEIGHTS_FILE = (
    "drafter.json",
    "drafter.onnx",
    "drafter.weights",
)
# A block drafter has these graphs in place of drafter.onnx. A plain DFlash needs no head.
BLOCK_GRAPH_FILES = BLOCK_CONTEXT_FILE, BLOCK_GRAPH_FILE, BLOCK_HEAD_FILE = (
    "drafter_context.onnx",
    "drafter_block.onnx",
    "drafter_head.onnx",
)
ANY_DRAFTER_FILES = (*DRAFTER_FILES, *BLOCK_GRAPH_FILES)
# An adapter has its own graphs. They read the base's weights too, and run in place of the base's.
ADAPTED_GRAPHS = {BACKBONE_FILE: "adapted_backbone.onnx", VISION_FILE: "adapted_vision.onnx"}
ADAPTER_WEIGHTS_FILE = "adapter.weights"
ADAPTER_FILES = (ADAPTER_WEIGHTS_FILE, *ADAPTED_GRAPHS.values())

FileName = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$")]


# The name of a source whose weights are made up.
GENERATED = "generated weights"


class Source(Record):
    name: str
    revision: str | None = None


class Checksum(Record):
    size: int
    sha256: str


class DrafterEntry(Record):
    architecture: Literal["gemma4_assistant", "dflash", "dspark"]
    source: Source

    @property
    def drafts_blocks(self) -> bool:
        return self.architecture != "gemma4_assistant"

    @property
    def required_files(self) -> tuple[str, ...]:
        if not self.drafts_blocks:
            return DRAFTER_FILES
        return DRAFTER_MODEL_FILE, BLOCK_CONTEXT_FILE, BLOCK_GRAPH_FILE, DRAFTER_WEIGHTS_FILE


class AdapterEntry(Record):
    source: Source
    adapts_experts: bool


class Manifest(Record):
    format_version: int
    exporter_version: str
    architecture: Architecture
    source: Source
    target: Target
    precision: Precision
    has_vision: bool = True
    drafter: DrafterEntry | None = None
    adapter: AdapterEntry | None = None
    files: dict[FileName, Checksum]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    @property
    def required_files(self) -> tuple[str, ...]:
        return (
            *REQUIRED_FILES,
            *(VISION_FILES if self.has_vision else ()),
            *((NEXT_TOKEN_FILE,) if self.target == "cuda" else ()),
            *(self.drafter.required_files if self.drafter else ()),
            *(self._adapter_files if self.adapter else ()),
        )

    @property
    def _adapter_files(self) -> tuple[str, ...]:
        return ADAPTER_FILES if self.has_vision else ADAPTER_FILES[:-1]

    def graph_file(self, name: str) -> str:
        """The file that runs as the graph `name`."""
        return ADAPTED_GRAPHS.get(name, name) if self.adapter else name

    def without_adapter(self) -> "Manifest":
        files = {name: file for name, file in self.files.items() if name not in ADAPTER_FILES}
        return self.model_copy(update={"adapter": None, "files": files})

    def without_drafter(self) -> "Manifest":
        files = {name: file for name, file in self.files.items() if name not in ANY_DRAFTER_FILES}
        return self.model_copy(update={"drafter": None, "files": files})


def damaged(folder: Path, fault: str) -> BundleError:
    remedy = "remove it and export again"
    if fault.startswith(ANY_DRAFTER_FILES):
        remedy = f"give it its drafter anew with `gemkiln export {folder} --drafter SOURCE`"
    if fault.startswith(ADAPTER_FILES):
        remedy = f"give it its adapter anew with `gemkiln export {folder} --adapter SOURCE`"
    return BundleError(f"The bundle {folder} is damaged: {fault}. Copy it again, or {remedy}.")


def read_manifest(folder: Path) -> Manifest:
    try:
        fields = json.loads((folder / MANIFEST_FILE).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise _not_a_bundle(folder) from None
    except ValueError:
        raise damaged(folder, f"{MANIFEST_FILE} is not valid JSON") from None
    # The version comes first: a newer manifest need not have today's fields.
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise BundleError(
            f"The bundle {folder} has format version {version}, and this gemkiln reads up to "
            f"{FORMAT_VERSION}. Upgrade gemkiln, or export the checkpoint again with this one."
        )
    try:
        manifest = Manifest.model_validate(fields)
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"])) or "content"
        raise damaged(folder, f"{MANIFEST_FILE} has no valid {field}") from None
    for name in manifest.required_files:
        if name not in manifest.files:
            raise damaged(folder, f"{MANIFEST_FILE} does not list {name}")
    return manifest


def _not_a_bundle(folder: Path) -> BundleError:
    if (folder / BACKBONE_FILE).exists():
        return damaged(folder, f"{MANIFEST_FILE} is missing")
    if (folder / "config.json").exists():
        return BundleError(
            f"{folder} is a checkpoint, not a bundle. "
            f"Export it first: `gemkiln export {folder} -o DIR`."
        )
    return BundleError(
        f"{folder} is not a gemkiln bundle, which is a folder with a {MANIFEST_FILE}. "
        "Make one from a safetensors checkpoint with `gemkiln export SOURCE -o DIR`."
    )
