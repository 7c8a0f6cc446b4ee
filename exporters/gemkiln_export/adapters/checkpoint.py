"""An adapter's folder, as PEFT saves it."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from gemkiln.bundle.manifest import Source
from gemkiln.errors import ExportError
from gemkiln_export.adapters.config import LoraConfig, read_config
from gemkiln_export.checkpoint.decoding import FLOAT_TYPES, Decoded, Places
from gemkiln_export.checkpoint.folder import reading
from gemkiln_export.checkpoint.inventory import Tensor
from gemkiln_export.checkpoint.tensors import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_WEIGHTS_FILE,
    INDEX_FILE,
    SINGLE_FILE,
    find_places,
)
from gemkiln_export.weights.quantize import Floats

ADAPTER_FILES = (ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE)
PEFT_PREFIX = "base_model.model."
# PEFT wraps a module once for each of its parameters, and each inner wrapper is a `base_layer`.
FACTOR = re.compile(r"(?P<wrapper>(?P<module>.+?)(\.base_layer)*)\.lora_[AB]\.weight")
EMBEDDING = re.compile(r"(^|\.)(embed_tokens|lm_head)\.")
# In the order in which PEFT wraps them, from the inside out.
PARAMETERS = ("gate_up_proj", "down_proj", "weight")


@dataclass(frozen=True)
class Update:
    """`scale * B A`, which is added to the module or parameter `target`."""

    target: str
    a: Tensor
    b: Tensor
    rank: int
    scale: float

    @property
    def experts(self) -> int:
        return self.a.shape[0] // self.rank

    def factors(self, expert: int) -> tuple[Floats, Floats]:
        """A and B. In a stack, an expert has a run of A's rows, and every nth of B's columns."""
        a = self.a.read(slice(expert * self.rank, (expert + 1) * self.rank))
        return a, _whole(self.b)[:, expert :: self.experts]


@dataclass(frozen=True)
class Adapter:
    source: Source
    folder: Path
    config: LoraConfig
    updates: tuple[Update, ...]

    @property
    def base(self) -> str | None:
        """The Hugging Face id or the folder of the model that it was trained on."""
        return self.config.base_model_name_or_path or None

    @property
    def base_revision(self) -> str | None:
        return self.config.revision


def is_adapter(files: Collection[str]) -> bool:
    """Whether a folder or repository with these files holds an adapter and no model."""
    return ADAPTER_CONFIG_FILE in files and not (SINGLE_FILE in files or INDEX_FILE in files)


def read_adapter(folder: Path, source: Source) -> Adapter:
    weights = folder / ADAPTER_WEIGHTS_FILE
    with reading(folder):
        if not (folder / ADAPTER_CONFIG_FILE).is_file():
            raise ExportError(
                f"{source.name} is no adapter's folder: it has no {ADAPTER_CONFIG_FILE}. "
                "Name the folder that PEFT's save_pretrained wrote."
            )
        config = read_config(folder / ADAPTER_CONFIG_FILE, source.name)
        if not weights.is_file():
            raise ExportError(
                f"{source.name} has no {weights.name}. Download it, or, if the adapter is in an "
                "adapter_model.bin, load it with PEFT and save it again."
            )
        places = find_places({weights: weights.stat().st_size})
    updates = tuple(_updates(places, config, source.name))
    if not updates:
        raise ExportError(f"{weights} holds no tensors. Save the adapter again.")
    return Adapter(source, folder, config, updates)


def _updates(places: Places, config: LoraConfig, name: str) -> Iterator[Update]:
    wrappers: dict[str, set[str]] = {}
    for key in places:
        match = FACTOR.fullmatch(key)
        if not match or EMBEDDING.search(key):
            raise _other_tensor(key, config, name)
        wrappers.setdefault(match["module"].removeprefix(PEFT_PREFIX), set()).add(match["wrapper"])
    tensors = Decoded(places)

    def factor(key: str) -> Tensor:
        stored = tensors.find(key, ())
        if not stored or stored.dtype not in FLOAT_TYPES or len(stored.shape) != 2:
            raise ExportError(f"The adapter {name} has no matrix of floats {key}. Save it again.")
        return Tensor(tensors, key, stored.shape, stored.dtype == "BF16")

    for module, nested in wrappers.items():
        parameters = (f"{module}.{leaf}" for leaf in PARAMETERS)
        targets = list(filter(config.targets_parameter, parameters)) or [module]
        if len(targets) != len(nested):
            raise ExportError(
                f"The adapter {name} has {len(nested)} pairs of factors for {module}, and its "
                f"config implies {len(targets)}. Restore its own {ADAPTER_CONFIG_FILE}."
            )
        for target, wrapper in zip(targets, sorted(nested, key=len, reverse=True), strict=True):
            a, b = (factor(f"{wrapper}.lora_{letter}.weight") for letter in "AB")
            yield Update(target, a, b, config.rank(target), config.scale(target))


def _other_tensor(key: str, config: LoraConfig, name: str) -> ExportError:
    key = key.removeprefix(PEFT_PREFIX)
    if any(f"{module}." in key for module in config.modules_to_save or ()):
        what = "replaces whole modules (modules_to_save)"
    elif EMBEDDING.search(key):
        what = "changes the embedding table or the head"
    else:
        what = "holds more than LoRA's two factors"
    return ExportError(
        f"The adapter {name} {what}, which gemkiln does not implement: it has {key}. "
        "Train it on the linear layers and the experts only."
    )


@lru_cache(maxsize=4)
def _whole(tensor: Tensor) -> Floats:
    """Every expert of a stack reads all of B."""
    return tensor.read()
