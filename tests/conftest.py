import functools
import gc
import random
from types import SimpleNamespace

import pytest

from gemkiln.backends.cuda.gpu import NoGpuError, find_gpu
from gemkiln_export.export import export
from tests.support import emulated_gpu, small_models
from tests.support.tools import MISSING, REAL_GPU

REQUEST_SEEDS = random.Random()


def pytest_addoption(parser):
    parser.addoption(
        "--seeds", default="0", help="Another value gives unseeded requests new seeds."
    )


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    REQUEST_SEEDS.seed(f"{item.config.option.seeds} {item.nodeid}")


@pytest.fixture(scope="session", autouse=True)
def repeatable_seeds():
    """An unseeded request gets the same seed in every run, unless a child process prepares it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "gemkiln.options.secrets", SimpleNamespace(randbits=REQUEST_SEEDS.getrandbits)
        )
        yield


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory, pytestconfig):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GEMKILN_HOME", str(tmp_path_factory.mktemp("home")))
        for name in (
            "GEMKILN_ISA",
            "GEMKILN_SHORTCUTS",
            "GEMKILN_CUDA_BODIES",
            "GEMKILN_CUDA_GRAPHS",
            "GEMKILN_CUDA_TUNE",
        ):
            patch.delenv(name, raising=False)
        if not pytestconfig.option.markexpr.startswith("gpu"):  # the others expect the CPU
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Geometry name -> a checkpoint folder that transformers saved. Copy one before changing it."""

    @functools.cache
    def checkpoint(geometry="plain"):
        return small_models.save(geometry, tmp_path_factory.mktemp(geometry))

    return checkpoint


@pytest.fixture(scope="session")
def drafters(tmp_path_factory):
    @functools.cache
    def drafter(geometry="plain", variant="plain"):
        return small_models.save_drafter(geometry, tmp_path_factory.mktemp(variant), variant)

    return drafter


@pytest.fixture(scope="session")
def bundles(checkpoints, drafters, tmp_path_factory):
    @functools.cache
    def bundle(geometry="plain", precision="full", drafter=None, target="cpu"):
        folder = tmp_path_factory.mktemp("bundles") / f"{geometry}-{precision}"
        source = drafter and str(drafters(geometry, drafter))
        export(str(checkpoints(geometry)), folder, precision, drafter=source, target=target)
        return folder

    return bundle


@pytest.fixture
def own_home(tmp_path_factory, monkeypatch):
    """An empty data folder, for a test that stores a model or depends on the last one used."""
    monkeypatch.setenv("GEMKILN_HOME", str(home := tmp_path_factory.mktemp("home")))
    return home


@pytest.fixture
def emulated(monkeypatch):
    return emulated_gpu.install(monkeypatch)


@pytest.fixture
def real_gpu():
    try:
        return find_gpu()
    except NoGpuError as error:
        pytest.skip(f"it runs with -m gpu, on a GPU: {error.reason}")


@pytest.fixture(params=["emulated", REAL_GPU])
def either_gpu(request):
    request.getfixturevalue(request.param)


@pytest.fixture(params=["cpu", "emulated", REAL_GPU])
def any_target(request):
    """The target to export for, with its device at hand."""
    if request.param == "cpu":
        return "cpu"
    request.getfixturevalue(request.param)
    return "cuda"


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of torch, transformers and Gradio


def pytest_collection_modifyitems(config, items):
    """The slowest files first, so that the other worker has the rest to do meanwhile."""
    items.sort(key=lambda item: not {"real_width", "install"} & set(item.keywords))
    if config.option.markexpr != "kits":
        for item in filter(lambda item: item.get_closest_marker("kits"), items):
            item.add_marker(pytest.mark.skip("it takes minutes; `make test-kits` runs it"))


def pytest_terminal_summary(terminalreporter):
    reasons = [report.longrepr[2] for report in terminalreporter.stats.get("skipped", ())]
    if lacking := [reason for reason in reasons if reason.endswith(MISSING)]:
        names = {reason.removeprefix("Skipped: ").removesuffix(MISSING) for reason in lacking}
        terminalreporter.write_line(
            f"{len(lacking)} tests were skipped for lack of {', '.join(sorted(names))}. "
            "scripts/install-test-tools adds the system packages, with sudo."
        )
