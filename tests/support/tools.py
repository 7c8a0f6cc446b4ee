"""What some tests need from outside the Python environment."""

import io
import os
import shutil
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import pytest

from gemkiln.cli.main import execute

ROOT = Path(__file__).resolve().parents[2]
MISSING = " is missing"
GEMKILN = [sys.executable, "-m", "gemkiln"]
REAL_GPU = pytest.param("real_gpu", marks=pytest.mark.gpu)


def lacking(what):
    message = what + MISSING
    (pytest.fail if os.environ.get("CI") else pytest.skip)(message)


def program(name):
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return shutil.which(name, path=search) or lacking(name)


def run(*command, expect=0, **options):
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    done = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, **options
    )
    assert done.returncode == expect, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def in_process(*arguments, expect=0, stdin=""):
    """As `run(*GEMKILN, ...)`, without the seconds that a new Python takes to import things."""
    out, err, status = io.StringIO(), io.StringIO(), 0
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(out), redirect_stderr(err):
        patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        patch.setattr("gemkiln.cli.inputs.select", SimpleNamespace(select=lambda *files: files))
        try:
            execute([str(word) for word in arguments])
        except SystemExit as stop:
            status = stop.code
    assert status == expect, out.getvalue() + err.getvalue()
    return SimpleNamespace(stdout=out.getvalue(), stderr=err.getvalue())
