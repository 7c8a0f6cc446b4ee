"""Shows any readable checkpoint in the published layout: float weights, with experts stacked.

NVFP4 and FP8 weights are decoded to bf16, and int4 ones to the type of their scales, as the
libraries that made them do.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from gemkiln.errors import ExportError
from gemkiln_export.checkpoint.tensors import ALL_ROWS, ELEMENTS, Place, Stored

FLOAT_TYPES = ("BF16", "F16", "F32")
EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
# Our kernels find the activations' scales as they run, and the other tensors imply the shape.
UNUSED = ("input_scale", "input_global_scale", "weight_shape")
FP4_GROUP, INT4_GROUP = 16, 32
CODES_IN_WORD = 8
ROUNDS_TWICE = "NVFP4 lies on another grid than q4, so q4 rounds it twice and doubles its error"
_E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
# The two weights in each byte, low nibble first.
FP4_PAIRS = np.stack([_E2M1[np.arange(256) & 15], _E2M1[np.arange(256) >> 4]], axis=1)
E4M3 = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)

Places = Mapping[str, Place]
Steps = NDArray[np.float32] | None


@dataclass(frozen=True)
class Plain:
    stored: Stored
    parts: tuple[str, ...]

    def read(self, places: Places, rows: slice) -> NDArray[Any]:
        return places[self.parts[0]].read(rows)

    def steps(self, places: Places, rows: slice) -> Steps:
        return None


@dataclass(frozen=True)
class Int4(Plain):
    """The parts are words of codes, offset by 8 and lowest first, and a scale for each group."""

    def read(self, places: Places, rows: slice) -> NDArray[Any]:
        pairs, steps = places[self.parts[0]].read(rows).view(np.uint8), self.steps(places, rows)
        codes = np.stack([pairs & 15, pairs >> 4], axis=-1).astype(np.float32) - 8
        with np.errstate(all="ignore"):  # an infinite scale is reported with the tensor's name
            groups = codes.reshape(*steps.shape, INT4_GROUP) * steps[..., None]
            return groups.reshape(len(steps), -1).astype(ELEMENTS[self.stored.dtype])

    def steps(self, places: Places, rows: slice) -> NDArray[np.float32]:
        return places[self.parts[1]].read(rows).astype(np.float32)


@dataclass(frozen=True)
class Fp8(Plain):
    """The parts are E4M3 values, and a scale for each row or one for all."""

    def read(self, places: Places, rows: slice) -> NDArray[Any]:
        values, scales = (places[part] for part in self.parts)
        each = np.broadcast_to(scales.read().reshape(-1, 1), (self.stored.shape[0], 1))
        decoded = E4M3[values.read(rows).view(np.uint8)] * each[rows].astype(np.float32)
        return np.asarray(decoded, ml_dtypes.bfloat16)


@dataclass(frozen=True)
class Nvfp4(Plain):
    """The parts are pairs of E2M1 values, an E4M3 scale for each group, and one more for all."""

    def read(self, places: Places, rows: slice) -> NDArray[Any]:
        pairs, scales, overall = (places[part] for part in self.parts)
        # ModelOpt stores a factor, and compressed-tensors its inverse.
        apply = np.divide if self.parts[2].endswith("global_scale") else np.multiply
        with np.errstate(all="ignore"):  # a scale of zero or NaN is reported with the tensor's name
            steps = apply(E4M3[scales.read(rows).view(np.uint8)], overall.read().item())
            groups = FP4_PAIRS[pairs.read(rows)].reshape(*steps.shape, FP4_GROUP) * steps[..., None]
        return np.asarray(groups.reshape(len(steps), -1), ml_dtypes.bfloat16)


@dataclass(frozen=True)
class Stack(Plain):
    """Each expert is one matrix, or its gate above its up."""

    experts: tuple[tuple[Plain, ...], ...]

    def read(self, places: Places, rows: slice) -> NDArray[Any]:
        matrices = [m.read(places, ALL_ROWS) for expert in self.experts[rows] for m in expert]
        return np.concatenate(matrices).reshape(-1, *self.stored.shape[1:])

    def steps(self, places: Places, rows: slice) -> Steps:
        matrices = [matrix for expert in self.experts[rows] for matrix in expert]
        steps = stack_steps([(m.steps(places, ALL_ROWS), m.stored.shape) for m in matrices])
        return None if steps is None else steps.reshape(-1, self.stored.shape[1], steps.shape[1])


def stack_steps(matrices: Sequence[tuple[Steps, tuple[int, ...]]]) -> Steps:
    """From each matrix's steps and shape. One that a release left unquantised gets NaN."""
    if all(steps is None for steps, _ in matrices):
        return None
    return np.concatenate(
        [
            np.full((rows, columns // INT4_GROUP), np.nan, np.float32) if steps is None else steps
            for steps, (rows, columns) in matrices
        ]
    )


class Decoded:
    """`places` is looked up at each read, so that a download may move what it still needs."""

    def __init__(self, places: Places) -> None:
        self._places = places
        tensors = {name: Plain(place.stored, (name,)) for name, place in places.items()}
        for module in [
            n.removesuffix(".weight_scale") for n in places if n.endswith(".weight_scale")
        ]:
            weight = _quantised(module, places)
            for name in (*weight.parts, *(f"{module}.{leaf}" for leaf in UNUSED)):
                tensors.pop(name, None)
            tensors[f"{module}.weight"] = weight
        self.is_nvfp4 = any(isinstance(tensor, Nvfp4) for tensor in tensors.values())
        self._tensors = _with_stacks(tensors)

    def names(self) -> Collection[str]:
        return self._tensors.keys()

    def parts(self, name: str) -> tuple[str, ...]:
        """The stored tensors that reading this one reads."""
        return self._tensors[name].parts

    def find(self, name: str, due: tuple[int, ...]) -> Stored | None:
        return self._tensors[name].stored if name in self._tensors else None

    def read(self, name: str, rows: slice = ALL_ROWS) -> NDArray[Any]:
        return self._tensors[name].read(self._places, rows)

    def steps(self, name: str, rows: slice = ALL_ROWS) -> Steps:
        return self._tensors[name].steps(self._places, rows)


def _quantised(module: str, places: Places) -> Plain:
    def named(*leaves: str) -> list[str]:
        return [name for leaf in leaves if (name := f"{module}.{leaf}") in places]

    parts = (*named("weight", "weight_packed"), f"{module}.weight_scale")
    parts += (*named("weight_scale_2", "weight_global_scale"),)
    match [places[part].stored for part in parts]:
        case [Stored("F8_E4M3", (rows, columns)), Stored(dtype, shape)] if (
            dtype in FLOAT_TYPES and shape in ((rows, 1), (rows,), (1,), ())
        ):
            return Fp8(Stored("BF16", (rows, columns)), parts)
        case [Stored("U8", (rows, pairs)), Stored("F8_E4M3", shape), Stored("F32", () | (1,))] if (
            shape == (rows, 2 * pairs / FP4_GROUP)
        ):
            return Nvfp4(Stored("BF16", (rows, 2 * pairs)), parts)
        case [Stored("I32", (rows, words)), Stored(dtype, shape)] if (
            dtype in FLOAT_TYPES and shape == (rows, CODES_IN_WORD * words / INT4_GROUP)
        ):
            return Int4(Stored(dtype, (rows, CODES_IN_WORD * words)), parts)
    found = ", ".join(
        f"{part.removeprefix(f'{module}.')} {places[part].stored.dtype} "
        f"{list(places[part].stored.shape)}"
        for part in parts
    )
    raise ExportError(
        f"{module} is quantised as {found}, which is neither int4 in groups of 32, whole NVFP4, "
        "nor FP8 with a scale a row. Check that the checkpoint is complete, or use the "
        "unquantised one."
    )


def _with_stacks(tensors: dict[str, Plain]) -> dict[str, Plain]:
    counts: dict[str, int] = defaultdict(int)
    for match in filter(None, map(EXPERT.fullmatch, tensors)):
        counts[match[1]] = max(counts[match[1]], int(match[2]) + 1)
    for module, count in counts.items():
        for halves in (("gate", "up"), ("down",)):
            name = f"{module}.{'_'.join(halves)}_proj"
            if name not in tensors:  # or else the single experts are left over, and refused
                tensors[name] = _stack(tensors, module, count, halves)
    return tensors


def _stack(tensors: dict[str, Plain], module: str, count: int, halves: tuple[str, ...]) -> Stack:
    """Takes the experts out of `tensors`."""
    matrices: list[Plain] = []
    for name in (f"{module}.{e}.{half}_proj.weight" for e in range(count) for half in halves):
        if name not in tensors:
            raise ExportError(f"The checkpoint lacks the tensor {name}. Check that it is complete.")
        matrices.append(tensors.pop(name))
        stored = matrices[-1].stored
        if len(stored.shape) != 2 or stored != matrices[0].stored:
            raise ExportError(
                f"The tensor {name} is {stored.dtype} {list(stored.shape)}, unlike the other "
                "experts. Use a sound copy of the checkpoint."
            )
    rows, columns = stored.shape
    return Stack(
        Stored(stored.dtype, (count, len(halves) * rows, columns)),
        tuple(part for matrix in matrices for part in matrix.parts),
        tuple(zip(*[iter(matrices)] * len(halves), strict=True)),
    )
