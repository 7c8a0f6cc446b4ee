import functools

import pytest

from gemkiln_export.export import export
from tests.support import small_llamas


@pytest.fixture(scope="session")
def llama_checkpoint(tmp_path_factory):
    return functools.cache(lambda name: small_llamas.save(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def llama_bundle(llama_checkpoint, tmp_path_factory):
    @functools.cache
    def bundle(name, precision="full", target="cpu"):
        folder = tmp_path_factory.mktemp("bundle") / name
        export(str(llama_checkpoint(name)), folder, precision, target=target)
        return folder

    return bundle
