"""kit.json, which the builder writes and the installer reads."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass

FORMAT_VERSION = 1
FOLDER = "gemkiln-kit"
DESCRIPTION, SUMS, INSTALLER = "kit.json", "SHA256SUMS", "installer.pyz"
REQUIREMENTS, LICENCES = "requirements.txt", "LICENSES.md"
WHEELS, MODELS = "wheels", "models"


@dataclass(frozen=True)
class Description:
    """`identity` stands for the set of wheels. Sizes are in bytes."""

    version: str
    identity: str
    platform: str
    architecture: str
    python: str
    glibc: str
    needs_driver: bool
    installed_size: int
    # Of every file but this one and the checksums.
    sizes: dict[str, int]
    # Each model's least need of the system's memory, or 0 if it runs in a GPU's own.
    models: dict[str, int]
    format: int = FORMAT_VERSION

    def as_json(self) -> bytes:
        return json.dumps(asdict(self), indent=1).encode()

    def under(self, folder: str) -> list[str]:
        return [name for name in self.sizes if name.startswith(f"{folder}/")]

    def size_of(self, folder: str) -> int:
        return sum(self.sizes[name] for name in self.under(folder))


def version_of(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(".")[:2]))
