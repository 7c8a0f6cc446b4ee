"""Counter-based randomness: a number depends on seed, purpose, step and position, and on nothing
else that the machine is doing.
"""

import hashlib
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from gemkiln.bundle.contract import NOISE_KEY

# A draw uses one number per block of the vocabulary and one per token of a block.
NUMBERS_PER_POSITION = 1 << 16
HALF = np.uint64(32)


def counters(
    seed: int,
    purpose: Literal["draw", "renoise"],
    step: int,
    positions: range,
    *,
    retry: bool = False,
) -> NDArray[np.uint64]:
    key = f"{seed:x} {purpose} {step}{' retry' if retry else ''}"
    digest = hashlib.blake2b(key.encode(), digest_size=8).digest()
    offsets = np.arange(positions.start, positions.stop, dtype=np.uint64) * NUMBERS_PER_POSITION
    return offsets + np.uint64(int.from_bytes(digest, "little"))


def random_bits(counter: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """32 bits for each counter, the same as ops/cpu/noise.h gives."""
    first: NDArray[np.uint64] = counter * np.uint64(NOISE_KEY)
    second = first + np.uint64(NOISE_KEY)
    state = first
    for addend in (first, second, first):
        state = state * state + addend
        state = (state << HALF) + (state >> HALF)
    bits: NDArray[np.uint64] = (state * state + second) >> HALF
    return bits


def random_tokens(
    seed: int, step: int, positions: range, vocabulary: int, *, retry: bool = False
) -> NDArray[np.int32]:
    bits = random_bits(counters(seed, "renoise", step, positions, retry=retry))
    return (bits * np.uint64(vocabulary) >> HALF).astype(np.int32)
