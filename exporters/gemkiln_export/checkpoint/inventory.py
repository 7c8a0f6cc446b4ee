"""Accounts for every tensor: each one asked for is there, and each one there is asked for."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gemkiln.errors import ExportError
from gemkiln_export.checkpoint.decoding import FLOAT_TYPES, stack_steps
from gemkiln_export.checkpoint.names import Names
from gemkiln_export.checkpoint.tensors import ALL_ROWS, Tensors

ELEMENTS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Tensor:
    """A checked tensor that has not been read yet."""

    source: Tensors
    name: str
    shape: tuple[int, ...]
    is_bf16: bool

    @property
    def stored(self) -> "Tensor":
        """The checkpoint's own tensor that `read` reads."""
        return self

    def read(self, rows: slice = ALL_ROWS) -> NDArray[np.float32]:
        values = self.source.read(self.name, rows).astype(np.float32, copy=False)
        if not (np.isfinite(values.min()) and np.isfinite(values.max())):
            raise ExportError(
                f"{self.name} holds NaN or infinity. Use a sound copy of the checkpoint."
            )
        return values

    def steps(self, rows: slice = ALL_ROWS) -> NDArray[np.float32] | None:
        return self.source.steps(self.name, rows)

    def slices(self, multiple: int = 1) -> list[slice]:
        """Runs of rows that are small enough to hold at once."""
        step = multiple * max(1, ELEMENTS_AT_ONCE // (multiple * int(np.prod(self.shape[1:]))))
        return [slice(first, first + step) for first in range(0, self.shape[0], step)]


def joined_steps(*tensors: Tensor) -> NDArray[np.float32] | None:
    """Those of matrices that stand one above another."""
    return stack_steps([(tensor.steps(), tensor.shape) for tensor in tensors])


class Inventory:
    def __init__(self, source: Tensors, names: Names) -> None:
        self._source = source
        self.names = names
        self._stored_as: dict[str, list[str]] = {}
        for name in sorted(source.names(), key=lambda name: (name != names.original(name), name)):
            if not names.is_left_out(name):
                self._stored_as.setdefault(names.original(name), []).append(name)
        self.taken: dict[str, Tensor] = {}

    def take(self, name: str, *shape: int, types: Sequence[str] = FLOAT_TYPES) -> Tensor:
        self.taken[name] = self._checked(self._stored_as.get(name, [name])[0], shape, types)
        return self.taken[name]

    def pass_over(self, names: Sequence[str]) -> None:
        """These may be there and go unused."""
        for name in set(names) - self.taken.keys():
            self._stored_as.pop(name, None)

    def check_nothing_is_left(self) -> None:
        left = [names[0] for name, names in self._stored_as.items() if name not in self.taken]
        if left:
            more = f" and {len(left) - 3} more" if len(left) > 3 else ""
            raise ExportError(
                f"The checkpoint has tensors that its config.json gives no use for: "
                f"{', '.join(left[:3])}{more}. Check that the config belongs to these weights. "
                "Save a LoRA adapter apart with PEFT, and name its folder with --adapter."
            )

    def copies(self) -> list[tuple[Tensor, Tensor]]:
        """Each tied weight that is stored twice: the one that was taken, and its copy."""
        return [
            (self.taken[name], self._checked(copy, self.taken[name].shape))
            for name, (_, *copies) in self._stored_as.items()
            for copy in copies
        ]

    def _checked(
        self, name: str, shape: tuple[int, ...], types: Sequence[str] = FLOAT_TYPES
    ) -> Tensor:
        stored = self._source.find(name, shape)
        if stored is None:
            raise ExportError(
                f"The checkpoint lacks the tensor {name}. "
                "Check that it is complete and that config.json belongs to it."
            )
        if stored.dtype not in types:
            raise ExportError(
                f"The tensor {name} is stored as {stored.dtype}. "
                f"Export a checkpoint in {', '.join(types)}, or an int4, NVFP4 or FP8 release."
            )
        if stored.shape != shape:
            raise ExportError(
                f"The tensor {name} has shape {list(stored.shape)} where config.json implies "
                f"{list(shape)}. Check that the config belongs to these weights."
            )
        return Tensor(self._source, name, shape, stored.dtype == "BF16")


def check_equal(original: Tensor, copy: Tensor) -> None:
    if not all(np.array_equal(original.read(rows), copy.read(rows)) for rows in copy.slices()):
        raise ExportError(
            f"{copy.name} differs from {original.name}, and gemkiln keeps one copy of tied "
            "weights. Export a checkpoint whose encoder, decoder and head are tied."
        )
