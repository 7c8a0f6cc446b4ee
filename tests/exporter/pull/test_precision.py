import shutil
from types import SimpleNamespace

import pytest

from gemkiln.backends.machine import Memory
from gemkiln.store.opening import open_bundle
from gemkiln_export.pull import precision
from tests.support import small_llamas
from tests.support.hub import files_of
from tests.support.pulls import is_body, pull
from tests.support.releases import write_release

MEASURE = "gemkiln.scheduler.memory.fitting.measure_memory"


@pytest.fixture(scope="module")
def nvfp4(checkpoints, tmp_path_factory):
    return write_release("nvfp4-redhat", checkpoints("wide"), tmp_path_factory.mktemp("nvfp4"))[0]


def test_nvfp4_takes_q8_and_keeps_to_it_when_resumed_with_less_room(hub, nvfp4, monkeypatch):
    hub.repos["org/fp4"] = files_of(nvfp4)
    hub.meddle = lambda *asked: asked[0].answer(b"", 403) if is_body(*asked) else asked[2]
    assert "rounds it twice and doubles its error. Taking q8" in pull("org/fp4", expect=1)
    hub.meddle = lambda _handler, _name, content: content
    monkeypatch.setattr(MEASURE, lambda: Memory(total=10**10, available=10**6))
    pull("org/fp4")
    assert open_bundle("fp4").manifest.precision == "q8"


@pytest.mark.parametrize("lacking", ["memory", "disk", "GPU"])
def test_nvfp4_takes_q4_with_a_warning_if_q8_does_not_fit(nvfp4, own_home, monkeypatch, lacking):
    if lacking == "memory":
        monkeypatch.setattr(MEASURE, lambda: Memory(total=10**10, available=10**6))
    elif lacking == "disk":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=3 * 10**6))
    target = "cuda" if lacking == "GPU" else "cpu"
    warning, first, *_ = pull(nvfp4, "--dry-run", "--target", target).splitlines()
    assert "Taking q4 all the same" in warning and lacking in warning
    assert ", at q4 for" in first


def test_a_small_llama_takes_q8_and_a_large_one_q4(own_home, tmp_path, monkeypatch):
    llama = small_llamas.save("llama", tmp_path / "llama")
    told = pull(llama, "--dry-run")
    assert "A small model loses much at 4 bits" in told and ", at q8 for" in told
    monkeypatch.setattr(precision, "SMALL_BYTES", 1000)
    told = pull(llama, "--dry-run")
    assert "Taking" not in told and ", at q4 for" in told


def test_a_named_precision_is_taken_as_it_is(nvfp4, own_home):
    told = pull(nvfp4, "--dry-run", "--precision", "q4")
    assert ", at q4 for" in told and "Taking" not in told


def test_q4_small_is_pulled_as_it_is_exported(hub, assert_stored):
    pull("diffusiongemma", "--precision", "q4-small")
    assert_stored(precision="q4-small")
