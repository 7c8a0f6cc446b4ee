"""A bundle appears whole or not at all."""

import shutil
import signal
import sys
from types import SimpleNamespace

import pytest

from gemkiln import ExportError
from gemkiln.store.opening import open_bundle
from gemkiln_export.export import export
from tests.support.tools import run


@pytest.fixture
def export_to(checkpoints):
    return lambda folder, on_progress=None: export(str(checkpoints()), folder, "q4", on_progress)


def test_progress_rises_to_the_planned_size_while_the_bundle_stays_hidden(export_to, tmp_path):
    seen = []
    manifest = export_to(
        tmp_path / "out", lambda *sizes: seen.append((*sizes, (tmp_path / "out").exists()))
    )
    size = sum(file.size for file in manifest.files.values())
    assert seen == sorted(seen)
    assert len(seen) > 20
    assert seen[-1] == (size, size, False)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_too_little_space_is_found_before_anything_is_written(export_to, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    with pytest.raises(ExportError, match=r"needs 1\.\d MB of disk space.*has 100\.0 kB free"):
        export_to(tmp_path / "a/b/out", lambda *_: pytest.fail("it wrote"))
    assert not list(tmp_path.iterdir())


def test_a_disk_that_fills_up_midway(export_to, tmp_path):
    def fill_up(*_):
        weights = tmp_path / ".out.partial/backbone.weights"
        if not weights.is_symlink():
            weights.symlink_to("/dev/full")

    with pytest.raises(ExportError, match=r"No space left on device. Free some disk space"):
        export_to(tmp_path / "out", fill_up)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "number, status, cleaned",
    [
        (signal.SIGINT, 130, True),
        (signal.SIGTERM, 143, True),
        (signal.SIGHUP, 129, True),
        (signal.SIGKILL, -9, False),
    ],
)
@pytest.mark.slow
def test_a_signal_leaves_no_bundle_and_the_next_export_works(
    export_to, checkpoints, tmp_path, number, status, cleaned
):
    program = f"""
import signal
from gemkiln.cli.main import main
from gemkiln_export.weights import file
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
file._bytes = lambda _: signal.raise_signal({int(number)})
main()
"""
    run(
        sys.executable,
        "-c",
        program,
        "export",
        checkpoints(),
        "-o",
        tmp_path / "out",
        expect=status,
    )
    assert not (tmp_path / "out").exists()
    assert (not list(tmp_path.iterdir())) == cleaned
    export_to(tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_second_export_to_the_same_place_is_refused_and_harms_nothing(export_to, tmp_path):
    def compete(done, total):
        if done == total:
            with pytest.raises(ExportError, match="Another pull or export is writing"):
                export_to(tmp_path / "out")

    assert export_to(tmp_path / "out", compete) == open_bundle(tmp_path / "out").manifest


def test_an_empty_folder_is_used_and_anything_else_is_kept(export_to, tmp_path):
    (tmp_path / "empty, with späces").mkdir()
    assert (
        export_to(tmp_path / "empty, with späces")
        == open_bundle(tmp_path / "empty, with späces").manifest
    )
    (tmp_path / "notes").write_text("mine")
    for taken in (tmp_path, tmp_path / "notes"):
        with pytest.raises(ExportError, match="already exists"):
            export_to(taken)
    with pytest.raises(ExportError, match="Cannot write"):
        export_to(tmp_path / "notes/out")
    assert (tmp_path / "notes").read_text() == "mine"
