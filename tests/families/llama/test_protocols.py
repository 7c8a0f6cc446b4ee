"""A ChatML model behind each protocol, and under the page's settings."""

import json

import pytest

from gemkiln import Appliance
from gemkiln.families.chatml.format import QwenFormat
from gemkiln_ui.chat.settings import Settings
from tests.support.serving import plain_client, png_url, running

SCHEMA = {"type": "object", "properties": {"n": {"enum": ["1", "2"]}}, "required": ["n"]}
FUNCTION = {"name": "pick", "parameters": SCHEMA}
MESSAGES = [{"role": "user", "content": [{"type": "text", "text": "Pick"}]}]


@pytest.fixture(scope="module")
def post(llama_bundle):
    with running(Appliance(llama_bundle("ragged"), context=1024)) as url, plain_client(url) as http:
        yield lambda path, **body: http.post(f"/v1/{path}", json=body).json()


def test_each_protocol_returns_a_typed_call(post):
    tools = [{"type": "function", "function": FUNCTION}]
    chat = post(
        "chat/completions",
        messages=MESSAGES,
        tools=tools,
        tool_choice="required",
        parallel_tool_calls=False,
        seed=0,
    )
    tools = [{"type": "function", **FUNCTION}]
    response = post(
        "responses", input="Pick", tools=tools, tool_choice={"type": "function", "name": "pick"}
    )
    tools, choice = [{"name": "pick", "input_schema": SCHEMA}], {"type": "tool", "name": "pick"}
    message = post("messages", messages=MESSAGES, tools=tools, tool_choice=choice, max_tokens=200)
    for arguments in (
        json.loads(chat["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"]),
        json.loads(response["output"][-1]["arguments"]),
        message["content"][-1]["input"],
    ):
        assert arguments in ({"n": "1"}, {"n": "2"})


def test_a_completion_has_no_start_token_and_a_picture_is_refused(post):
    assert post("completions", prompt="abc", max_tokens=2)["usage"]["prompt_tokens"] == 3
    content = [{"type": "image_url", "image_url": {"url": png_url()}}]
    refusal = post("chat/completions", messages=[{"role": "user", "content": content}])
    assert "text" in refusal["error"]["message"]


def test_the_page_leaves_out_what_the_model_lacks(llama_bundle, monkeypatch):
    tools = json.dumps([{"type": "function", "function": FUNCTION}])
    settings = Settings(thinking=True, tools=tools, max_tokens="3")
    with Appliance(llama_bundle("ragged"), context=1024) as model:
        assert all(map(settings.options(model).get, ("thinking", "tools")))
        monkeypatch.setattr(QwenFormat, "can_think", False)
        monkeypatch.setattr(QwenFormat, "can_call", False)
        assert model.chat("Hi", **settings.options(model)).token_ids
