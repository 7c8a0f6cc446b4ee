"""The machines that a kit can be for."""

from dataclasses import dataclass
from typing import Literal

from packaging import tags

from gemkiln.bundle.manifest import Target
from gemkiln_installer.description import version_of

PlatformName = Literal["spark", "x86_64-cuda", "x86_64-cpu"]
# The tags from before manylinux was numbered by glibc.
OLD_TAGS = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


@dataclass(frozen=True)
class Platform:
    """Wheels are chosen for `glibc`. With `shares_memory`, a model runs in the system's."""

    name: PlatformName
    architecture: str
    glibc: str
    target: Target
    shares_memory: bool
    python: str = "3.12"

    def wheel_tags(self) -> list[tags.Tag]:
        """The best first."""
        systems = [
            f"{name}_{self.architecture}"
            for minor in range(version_of(self.glibc)[1], 4, -1)
            for name in (f"manylinux_2_{minor}", OLD_TAGS.get(minor))
            if name
        ]
        systems.append(f"linux_{self.architecture}")
        version, abi = version_of(self.python), f"cp{self.python.replace('.', '')}"
        return [
            *tags.cpython_tags(version, [abi], systems),
            *tags.compatible_tags(version, abi, systems),
        ]


PLATFORMS = {
    platform.name: platform
    for platform in (
        Platform("spark", "aarch64", "2.39", "cuda", shares_memory=True),
        Platform("x86_64-cuda", "x86_64", "2.34", "cuda", shares_memory=False),
        Platform("x86_64-cpu", "x86_64", "2.34", "cpu", shares_memory=True),
    )
}
