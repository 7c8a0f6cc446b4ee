"""A checkpoint of any geometry whose weights are made up as they are read."""

import math
import zlib
from collections.abc import Collection
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from gemkiln.bundle.manifest import GENERATED, Source
from gemkiln.bundle.model import Model
from gemkiln_export.checkpoint.folder import Checkpoint
from gemkiln_export.checkpoint.tensors import ALL_ROWS, Stored
from gemkiln_export.drafters.checkpoint import DrafterCheckpoint, DrafterModel
from gemkiln_export.generated.tokenizer import TEMPLATE, byte_tokenizer

POOL_SIZE = 1 << 23
ROW_STRIDE = 5_184_449  # a prime, so that no two rows of a tensor start at one place
LOGIT_SPREAD = 4.5  # makes a first step's entropy about that reported for the real model


class GeneratedTensors:
    """Each row is a stretch of one pool of normal numbers, which is quicker than drawing 25G."""

    def __init__(self) -> None:
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._pool = np.random.default_rng(0).standard_normal(POOL_SIZE, np.float32)

    def names(self) -> Collection[str]:
        return ()

    def find(self, name: str, due: tuple[int, ...]) -> Stored:
        self._shapes[name] = due
        return Stored("I64" if name.endswith(("token_ordering", "d2t")) else "BF16", due)

    def read(self, name: str, rows: slice = ALL_ROWS) -> NDArray[Any]:
        count, *rest = self._shapes[name]
        chosen = range(count)[rows]
        seed = zlib.crc32(name.encode())
        if not rest:
            vector = _vector(name, count, np.random.default_rng([seed, 0]))
            return vector[rows].astype(ml_dtypes.bfloat16)
        stretches = np.lib.stride_tricks.sliding_window_view(self._pool, rest[-1])
        # A row depends on its number alone, so a tensor is the same in slices of any length.
        inner = math.prod(rest[:-1])
        numbers = np.arange(chosen.start * inner, chosen.stop * inner).reshape(-1, *rest[:-1])
        values: NDArray[np.float32] = stretches[(seed + numbers * ROW_STRIDE) % len(stretches)]
        values *= np.float32(rest[-1] ** -0.5)
        return values

    def steps(self, name: str, rows: slice = ALL_ROWS) -> None:
        return None


def _vector(name: str, size: int, random: np.random.Generator) -> NDArray[np.float64]:
    values: NDArray[np.float64] = random.normal(1, 0.1, size)
    if name.endswith(("decoder.norm.weight", "model.norm.weight")):
        # With signs of one kind, a tied head would only repeat the token that was fed in.
        values *= random.choice([-LOGIT_SPREAD, LOGIT_SPREAD], size)
    return values / math.sqrt(size) if name.endswith("q_norm.weight") else values


def generated_checkpoint(model: Model) -> Checkpoint:
    tokenizer = byte_tokenizer().to_str().encode()
    return Checkpoint(Source(name=GENERATED), model, tokenizer, TEMPLATE, GeneratedTensors())


def generated_drafter(model: DrafterModel) -> DrafterCheckpoint:
    return DrafterCheckpoint(Source(name=GENERATED), model, GeneratedTensors())
