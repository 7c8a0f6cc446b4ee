"""What the owner sets: defaults, aliases and strictness."""

import json
import shutil

import pytest

from gemkiln import Appliance
from gemkiln.server.policy import Policy, read_defaults
from tests.support.scripted import saying
from tests.support.serving import plain_client, running
from tests.support.tools import in_process

CHAT = "/v1/chat/completions"
COUNT = {"messages": [{"role": "user", "content": "Count from 1 to 9"}]}


@pytest.fixture(scope="module")
def client():
    settings = ["thinking=true", "max-steps=5", 'stop=" 7"', "min_p=0.1", "draft_tokens=2"]
    policy = Policy(read_defaults(settings), ("gemma4", "org/name"), strict=True)
    appliance = Appliance("starter", context=512)
    with (
        running(appliance, policy=policy, own_token="own") as address,
        plain_client(address) as plain,
    ):
        yield plain


def said(response):
    assert response.is_success, response.text
    message = response.json()["choices"][0]["message"]
    return message["content"], "reasoning_content" in message


def test_defaults_hold_in_every_protocol_until_a_request_says_otherwise(client):
    assert said(client.post(CHAT, json=COUNT)) == ("Counting: 1 2 3 4 5 6", True)
    own = {"reasoning_effort": "none", "stop": " 3"}
    assert said(client.post(CHAT, json=COUNT | own)) == ("Counting: 1 2", False)
    message = client.post("/v1/messages", json=COUNT).json()
    assert (message["content"][0]["type"], message["stop_sequence"]) == ("thinking", " 7")
    response = client.post("/v1/responses", json={"input": COUNT["messages"]}).json()
    assert response["output"][0]["type"] == "reasoning"
    counted = client.post("/v1/messages/count_tokens", json=COUNT).json()
    assert counted["input_tokens"] == response["usage"]["input_tokens"]


@pytest.mark.parametrize(
    "route, body",
    [
        (CHAT, COUNT | {"mode": "autoregressive"}),
        (CHAT, COUNT | {"schema": {"enum": [1]}, "max_tokens": 3}),
        ("/v1/completions", {"prompt": "Hello"}),
        ("/v1/fill", {"text": "Counting: 3 [_] 5"}),
        ("/v1/read", {"questions": {"Red?": ["yes", "no"]}}),
    ],
)
def test_a_default_that_does_not_go_with_a_request_is_left_out(client, route, body):
    response = client.post(route, json=body)
    assert response.is_success, response.text


def test_gemkilns_own_commands_get_no_defaults(client):
    response = client.post(CHAT, json=COUNT, headers={"Authorization": "Bearer own"})
    assert said(response) == ("Counting: 1 2 3 4 5 6 7 8 9", False)


@pytest.mark.parametrize(
    "fields, param",
    [
        ({"store": True}, "store"),
        ({"typical_p": 0.5}, "typical_p"),
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"tools": [{"type": "web_search"}]}, "tools.web_search"),
    ],
)
def test_a_strict_server_refuses_what_it_would_ignore(client, fields, param):
    response = client.post(CHAT, json=COUNT | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert client.post(CHAT, json=COUNT | dict.fromkeys(fields)).is_success


def test_aliases_are_listed_and_served(client):
    names = [model["id"] for model in client.get("/v1/models").json()["data"]]
    assert names == ["starter", "gemma4", "org/name"]
    for name in names:
        assert client.get(f"/v1/models/{name}").json()["id"] == name
        assert client.post(CHAT, json=COUNT | {"model": name}).is_success


@pytest.mark.parametrize(
    "source, statuses",
    [
        ("google/diffusiongemma-26B-A4B-it", [200, 200, 404, 404]),
        ("/data/diffusiongemma-26B-A4B-it", [200, 200, 200, 404]),
    ],
)
def test_a_model_answers_to_its_hub_id(bundles, tmp_path, source, statuses):
    path = shutil.copytree(bundles(), tmp_path / "mine") / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"source": {"name": source}}))
    name = "diffusiongemma-26B-A4B-it"
    names = [f"google/{name}", f"google/{name.lower()}", f"other/{name}", "google/gemma-4-31B-it"]
    with running(saying(path.parent, "Hi")) as address, plain_client(address) as client:
        assert [client.post(CHAT, json=COUNT | {"model": n}).status_code for n in names] == statuses


@pytest.mark.parametrize(
    "setting, words",
    [("max_step=16", "Use max_steps"), ("thinking", "NAME=VALUE"), ("top_p=2", "top_p=2 cannot")],
)
def test_a_bad_default_stops_the_start(setting, words):
    assert words in in_process("serve", "starter", "--default", setting, expect=1).stderr


def test_a_default_that_plain_requests_cannot_use_is_pointed_out(bundles):
    with saying(bundles(), "Hi") as appliance:
        assert Policy({"max_steps": 3}).idle_default(appliance) is None
        assert "--default min_p" in Policy({"min_p": 0.1}).idle_default(appliance)
