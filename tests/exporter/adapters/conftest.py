import functools
import shutil

import pytest

from gemkiln_export.add_adapter import add_adapter, find_adapter
from tests.support.adapters import save_adapter


@pytest.fixture(scope="session")
def adapters(checkpoints, tmp_path_factory):
    @functools.cache
    def adapter(kind="both", geometry="plain"):
        return save_adapter(checkpoints(geometry), tmp_path_factory.mktemp("adapter"), kind)

    return adapter


@pytest.fixture
def adapted(bundles, adapters, tmp_path):
    def bundle(kind="both", geometry="plain", precision="full", target="cpu", drafter=None):
        base = bundles(geometry, precision, drafter, target)
        folder = shutil.copytree(base, tmp_path / f"{kind}-{precision}-{target}")
        add_adapter(folder, find_adapter(str(adapters(kind, geometry))))
        return folder

    return bundle
