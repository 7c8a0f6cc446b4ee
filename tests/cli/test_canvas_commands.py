"""`read` and `fill` give what the Python API gives."""

import json
from dataclasses import asdict

import pytest

from gemkiln import Appliance
from tests.support.tools import in_process

pytestmark = pytest.mark.usefixtures("own_home")
SHORT = ["--max-tokens", 12, "--max-steps", 2, "--canvas-length", 5, "--seed", 5]
OPTIONS = {"max_tokens": 12, "max_steps": 2, "canvas_length": 5, "seed": 5}


@pytest.fixture(scope="module")
def appliance(bundles):
    with Appliance(bundles()) as opened:
        yield opened


def test_read(appliance, bundles):
    questions = {"Spam?": ["yes", "no"], "Tone": ["warm", "very cold", "flat"]}
    command = [
        "read",
        bundles(),
        "-q",
        "Spam? | yes | no",
        "-q",
        "Tone|warm|very cold|flat",
        "--seed",
        1,
    ]
    answers = appliance.read("Buy now", questions, seed=1).answers
    assert json.loads(in_process(*command, "--json", stdin="Buy now").stdout) == [
        *map(asdict, answers)
    ]
    shown = in_process(*command, "--text", "Buy now").stdout.splitlines()
    assert (shown[0], shown[1].split()[-1], len(shown)) == ("Spam?", answers[0].label, 7)


def test_fill(appliance, bundles):
    expected = appliance.fill("a [___] b", "Go", max_steps=2, seed=1)
    done = in_process(
        "fill", bundles(), "-p", "Go", "--max-steps", 2, "--seed", 1, "--json", stdin="a [___] b\n"
    )
    assert json.loads(done.stdout) == {
        "text": expected.text,
        "gaps": expected.gaps,
        "settled": False,
    }
    assert "did not settle" in done.stderr


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("read nowhere -q Spam?", "too few labels"),
        ("fill nowhere --text whole", "no gap"),
        ("batch nowhere", "no prompts"),
        ("batch nowhere -i absent.txt", "Cannot read the file 'absent.txt'"),
        ("chat {bundle} -p Hi --cache-bits 4", "Give 8"),
        ("chat {bundle} -p Hi --memory-gb 0.001", "1.0 MB of memory is available"),
    ],
)
def test_a_mistake_gets_one_line(bundles, arguments, message):
    [line] = in_process(*arguments.format(bundle=bundles()).split(), expect=1).stderr.splitlines()
    assert message in line
