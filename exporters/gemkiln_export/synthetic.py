"""The full-size model with generated weights, exported for as long as a benchmark needs it."""

import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from gemkiln.bundle.manifest import Target
from gemkiln.errors import GemkilnError
from gemkiln.paths import home
from gemkiln_export.export import write_bundle
from gemkiln_export.generated.checkpoint import generated_checkpoint, generated_drafter
from gemkiln_export.generated.geometry import FULL_SIZE, FULL_SIZE_DRAFTER
from gemkiln_export.plan import OnProgress


@contextmanager
def synthetic_bundle(
    target: Target, progress: AbstractContextManager[OnProgress]
) -> Iterator[Path]:
    """`progress` is entered only while the bundle is written."""
    with bench_folder() as folder:
        with progress as update:
            model, drafter = generated_checkpoint(FULL_SIZE), generated_drafter(FULL_SIZE_DRAFTER)
            write_bundle(model, folder / "synthetic", "q4", update, drafter, target)
        yield folder / "synthetic"


@contextmanager
def bench_folder() -> Iterator[Path]:
    # Under the data folder, because the system's temporary one may be held in memory; and under
    # one name, so that the next run removes what a killed one left.
    folder = home() / "bench"
    lock = FileLock(home() / "bench.lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise GemkilnError("Another benchmark is running. Wait for it.") from None
    try:
        shutil.rmtree(folder, ignore_errors=True)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        lock.release()
