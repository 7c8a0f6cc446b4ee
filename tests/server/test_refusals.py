"""What the server refuses, and that it says so in OpenAI's shape."""

import base64
import io
import json

import pytest
from PIL import Image

from gemkiln.server import limits
from gemkiln.server.access import Access
from gemkiln.server.errors import Refusal
from tests.support.hub import running_hub
from tests.support.scripted import saying
from tests.support.serving import plain_client, running

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture(scope="module")
def client(bundles):
    appliance = saying(bundles(), "Hi")
    with (
        running(appliance, with_page=True, origins=("app://notes",)) as address,
        plain_client(address) as plain,
    ):
        plain.appliance = appliance
        yield plain


def fault_of(response, status):
    assert response.status_code == status, response.text
    [(name, fault)] = response.json().items()
    assert (name, set(fault)) == ("error", {"message", "type", "param", "code"})
    return fault


def parts(*content):
    return {"messages": [{"role": "user", "content": list(content)}]}


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def data_url(size=(2, 2)):
    Image.new("1", size).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


@pytest.mark.parametrize(
    "fields, param",
    [
        ({"n": 0}, "n"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"max_denoising_steps": 0}, "max_denoising_steps"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_tokens": 3, "max_completion_tokens": 4}, "max_completion_tokens"),
        ({"reasoning_effort": "none", "thinking": True}, "reasoning_effort"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"stream_canvas": True}, "stream_canvas"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": ""}]}, "messages[0].role"),
        (parts({"type": "input_audio"}), "messages[0].content[0]"),
        (parts({"type": "text"}), "messages[0].content[0].text"),
    ],
)
def test_a_parameter_that_cannot_be_honoured_is_named(client, fields, param):
    fault = fault_of(client.post(CHAT, json=HELLO | fields), 400)
    assert (fault["param"], fault["type"]) == (param, "invalid_request_error")


def test_what_asks_for_nothing_is_taken_under_any_content_type(client):
    neutral = {
        "n": 1,
        "presence_penalty": 0,
        "logit_bias": {},
        "user": "me",
        "stop": None,
        "model": "gemkiln",
    }
    response = client.post(
        CHAT, content=json.dumps(HELLO | neutral | {"response_format": {"type": "text"}})
    )
    assert response.json()["choices"][0]["message"]["content"] == "Hi"


@pytest.mark.parametrize(
    "body, status, message",
    [
        (b"", 400, "must be a JSON object"),
        (b"[]", 400, "must be a JSON object"),
        (b"{\xff", 400, "not valid JSON"),
        (b'{"temperature": NaN}', 400, "NaN is no JSON number"),
        (rb'{"messages": [{"role": "user", "content": "\ud800"}]}', 400, "nicode"),
        (rb'{"\ud800": 1, "messages": [{"role": "user", "content": ""}]}', 400, ""),
        (b"[" * 70 + b"]" * 70, 400, "more than 64 deep"),
        (b"[" * 100_000, 400, "more than 64 deep"),
        (b"[" + b"0," * limits.MOST_VALUES + b"0]", 413, "commas"),
        (
            json.dumps(parts({"type": "text", "text": "a" * limits.MOST_CHARACTERS})),
            413,
            "characters",
        ),
        (json.dumps(parts(*[image(data_url())] * 65)), 413, "64 pictures"),
        (json.dumps(parts(*[image(data_url((9000, 9000)))] * 7)), 413, "pixels"),
        (json.dumps(parts(image("data:image/png;base64,AAAA"))), 400, "not an image"),
    ],
    ids=range(13),
)
def test_a_bad_or_large_body_is_refused_before_the_model_runs(client, body, status, message):
    segments = len(client.appliance.segments)
    assert message in fault_of(client.post(CHAT, content=body), status)["message"]
    assert len(client.appliance.segments) == segments


@pytest.mark.parametrize("route", [CHAT, "/gradio_api/queue/join"])
@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_over_the_limit_is_refused_with_or_without_a_length(
    client, monkeypatch, route, chunked
):
    monkeypatch.setattr(limits, "MOST_BODY_BYTES", 1000)
    response = client.post(route, content=iter([b" " * 600] * 2) if chunked else b" " * 1200)
    assert (response.status_code, "1,000 bytes" in response.text) == (413, True)


def test_no_request_reads_a_file_or_fetches_an_address(client, tmp_path):
    Image.new("RGB", (9, 9)).save(path := tmp_path / "private.png")
    with running_hub({}, tmp_path) as elsewhere:
        visits = []
        elsewhere.verify_request = lambda *visit: visits.append(visit)
        url = f"{elsewhere.address}/a/b.png"
        for name in (str(path), path.as_uri(), url):
            for route, body in (
                (CHAT, parts(image(name))),
                (CHAT, parts({"type": "image", "image": name})),
                (CHAT, HELLO | {"images": [name]}),
                (CHAT, HELLO | {"schema": {"$ref": name}}),
                ("/v1/read", {"questions": {"a": ["b", "c"]}, "images": [name]}),
                (
                    "/v1/fill",
                    {"text": "[_]", "prompt": parts({"type": "image", "image": name})["messages"]},
                ),
            ):
                fault_of(client.post(route, json=body), 400)
            for file in ({"path": name}, {"path": name, "meta": {"_type": "gradio.FileData"}}):
                event = {
                    "data": [{"text": "", "files": [file]}, None, 70, False],
                    "fn_index": 0,
                    "session_hash": "a",
                }
                for route in ("queue/join", "run/predict", "call/answer"):
                    assert client.post(f"/gradio_api/{route}", json=event).status_code == 403
            for route in ("file=", "proxy=", "file/"):
                assert client.get(f"/gradio_api/{route}{name}").status_code == 403
    assert not visits


@pytest.mark.parametrize("route", ["/v1/models", "/", "/health"])
def test_foreign_hosts_and_origins_are_refused(client, route):
    port = client.base_url.port
    for host in ("example.org", f"localhost.example.org:{port}", "192.0.2.1", "a@localhost", "["):
        assert "--allow-host" in fault_of(client.get(route, headers={"Host": host}), 403)["message"]
    for origin in ("https://example.org", "null", "http://127.0.0.1:1", "app://other"):
        response = client.get(route, headers={"Origin": origin})
        assert "--allow-origin" in fault_of(response, 403)["message"]
        assert "access-control-allow-origin" not in response.headers
    for host in (f"localhost:{port}", "[::1]:8000", "127.0.0.1"):
        assert client.get(route, headers={"Host": host, "Origin": f"http://{host}"}).is_success
    allowed = client.get(route, headers={"Origin": "app://notes"})
    assert allowed.headers["access-control-allow-origin"] == "app://notes"


def test_off_loopback_it_answers_to_addresses_and_its_own_names(monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "Spark.lab")
    access = Access("key", loopback=False, hosts=("chat.example.org",))
    for host in ("192.0.2.1:7860", "spark", "spark.local:80", "spark.lab.", "chat.example.org"):
        access.check_host(host)
    access.check_origin("https://chat.example.org", "127.0.0.1:7860")
    with pytest.raises(Refusal):
        access.check_host("spark.example.org")


def test_a_key_guards_all_but_health(bundles):
    with running(saying(bundles(), "Hi"), key="sésame") as address, plain_client(address) as client:
        for route in ("/v1/models", "/metrics", "/openapi.json", "/v1/nothing"):
            for headers in (
                {},
                {"Authorization": "Bearer wrong"},
                {"Authorization": "sésame".encode()},
            ):
                assert (
                    fault_of(client.get(route, headers=headers), 401)["code"] == "invalid_api_key"
                )
        fault_of(client.post(CHAT, json=HELLO), 401)
        assert client.post(
            CHAT, json=HELLO, headers={"Authorization": "Bearer sésame".encode()}
        ).is_success
        assert client.get("/health").json() == {"status": "ok"}


def test_a_wrong_route_or_method_gets_the_apis_error(client):
    fault_of(client.post("/v1/embeddings", json={}), 404)
    fault_of(client.get(CHAT), 405)
