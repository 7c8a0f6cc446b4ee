"""No request to the server can hurt another. These tests count work, and time nothing."""

import base64
import json
import re
import threading
from contextlib import ExitStack

import psutil
import pytest

from gemkiln.server import body_memory, limits
from gemkiln.server.protocols import protocol
from tests.support.preparing import pdf, plan_for_preparing, watch_decoding
from tests.support.scripted import saying
from tests.support.serving import plain_client, running, sending, wait_until

CHAT = "/v1/chat/completions"


def asking(content, **fields):
    return {"messages": [{"role": "user", "content": content}], **fields}


def with_file(content, header="", **fields):
    file = {"file_data": header + base64.b64encode(content).decode(), "filename": "a"}
    return asking([{"type": "file", "file": file}], **fields)


def gauge(client, name):
    return float(re.search(rf"^gemkiln_{name} (\S+)", client.get("/metrics").text, re.M)[1])


@pytest.fixture(scope="module")
def client(bundles):
    with pytest.MonkeyPatch.context() as patch:
        plan_for_preparing(patch, 1_200_000_000)
        appliance = saying(bundles(), "Ok", context=4096)
    with running(appliance) as address, plain_client(address) as opened:
        opened.address, opened.appliance = address, appliance
        yield opened


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_hang_up_end_the_drawing_and_a_chat_does_not_wait(client, monkeypatch, stream):
    (decoding := watch_decoding(monkeypatch)).going.clear()
    body = json.dumps(with_file(pdf(40), image_tokens=70, stream=stream)).encode()
    with ExitStack() as clients:
        clients.callback(decoding.going.set)
        clients.callback(wait_until, lambda: gauge(client, "requests_preparing") <= 2)
        for _ in range(4):
            clients.enter_context(sending(client.address, CHAT, body))
        wait_until(lambda: len(decoding.sizes) == 2 and gauge(client, "requests_preparing") == 4)
        assert 0 < gauge(client, "preparation_bytes") <= gauge(client, "preparation_limit_bytes")
        assert client.post(CHAT, json=asking("Hi")).status_code == 200
    wait_until(
        lambda: gauge(client, "requests_preparing") == gauge(client, "preparation_bytes") == 0
    )
    assert len(decoding.sizes) < 8
    assert not [c for c in psutil.Process().children() if "pdf_worker" in "".join(c.cmdline())]


def test_health_is_answered_while_a_body_is_parsed(client, monkeypatch):
    parsing, answered, parse = threading.Event(), threading.Event(), limits.parse_body

    def held(content):
        parsing.set()
        assert answered.wait(60)
        return parse(content)

    monkeypatch.setattr(limits, "parse_body", held)
    with sending(client.address, CHAT, json.dumps(asking("Hi")).encode()) as connection:
        assert parsing.wait(60) and client.get("/health").status_code == 200
        answered.set()
        assert connection.recv(99).startswith(b"HTTP/1.1 200")


def test_a_long_list_of_wrong_parts_is_refused_at_its_first(client, monkeypatch):
    faults, explain = [], protocol.invalid_body
    monkeypatch.setattr(
        protocol, "invalid_body", lambda *e: faults.append(e[1].error_count()) or explain(*e)
    )
    assert client.post(CHAT, json=asking([0] * 200_000)).status_code == 400
    assert max(faults) < 20


def test_too_many_objects_are_refused_while_they_are_parsed(client):
    response = client.post(CHAT, json=asking([{}] * (limits.MOST_OBJECTS + 1)))
    assert (response.status_code, "JSON objects" in response.text) == (413, True)


def test_bodies_wait_for_memory_and_a_client_that_stalls_loses_its_share(client, monkeypatch):
    monkeypatch.setattr(body_memory, "SLOWEST_BYTES_PER_SECOND", 10**12)
    bodies, begun = client.appliance._stage.bodies, b" " * 70_000
    with ExitStack() as clients:
        for _ in range(5):
            clients.enter_context(sending(client.address, CHAT, begun, limits.MOST_BODY_BYTES))
        wait_until(lambda: bodies.waiting == 2)
        assert bodies.used == 3 * body_memory.COPIES * limits.MOST_BODY_BYTES
        assert client.post(CHAT, content=begun + json.dumps(asking("Hi")).encode()).is_success
    wait_until(lambda: bodies.used == bodies.waiting == 0)
    monkeypatch.setattr(body_memory, "PATIENCE_SECONDS", 0.01)
    with sending(client.address, CHAT, begun, 99_000) as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 408")


def test_a_data_url_names_its_files_encoding(client):
    def prompt_tokens(body):
        return client.post(CHAT, json=body).json()["usage"]["prompt_tokens"]

    named = with_file("£5".encode("cp037"), "data:text/csv;charset=cp037;base64,")
    assert prompt_tokens(named) == prompt_tokens(with_file("£5".encode()))
    response = client.post(CHAT, json=with_file(b"\xa35", "data:;charset=utf-8;base64,"))
    assert (response.status_code, "is not utf-8" in response.text) == (400, True)
