"""Installed into a clean environment without torch, away from the checkout."""

import shutil
import sys
import tempfile
import urllib.request
from pathlib import Path

import pytest

from tests.support.browser import serving
from tests.support.small_models import picture
from tests.support.tools import ROOT, run

pytestmark = pytest.mark.install


@pytest.fixture(scope="module")
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        run(sys.executable, "-m", "venv", Path(folder) / "clean env")
        yield Path(folder)


@pytest.fixture(scope="module")
def repository(scratch):
    """The working tree as a repository of its own, so that uncommitted changes count."""
    copy = scratch / "repository"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "dist", "__pycache__"))
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        run(*git, *command)
    return copy


def test_from_git_and_without_nvcc_it_exports_chats_and_serves(
    scratch, repository, checkpoints, tmp_path, own_home, monkeypatch
):
    monkeypatch.setenv("GEMKILN_CUDA", "OFF")
    monkeypatch.setenv("SKBUILD_CMAKE_BUILD_TYPE", "None")  # optimising would double the build
    pip = [scratch / "clean env/bin/python", "-m", "pip"]
    run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, f"git+{repository.as_uri()}")
    [wheel] = tmp_path.glob("gemkiln-*-py3-none-*.whl")
    run(*pip, "install", "--no-compile", wheel)
    gemkiln = scratch / "clean env/bin/gemkiln"

    picture(30, 20).save(tmp_path / "photo.png")
    run(gemkiln, "export", checkpoints("wide"), "-o", "model", cwd=tmp_path)
    options = ["-p", "What?", "--image", "photo.png", "--max-tokens", "9", "--max-steps", "2"]
    options += ["--seed", "1"]
    assert "9 tokens, 2 steps" in run(gemkiln, "chat", "model", *options, cwd=tmp_path).stderr
    no_torch = run(
        gemkiln, "verify", "model", "--against", checkpoints("wide"), cwd=tmp_path, expect=1
    )
    assert "needs PyTorch" in no_torch.stderr
    first_run = run(gemkiln, "chat", "starter", "-p", "Spell kiln", "--seed", "1", cwd=tmp_path)
    assert first_run.stdout == "Letters: K I L N\n"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with serving(tmp_path / "model", command=[gemkiln]) as address:
        for route, words in (("", b"New chat"), ("page/static/main.js", b"function start")):
            with direct.open(f"{address}/{route}") as page:
                assert words in page.read()
