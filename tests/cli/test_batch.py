"""`batch` gives what the Python API gives, for every form of input, and goes on after a stop."""

import json
import re
import signal
import subprocess
import time

import pytest
from openai.types.chat import ChatCompletion

from gemkiln import Appliance
from gemkiln.cli.batch.output import resumed
from tests.support.small_models import picture
from tests.support.tools import GEMKILN, in_process

pytestmark = pytest.mark.usefixtures("own_home")
SHORT = ["--max-tokens", 12, "--max-steps", 2, "--canvas-length", 5, "--seed", 5]
OPTIONS = {"max_tokens": 12, "max_steps": 2, "canvas_length": 5, "seed": 5}


@pytest.fixture(scope="module")
def appliance(bundles):
    with Appliance(bundles()) as opened:
        yield opened


def rows_of(text):
    return [json.loads(line) for line in text.splitlines()]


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


PROMPTS = ["Où est la gare, s'il vous plaît ?", "Ça coûte 5 £ à Zürich, déjà payé."]


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.txt", "\r\n".join(PROMPTS).encode("utf-16")),
        ("a.txt", "\r".join(PROMPTS).encode("cp1252")),
        ("a.json", json.dumps(PROMPTS).encode()),
        ("a.JSON", json.dumps([{"prompt": p} for p in PROMPTS], indent=2).encode("utf-16")),
        ("a.json", "\n".join(map(json.dumps, PROMPTS)).encode()),
        ("a.jsonl", json.dumps([[{"role": "user", "content": p}] for p in PROMPTS]).encode()),
        (None, json.dumps(PROMPTS, indent=1)),
    ],
)
def test_every_form_gives_the_replies_of_the_clean_file(
    appliance, bundles, tmp_path, name, content
):
    if name:
        (tmp_path / name).write_bytes(content)
    source = ["-i", tmp_path / name] if name else []
    done = in_process("batch", bundles(), *source, *SHORT, stdin="" if name else content)
    assert [row["text"] for row in rows_of(done.stdout)] == [
        appliance.chat(prompt, **OPTIONS).text for prompt in PROMPTS
    ]


@pytest.mark.parametrize(
    "name, content, prompt",
    [
        ("a.txt", "[1, 2]", "[1, 2]"),
        ("a.txt", '["a", "b"]', '["a", "b"]'),
        ("a.json", json.dumps([{"role": "user", "content": "Hi"}], indent=1), "Hi"),
        ("a.json", json.dumps({"prompt": "Hi"}, indent=1), "Hi"),
    ],
)
def test_one_request_is_not_taken_for_many(appliance, bundles, tmp_path, name, content, prompt):
    (tmp_path / name).write_text(content)
    [row] = rows_of(in_process("batch", bundles(), "-i", tmp_path / name, *SHORT).stdout)
    assert row["text"] == appliance.chat(prompt, **OPTIONS).text


def test_a_broken_json_file_is_refused_as_a_whole(tmp_path):
    (tmp_path / "a.json").write_text('[\n"One",\n"Two"\n"Three"\n]')
    said = in_process("batch", "nowhere", "-i", tmp_path / "a.json", expect=1).stderr
    assert "not valid JSON: Expecting ',' delimiter: line 4" in said


def test_ids_are_kept_and_the_schema_holds(bundles, tmp_path):
    (tmp_path / "schema.json").write_text('{"enum": ["a", "b"]}')
    lines = [{"id": 7, "prompt": "One"}, {"custom_id": "x", "prompt": "Two"}, {"id": "bad"}]
    command = ["batch", bundles(), "--jsonl", "--schema", tmp_path / "schema.json", *SHORT]
    done = in_process(*command, stdin="\n".join(map(json.dumps, lines)), expect=1)
    one, two, bad = rows_of(done.stdout)
    assert (one["id"], two["custom_id"], bad["id"], "error" in bad) == (7, "x", "bad", True)
    assert {json.loads(row["text"]) for row in (one, two)} <= {"a", "b"}


def test_an_openai_batch_file_gets_openais_rows(appliance, bundles):
    body = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "Hi"}]}
    line = {"method": "POST", "url": "/v1/chat/completions"}
    lines = [
        line | {"custom_id": "a", "body": body | {"max_completion_tokens": 7, "n": 2}},
        line | {"custom_id": "b", "body": {"messages": "Hi"}},
        {"custom_id": "c", "url": "/v1/embeddings", "body": {"input": "Hi"}},
    ]
    done = in_process("batch", bundles(), *SHORT, stdin="\n".join(map(json.dumps, lines)), expect=1)
    good, broken, other = rows_of(done.stdout)
    assert (good["custom_id"], good["error"], good["response"]["status_code"]) == ("a", None, 200)
    choices = ChatCompletion.model_validate(good["response"]["body"]).choices
    assert [choice.message.content for choice in choices] == [
        appliance.chat("Hi", **OPTIONS | {"max_tokens": 7, "seed": seed}).text for seed in (5, 6)
    ]
    assert (broken["response"], "messages" in broken["error"]["message"]) == (None, True)
    assert "cannot use '/v1/embeddings'" in other["error"]["message"]


def test_after_a_kill_no_reply_is_lost_or_doubled(appliance, bundles, tmp_path):
    prompts = [f"Prompt {number % 50}" for number in range(150)]
    source, output = tmp_path / "prompts.txt", tmp_path / "replies.jsonl"
    source.write_text("\n".join(prompts))
    command = ["batch", bundles(), "-i", source, "-o", output, *SHORT]
    with subprocess.Popen([*GEMKILN, *map(str, command)], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (output.exists() and output.stat().st_size):
            time.sleep(0.002)
        process.kill()
    before = output.read_text()
    assert (process.returncode, 0 < before.count("\n") < 150) == (-signal.SIGKILL, True)
    output.write_text(before + before[:20])  # as if it had been killed within a row
    assert "already answered" in in_process(*command).stderr
    assert output.read_text().startswith(before)
    due = {prompt: appliance.chat(prompt, **OPTIONS).text for prompt in set(prompts)}
    assert [(row["line"], row["text"]) for row in rows_of(output.read_text())] == [
        (number, due[prompt]) for number, prompt in enumerate(prompts, 1)
    ]
    assert "150 of 150" in in_process("batch", "nowhere", *command[2:]).stderr
    assert sorted(tmp_path.iterdir()) == [source, output]


def test_a_second_run_asks_only_what_failed_or_is_new(bundles, tmp_path):
    command = ["batch", bundles(), "--jsonl", "-o", output := tmp_path / "out.jsonl", *SHORT]
    in_process(*command, stdin='"One"\n"Two\n"Three"', expect=1)
    one, _, three = output.read_text().splitlines()
    in_process(*command, stdin='"New"\n"Three"\n"Two"\n "One"')
    assert output.read_text().splitlines()[:2] == [one, three]
    assert [row["line"] for row in rows_of(output.read_text())[2:]] == [1, 3]


def test_replies_from_before_a_schema_do_not_pass_for_its_answers(bundles, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"enum": ["a", "b"]}')
    free, held = (["batch", bundles(), "-o", tmp_path / name, *SHORT] for name in ("a", "b"))
    in_process(*free, stdin="Hi")
    assert "another --schema" in in_process(*free, "--schema", schema, stdin="Hi", expect=1).stderr
    in_process(*held, "--schema", schema, stdin="Hi")
    assert "1 of 1" in in_process(*held, "--schema", schema, stdin="Hi").stderr


@pytest.mark.parametrize(
    "content, message",
    [
        ("My notes", "Line 1 of .* is no row of a batch"),
        ('{"prompt": "Hi"}\n', "is no row of a batch"),
        ('{"line": 1, "text": "Hello", "digest": "0"}\n', "that the input does not have"),
    ],
)
def test_a_file_of_something_else_is_left_as_it_is(tmp_path, content, message):
    (output := tmp_path / "out.jsonl").write_text(content)
    said = in_process("batch", "nowhere", "-o", output, stdin="Hi", expect=1).stderr
    assert re.search(message, said)
    assert output.read_text() == content


def test_two_batches_cannot_write_one_file(tmp_path):
    with resumed(tmp_path / "out.jsonl", []):
        said = in_process("batch", "nowhere", "-o", tmp_path / "out.jsonl", stdin="Hi", expect=1)
    assert "Another batch is writing" in said.stderr
