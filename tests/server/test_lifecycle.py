"""A request's life on the server: the queue, waiting, leaving, failing and shutting down."""

import json
import re
import signal
import subprocess
from contextlib import contextmanager

import openai
import pytest

from gemkiln import Load
from gemkiln.cli import choice
from gemkiln.server import relay
from gemkiln.server.registry import _folder
from gemkiln_export.starter.jobs import tool
from tests.support.scripted import Scripted, Watched, certain, saying
from tests.support.serving import openai_client, plain_client, running, sending, wait_until
from tests.support.small_models import picture
from tests.support.tools import GEMKILN, in_process

CHAT = "/v1/chat/completions"
HELLO = {"model": "gemkiln", "messages": [{"role": "user", "content": "A private matter"}]}


def test_a_full_queue_is_429_and_a_waiting_stream_is_kept_alive(bundles, monkeypatch):
    monkeypatch.setattr(relay, "KEEP_ALIVE_SECONDS", 0.02)
    app = Watched(bundles(), slots=1, max_queue=0)
    app.running.clear()
    with running(app) as address, plain_client(address) as client:
        with client.stream("POST", CHAT, json=HELLO | {"stream": True, "max_tokens": 3}) as held:
            lines = filter(None, held.iter_lines())
            assert [next(lines)[:6] for _ in range(4)] == ["data: ", *[": keep"] * 3]
            for route, body in ((CHAT, HELLO | {"stream": True}), ("/v1/fill", {"text": "[_]"})):
                busy = client.post(route, json=body)
                assert (busy.status_code, busy.json()["error"]["type"]) == (429, "rate_limit_error")
                assert int(busy.headers["Retry-After"]) > 0
            assert client.get("/health").is_success
            app.running.set()
            assert list(lines)[-1] == "data: [DONE]"
        assert client.post(CHAT, json=HELLO | {"max_tokens": 1}).is_success


@pytest.mark.parametrize(
    "route, body",
    [
        (CHAT, HELLO),
        (CHAT, HELLO | {"stream": True}),
        (CHAT, HELLO | {"n": 9}),
        ("/v1/messages", HELLO | {"stream": True}),
        ("/v1/fill", {"text": "[_]"}),
    ],
)
def test_a_client_that_leaves_ends_its_work(bundles, route, body):
    app = Watched(bundles())
    app.running.clear()
    with running(app) as address:
        with sending(address, route, json.dumps(body).encode()):
            assert app.runner.has_work.wait(60)
        wait_until(lambda: app.load == Load(running=0, waiting=0))
        app.running.set()
    assert len(app.batches) == 1


@pytest.mark.parametrize(
    "route, body, beat",
    [("/v1/messages", HELLO, "ping"), ("/v1/responses", {"input": "Hi"}, "response.in_progress")],
)
def test_a_protocol_with_named_events_has_its_own_keep_alive(
    bundles, monkeypatch, route, body, beat
):
    monkeypatch.setattr(relay, "KEEP_ALIVE_SECONDS", 0.02)
    app = Watched(bundles())
    app.running.clear()
    body = body | {"stream": True, "max_tokens": 1, "max_steps": 1}
    with (
        running(app) as address,
        plain_client(address) as client,
        client.stream("POST", route, json=body) as held,
    ):
        names = (line[7:] for line in held.iter_lines() if line.startswith("event: "))
        assert [next(names) for _ in range(5)][2:] == [beat] * 3
        app.running.set()
        assert list(names)[-1] in ("message_stop", "response.incomplete")


@pytest.mark.parametrize("canvas_length", [1, 2, 3, 256])
def test_two_calls_stream_with_their_indices_and_the_whole_replys_arguments(bundles, canvas_length):
    said = '<|tool_call>call:a{city:<|"|>答<|"|>}<tool_call|><|tool_call>call:b{}<tool_call|>'
    tools = [tool("a"), tool("b")]
    request = HELLO | {"tools": tools, "seed": 1, "extra_body": {"canvas_length": canvas_length}}
    with running(saying(bundles(), said)) as address, openai_client(address) as client:
        whole = client.chat.completions.create(**request).choices[0].message.tool_calls
        chunks = client.chat.completions.create(**request, stream=True)
        streamed = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert [call.model_dump() for call in streamed] == [
        call.model_dump() | {"index": index} for index, call in enumerate(whole)
    ]
    assert [json.loads(call.function.arguments) for call in whole] == [{"city": "答"}, {}]


def test_a_fault_of_the_model_is_an_error_streamed_or_not(bundles):
    broken = Scripted(bundles(), lambda canvas: certain(canvas.ids, float("nan")))
    with running(broken) as address, openai_client(address) as client:
        with pytest.raises(openai.InternalServerError, match="not numbers"):
            client.chat.completions.create(**HELLO)
        with pytest.raises(openai.APIError, match="not numbers"):
            list(client.chat.completions.create(**HELLO, stream=True))


@contextmanager
def server_process(*arguments):
    command = [*GEMKILN, "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            found = (re.search(r"Serving .* at (http://\S+)", line) for line in process.stdout)
            yield process, next(filter(None, found))[1]
        finally:
            process.kill()


def test_sigterm_finishes_what_runs_refuses_the_rest_and_exits(bundles, own_home):
    request = HELLO | {"stream": True, "mode": "autoregressive", "temperature": 0}
    with (
        server_process(bundles(), "--drain-seconds", 4) as (process, address),
        plain_client(address) as client,
    ):
        with (
            client.stream("POST", CHAT, json=request | {"max_tokens": 150}) as short,
            client.stream("POST", CHAT, json=request) as endless,
        ):
            process.send_signal(signal.SIGTERM)
            wait_until(lambda: client.get("/health").status_code == 503)
            assert client.post(CHAT, json=HELLO).json()["error"]["code"] == "shutting_down"
            finished, cut = short.read().decode(), endless.read().decode()
        assert process.wait(60) == 0
        assert process.stdout.read() == ""
    assert ('"finish_reason":"length"' in finished, "shutting_down" in finished) == (True, False)
    assert "shutting_down" in cut.splitlines()[-4]
    assert not list(_folder().iterdir())


def test_chat_uses_a_server_that_has_its_model(bundles, own_home, tmp_path, monkeypatch):
    picture(40, 30).save(tmp_path / "photo.jpg")
    (tmp_path / "schema.json").write_text('{"enum": ["a", "b"]}')
    asked = ["chat", bundles(), "-p", "Hi", "--seed", 1, "--max-tokens", 20, "--max-steps", 2]
    requests = [
        [*asked, "--image", tmp_path / "photo.jpg"],
        [*asked, "--schema", tmp_path / "schema.json"],
    ]
    alone = [in_process(*request) for request in requests]
    with server_process(bundles(), "--api-key", "sesame") as (process, _):
        [record] = _folder().glob("*.json")
        assert (record.stat().st_mode & 0o777, "sesame" in record.read_text()) == (0o600, False)
        for flags in (["--local"], ["--context", 500]):
            assert "Using the server" not in in_process(*asked, *flags).stderr
        assert (
            "Using the server" not in in_process("chat", bundles("plain", "q4"), *asked[2:]).stderr
        )
        with monkeypatch.context() as patch:
            patch.setattr(choice, "Appliance", None)
            patch.setenv("http_proxy", "http://127.0.0.1:1")
            served = [in_process(*request) for request in requests]
            assert (
                "is for denoising"
                in in_process(*asked, "--mode", "autoregressive", expect=1).stderr
            )
        assert [done.stdout for done in served] == [done.stdout for done in alone]
        assert "20 tokens, 4 steps" in served[0].stderr
        process.kill()
        process.wait()
    assert "Using the server" not in in_process(*asked).stderr
    assert not list(_folder().iterdir())


def test_batch_read_and_fill_give_through_a_server_what_they_give_alone(
    bundles, own_home, tmp_path, monkeypatch
):
    picture(40, 30).save(photo := tmp_path / "photo.jpg")
    (notes := tmp_path / "notes.txt").write_text("Some notes")
    nothing = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    tool = {"type": "function", "function": {"name": "f", "parameters": nothing, "strict": True}}
    lines = [
        {"prompt": "What?", "images": [str(photo)], "image_tokens": 70, "logprobs": True},
        {"messages": [{"role": "user", "content": [{"type": "file", "file": str(notes)}]}]},
        {"prompt": "Call", "tools": [tool], "tool_choice": "required", "max_tokens": 99},
        *[f"Prompt {number}" for number in range(12)],
    ]
    (job := tmp_path / "job.jsonl").write_text("\n".join(map(json.dumps, lines)))
    commands = [
        ["batch", bundles(), "-i", job, "--max-tokens", 9, "--max-steps", 2],
        ["read", bundles(), "-q", "Is it? | yes | no", "--image", photo, "--json"],
        ["fill", bundles(), "--text", "One [___] two", "--image", photo, "--max-steps", 2],
    ]

    def printed():
        batch, *others = (in_process(*command, "--seed", 1).stdout for command in commands)
        return [json.loads(line) | {"stats": None} for line in batch.splitlines()], others

    alone = printed()
    assert alone[0][0]["logprobs"] and alone[0][2]["tool_calls"]
    with server_process(bundles(), "--slots", 2, "--max-queue", 1, "--default", "top_k=1"):
        monkeypatch.setattr(choice, "Appliance", None)
        assert printed() == alone
