"""The page's pulls and imports, each in a process of its own."""

import shutil
import time

from gemkiln_ui.tabs.pulling import Puller


def finished(puller):
    deadline = time.monotonic() + 120
    while puller.is_busy and time.monotonic() < deadline:
        time.sleep(0.02)
    return puller.job


def test_progress_messages_and_the_name_arrive_as_values(bundles, own_home, tmp_path):
    puller = Puller()
    puller.start("import", str(shutil.copytree(bundles(), tmp_path / "Try it: 5%")), "ü")
    job = finished(puller)
    assert (job.state, job.stage, job.percent, job.name) == ("done", "Copying", 100, "ü")
    [line] = job.lines
    assert line.startswith(f"Wrote {own_home / 'models/ü'} (") and line.endswith(").")
    puller.forget("another")
    assert puller.job is job
    puller.forget("ü")
    assert puller.job is None


def test_an_error_keeps_its_words_and_a_kill_is_explained(own_home):
    puller = Puller()
    puller.start("import", "/none/Error: a Try it: 7%")
    job = finished(puller)
    assert (job.state, job.percent, job.name) == ("failed", None, None)
    assert job.lines == [
        "/none/Error: a Try it: 7% is not a folder on this machine. Check the path."
    ]
    puller.start("import", "/none")
    puller.job.process.kill()
    assert "signal 9" in finished(puller).lines[-1]
