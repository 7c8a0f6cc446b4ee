"""Remembers the vision tower's output for the pictures that were seen last."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from gemkiln.prompt.image_grid import Picture
from gemkiln.runtime.memory import REMEMBERED_IMAGE_TOKENS

SoftTokens = NDArray[np.float32]


class PictureCache:
    def __init__(self) -> None:
        self._by_age: dict[int, SoftTokens] = {}

    def soft_tokens(self, picture: Picture, compute: Callable[[Picture], SoftTokens]) -> SoftTokens:
        found = self._by_age.pop(picture.fingerprint, None)
        tokens = compute(picture) if found is None else found
        if np.isfinite(tokens).all():  # a fault must not outlive its request
            self._by_age[picture.fingerprint] = tokens
        while sum(map(len, self._by_age.values())) > REMEMBERED_IMAGE_TOKENS:
            del self._by_age[next(iter(self._by_age))]
        return tokens
