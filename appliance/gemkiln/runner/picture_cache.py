"""Remembers the vision tower's output for the pictures that were seen last."""

from collections.abc import Callable

from gemkiln.backends.engine import Engine
from gemkiln.backends.tensors import Tensor
from gemkiln.media.image_grid import Picture
from gemkiln.options import IMAGE_BUDGETS

REMEMBERED_IMAGE_TOKENS = 8 * max(IMAGE_BUDGETS)


class PictureCache:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._by_age: dict[int, Tensor] = {}

    def soft_tokens(self, picture: Picture, compute: Callable[[Picture], Tensor]) -> Tensor:
        found = self._by_age.pop(picture.fingerprint, None)
        tokens = compute(picture) if found is None else found
        if self._engine.finite(tokens).all():  # a fault must not outlive its request
            self._by_age[picture.fingerprint] = tokens
        while sum(map(len, self._by_age.values())) > REMEMBERED_IMAGE_TOKENS:
            del self._by_age[next(iter(self._by_age))]
        return tokens
