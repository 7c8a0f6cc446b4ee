"""What a pull is asked for, and what it tells whoever asked."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from gemkiln.bundle.manifest import Manifest, Precision, Target

# Called with the bytes done and due, of downloading and writing together, and what is being done.
OnProgress = Callable[[int, int, str], None]
Extra = Literal["drafter", "adapter"]


@dataclass(frozen=True, kw_only=True)
class Order:
    """The arguments of `gemkiln pull`. None leaves a choice to the pull."""

    source: str
    name: str | None = None
    target: Target | None = None
    precision: Precision | None = None
    template: Path | None = None
    drafter: str | None = None
    no_drafter: bool = False
    adapter: str | None = None
    dry_run: bool = False


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """In bytes. `memory_here` is None if this machine lacks the target's device."""

    source: str
    destination: Path
    precision: Precision
    target: Target
    download: int
    disk: int
    disk_free: int
    bundle: int
    memory: int
    memory_here: int | None

    @property
    def runs_here(self) -> bool:
        return self.memory_here is not None and self.memory <= self.memory_here


@dataclass(frozen=True, kw_only=True)
class ExtraEstimate:
    """The bytes that a drafter or an adapter adds to the download and to the bundle."""

    kind: Extra
    source: str
    download: int
    bundle: int


@dataclass(frozen=True)
class Outcome:
    """`written` is None if the store did not change. `unfinished` means that the model is stored,
    and the download of its usual drafter waits to be resumed.
    """

    destination: Path
    written: Manifest | None
    unfinished: bool = False


class Listener(Protocol):
    """Warnings go to the "gemkiln" logger."""

    def already_stored(self, folder: Path, manifest: Manifest) -> None: ...

    def sharing(self, base: Path, destination: Path) -> None:
        """The new model is a stored one with an adapter, and shares its files."""

    def estimated(self, estimate: Estimate) -> None: ...

    def estimated_extra(self, estimate: ExtraEstimate) -> None: ...

    def progress(self, label: str) -> AbstractContextManager[OnProgress]: ...

    def stopped(self) -> None:
        """Ctrl-C came, and left work that can be resumed."""
