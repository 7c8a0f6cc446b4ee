"""The pages of the KV cache, which all requests share. No tensors live here."""

from collections.abc import Callable, Mapping

# Copies one page of a kind to another.
CopyPage = Callable[[str, int, int], None]


class PoolFullError(MemoryError):
    """Running requests use every page of some kind."""


class PagePool:
    """Pages of one kind have one geometry, and the layers of that kind share their numbers.

    A page is held by any number of sequences. It is *in use* while one of them is running, and
    not only remembered. Freed pages are reused first, since untouched memory costs nothing.
    """

    def __init__(self, sizes: Mapping[str, int], copy: CopyPage) -> None:
        self.sizes, self.copy = dict(sizes), copy
        self.free = {kind: list(reversed(range(size))) for kind, size in sizes.items()}
        self.in_use = dict.fromkeys(sizes, 0)
        self.holders = {kind: [0] * size for kind, size in sizes.items()}
        self.users = {kind: [0] * size for kind, size in sizes.items()}
        # Forgets a prefix that holds an unused page of the kind, or returns false.
        self.reclaim: Callable[[str], bool] = lambda kind: False

    def take(self, kind: str) -> int:
        while not self.free[kind]:
            if not self.reclaim(kind):
                raise PoolFullError(f"the cache has no free {kind} page")
        return self.share(kind, self.free[kind].pop(), running=True)

    def share(self, kind: str, page: int, *, running: bool) -> int:
        self.in_use[kind] += running and not self.users[kind][page]
        self.holders[kind][page] += 1
        self.users[kind][page] += running
        return page

    def give_back(self, kind: str, page: int, *, running: bool) -> None:
        self.holders[kind][page] -= 1
        self.users[kind][page] -= running
        self.in_use[kind] -= running and not self.users[kind][page]
        if not self.holders[kind][page]:
            self.free[kind].append(page)

    def shares(self) -> tuple[float, float]:
        """The share that is in use and the share that is not free, each of its fullest kind."""
        return (
            max(self.in_use[kind] / size for kind, size in self.sizes.items()),
            max(1 - len(self.free[kind]) / size for kind, size in self.sizes.items()),
        )
