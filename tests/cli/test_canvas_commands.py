"""`read`, `fill` and `batch` give what the Python API gives."""

import json
from dataclasses import asdict

import pytest

from gemkiln import Appliance
from tests.support.small_models import picture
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


def test_batch_answers_each_line_of_a_file_as_windows_saves_it(appliance, bundles, tmp_path):
    prompts = ["One", '"Two"', "Three\u2028more"]
    (tmp_path / "prompts.txt").write_bytes("\r\n\r\n".join(prompts).encode("utf-8-sig"))
    done = in_process("batch", bundles(), "--input", tmp_path / "prompts.txt", *SHORT)
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(row["line"], row["text"], len(row["stats"]["canvases"])) for row in rows] == [
        (1 + 2 * n, appliance.chat(prompt, **OPTIONS).text, 3) for n, prompt in enumerate(prompts)
    ]
    assert "Answering: 100%" in done.stderr


def test_batch_goes_on_past_bad_lines_of_json(appliance, bundles, tmp_path):
    picture(9, 9).save(tmp_path / "a.png")
    request = {"prompt": "What?", "images": [str(tmp_path / "a.png")], "image_tokens": 70}
    lines = ["{", json.dumps(request), "7", '{"prompt": "Hi", "self": 1}']
    done = in_process("batch", bundles(), "--jsonl", *SHORT, stdin="\n".join(lines), expect=1)
    broken, good, number, unknown = map(json.loads, done.stdout.splitlines())
    assert good["text"] == appliance.chat(**request, **OPTIONS).text
    assert "not valid JSON" in broken["error"]
    assert "must be a string" in number["error"]
    assert "no option 'self'" in unknown["error"]
    assert "3 of 4 prompts failed" in done.stderr


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("read nowhere -q Spam?", "too few labels"),
        ("fill nowhere --text whole", "no gap"),
        ("batch nowhere", "no prompts"),
        ("batch nowhere -i absent.txt", "Cannot read absent.txt"),
        ("chat {bundle} -p Hi --cache-bits 4", "Give 8"),
        ("chat {bundle} -p Hi --memory-gb 0.001", "1.0 MB of memory is available"),
    ],
)
def test_a_mistake_gets_one_line(bundles, arguments, message):
    [line] = in_process(*arguments.format(bundle=bundles()).split(), expect=1).stderr.splitlines()
    assert message in line
