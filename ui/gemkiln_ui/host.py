"""What the page needs of the server that it is part of."""

from typing import Any, Protocol

from gemkiln import Appliance

STARTER = "starter"


class Memory(Protocol):
    @property
    def total(self) -> int: ...

    @property
    def available(self) -> int: ...


class Host(Protocol):
    @property
    def appliance(self) -> Appliance:
        """Raises a GemkilnError between two models."""

    def memory(self) -> Memory: ...

    def models(self) -> list[dict[str, Any]]:
        """As `gemkiln models --json` lists them, each with whether it is `loaded`."""

    def switch(self, name: str) -> None: ...

    def remove(self, name: str) -> None: ...
