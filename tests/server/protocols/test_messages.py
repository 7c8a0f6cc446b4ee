"""Anthropic's Messages, through its own client."""

from typing import Literal

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support.scripted import Scripted, Stepped, certain
from tests.support.serving import KEY, events_of, plain_client, png_base64, running

ROUTE = "/v1/messages"
WEATHER = "What is the weather in Oslo?"
TOOL = {
    "name": "get_weather",
    "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}},
}
THINKING = {"type": "adaptive"}
PICTURE = {
    "type": "image",
    "source": {"type": "base64", "media_type": "image/png", "data": png_base64("green")},
}


class Look(BaseModel):
    colour: Literal["red", "blue"]


def anthropic_client(address, key=KEY):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=address, api_key=key, max_retries=0, http_client=direct)


@pytest.fixture(scope="module")
def client(starter):
    with anthropic_client(starter) as client:
        yield client


def text(words, **more):
    return {"type": "text", "text": words, **more}


def asking(*contents, **fields):
    roles = ("user", "assistant") * len(contents)
    messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
    return {"model": "starter", "max_tokens": 500, "messages": messages, **fields}


def test_a_streamed_chat(client):
    with client.messages.stream(**asking("Count from 1 to 60")) as stream:
        texts, final = list(stream.text_stream), stream.get_final_message()
    assert "".join(texts) == "Counting: " + " ".join(map(str, range(1, 61)))
    assert (len(texts) > 1, final.stop_reason) == (True, "end_turn")


def test_a_picture_question(client):
    message = client.messages.create(**asking([PICTURE, text("What colour is this?")]))
    assert message.content[0].text == "The main colour is green."


@pytest.mark.parametrize("stream", [False, True])
def test_the_sdks_tool_runner_finishes_a_loop_with_thinking(client, stream):
    @anthropic.beta_tool
    def get_weather(city: str) -> str:
        """The weather in a city."""
        return {"Oslo": "4 °C"}[city]

    asked = asking(WEATHER, tools=[get_weather], thinking=THINKING, stream=stream)
    turns = client.beta.messages.tool_runner(**asked)
    first, last = (turn.get_final_message() if stream else turn for turn in turns)
    assert [block.type for block in first.content] == ["thinking", "tool_use"]
    assert (first.stop_reason, last.content[-1].text) == ("tool_use", 'The weather is "4 °C".')
    assert last.usage.cache_read_input_tokens > 0


@pytest.mark.parametrize(
    "contents, fields, reason",
    [
        (["Count from 1 to 70"], {"stop_sequences": [" 41 42", "99"]}, "stop_sequence"),
        (["Count from 1 to 70"], {"max_tokens": 40}, "max_tokens"),
        (["Sort 3 1 4"], {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "end_turn"),
        ([WEATHER], {"tools": [TOOL], "thinking": THINKING}, "tool_use"),
        (
            ["Hello"],
            {
                "tools": [TOOL | {"input_schema": Look.model_json_schema()}],
                "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
            },
            "tool_use",
        ),
    ],
)
def test_streamed_and_whole_agree_and_fit_the_sdks_types(client, http, contents, fields, reason):
    def essence(message):
        usage = message.usage
        counts = usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens
        blocks = [block.model_dump(exclude_none=True) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, counts

    asked = asking(*contents, **fields)
    whole = Message.model_validate(http.post(ROUTE, json=asked | {"seed": 7}).json())
    with client.messages.stream(**asked, extra_body={"seed": 7}) as stream:
        assert essence(stream.get_final_message()) == essence(whole)
    assert (whole.stop_reason, bool(whole.content)) == (reason, True)
    assert whole.stop_sequence == fields.get("stop_sequences", [None])[0]
    events = events_of(http.post(ROUTE, json=asked | {"stream": True}))
    start, *_ = TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    del asked["max_tokens"]
    asked.pop("stop_sequences", None)
    counted = client.messages.count_tokens(**asked).input_tokens
    assert start.message.usage.input_tokens == counted == essence(whole)[3][0]


def test_structured_output_and_a_prefill(client):
    assert client.messages.parse(**asking("Hello", output_format=Look)).parsed_output.colour
    continued = client.messages.create(**asking("Count from 1 to 6", "Counting: 1 2 3"))
    assert continued.content[0].text == " 4 5 6"


def test_a_picture_in_a_tool_result_reaches_the_prompt(http):
    def count(*content):
        call = {"type": "tool_use", "id": "a", "name": "get_weather", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": list(content)}
        body = asking(WEATHER, [call], [result], tools=[TOOL])
        return http.post(f"{ROUTE}/count_tokens", json=body).json()["input_tokens"]

    assert count(text("Look"), PICTURE) - count(text("Look")) >= 256


def test_what_claude_code_sends_is_read_and_its_hints_are_named(bundles):
    cached = {"cache_control": {"type": "ephemeral"}}
    billing = text("x-anthropic-billing-header: cc_version=2; cch=1a2b3;")
    notes = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Buy milk."}}
    body = asking(
        [text("A reminder."), notes, text("Hello", **cached)],
        model="gemkiln",
        max_tokens=32000,
        system=[billing, text("You code."), text("Be brief.", **cached)],
        tools=[{"type": "web_search_20250305", "name": "web_search"}],
        metadata={"user_id": "someone"},
        output_config={"effort": "high"},
        context_management={"edits": [{"type": "clear_thinking_20251015"}]},
    )
    app = Stepped(bundles(), "Hi")
    app.allow()
    with running(app) as address, plain_client(address) as client:
        response = client.post(f"{ROUTE}?beta=true", json=body)
    assert sorted(response.json()["stats"]["ignored"]) == [
        "context_management",
        "output_config.effort",
        "system.x-anthropic-billing-header",
        "tools.web_search_20250305",
    ]
    [prompt] = app.prompts()
    assert "system\nYou code.\n\nBe brief." in prompt
    assert "A reminder.\n\nNotes\n\nBuy milk.\n\nHello" in prompt


def test_errors_have_anthropics_shape_from_the_gate_on(client, starter, http):
    def fault(kind, call, *arguments, **fields):
        with pytest.raises(kind) as raised:
            call(*arguments, **fields)
        TypeAdapter(anthropic.types.ErrorResponse).validate_python(raised.value.body)
        return raised.value.body["error"]["message"]

    create = client.messages.create
    with anthropic_client(starter, "wrong") as stranger:
        assert "x-api-key" in fault(anthropic.AuthenticationError, stranger.models.list)
    assert "--alias" in fault(anthropic.NotFoundError, create, **asking("Hi", model="claude"))
    assert "/v1/messages/batches" in fault(anthropic.NotFoundError, client.messages.batches.list)
    assert fault(anthropic.BadRequestError, create, **asking("7" * 5000)).startswith(
        "prompt is too long"
    )
    by_address = {"type": "image", "source": {"type": "url", "url": f"{starter}/a.png"}}
    assert "messages[0].content[0]" in fault(
        anthropic.BadRequestError, create, **asking([by_address])
    )
    openais = {"type": "image_url", "image_url": {"url": "data:"}}
    assert "content[0]" in fault(anthropic.BadRequestError, create, **asking([openais]))
    assert http.post(ROUTE, content="{").json()["type"] == "error"
    assert [model.display_name for model in client.models.list()] == ["starter"]


def test_a_fault_of_the_model_is_an_error_event(bundles):
    broken = Scripted(bundles(), lambda canvas: certain(canvas.ids, float("nan")))
    with (
        running(broken) as address,
        anthropic_client(address) as client,
        pytest.raises(anthropic.APIStatusError, match="not numbers"),
    ):
        list(client.messages.create(**asking("Hi", model="gemkiln"), stream=True))
