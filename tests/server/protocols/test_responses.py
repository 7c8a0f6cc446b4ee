"""OpenAI's Responses, through its own client."""

import json
import re
from typing import Literal

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from gemkiln.server.protocols.responses import memory
from tests.support.scripted import Scripted, certain, saying
from tests.support.serving import KEY, events_of, openai_client, plain_client, png_url, running

ROUTE = "/v1/responses"
WEATHER = "What is the weather in Oslo?"
TOOL = {
    "type": "function",
    "name": "get_weather",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}


class Look(BaseModel):
    colour: Literal["red", "blue"]


@pytest.fixture(scope="module")
def responses(starter):
    with openai_client(starter, KEY) as client:
        yield client.responses


def asking(content, **fields):
    return {"model": "starter", "input": content, "seed": 7, **fields}


def prompt_length(http, content, **fields):
    response = http.post(ROUTE, json=asking(content, max_output_tokens=1, **fields))
    assert response.is_success, response.text
    return response.json()["usage"]["input_tokens"]


def test_a_streamed_chat(responses):
    with responses.stream(model="starter", input="Count from 1 to 60") as stream:
        texts = [event.delta for event in stream if event.type == "response.output_text.delta"]
        final = stream.get_final_response()
    assert "".join(texts) == final.output_text == "Counting: " + " ".join(map(str, range(1, 61)))
    assert (len(texts) > 1, final.status) == (True, "completed")


def test_a_picture_question(responses):
    picture = {"type": "input_image", "image_url": png_url("blue"), "detail": "low"}
    content = [picture, {"type": "input_text", "text": "What colour is this?"}]
    response = responses.create(model="starter", input=[{"role": "user", "content": content}])
    assert response.output_text == "The main colour is blue."
    assert 64 < response.usage.input_tokens < 100


@pytest.mark.parametrize("summary", [None, "auto"])
def test_a_tool_loop_is_the_same_by_history_by_reference_and_by_previous_id(responses, summary):
    asked = {
        "model": "starter",
        "tools": [TOOL],
        "reasoning": {"effort": "low", "summary": summary},
    }
    first = responses.create(input=WEATHER, **asked)
    thought, call = first.output
    assert (bool(thought.summary), bool(thought.content)) == (bool(summary), not summary)
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"})
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens
    question = {"role": "user", "content": WEATHER}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "4 °C"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    seconds = [
        responses.create(input=[question, *first.output, result], store=False, **asked),
        responses.create(input=[question, *references, result], **asked),
        responses.create(input=[result], previous_response_id=first.id, **asked),
    ]
    assert {second.output_text for second in seconds} == {'The weather is "4 °C".'}
    assert len({second.usage.input_tokens for second in seconds}) == 1
    with pytest.raises(openai.BadRequestError) as raised:
        responses.create(input="Hello", previous_response_id=seconds[0].id, **asked)
    assert raised.value.code == "previous_response_not_found"


def test_instructions_hold_for_one_response(http):
    first = http.post(ROUTE, json=asking("Hello", instructions="Be brief.")).json()
    history = [{"role": "user", "content": "Hello"}, *first["output"]]
    assert first["usage"]["input_tokens"] > prompt_length(http, "Hello")
    assert prompt_length(http, "Hi", previous_response_id=first["id"]) == prompt_length(
        http, [*history, {"role": "user", "content": "Hi"}]
    )


def test_structured_output(responses):
    assert responses.parse(model="starter", input="Hello", text_format=Look).output_parsed.colour


@pytest.mark.parametrize(
    "content, fields, kinds",
    [
        ("Count from 1 to 70", {"top_logprobs": 2}, ["message"]),
        ("Count from 1 to 70", {"max_output_tokens": 40}, ["message"]),
        ("Sort 3 1 4", {"reasoning": {"effort": "high"}}, ["reasoning", "message"]),
        (
            WEATHER,
            {
                "tools": [TOOL | {"strict": False}],
                "reasoning": {"effort": "low", "summary": "auto"},
            },
            ["reasoning", "function_call"],
        ),
        (
            WEATHER,
            {
                "tools": [
                    {
                        "type": "custom",
                        "name": "dial",
                        "format": {"type": "grammar", "syntax": "regex", "definition": "[0-9]{3}"},
                    }
                ],
                "tool_choice": {"type": "custom", "name": "dial"},
            },
            ["custom_tool_call"],
        ),
    ],
)
def test_streamed_and_whole_agree_and_fit_the_sdks_types(http, content, fields, kinds):
    def essence(response):
        items = [item | {"id": None} for item in response["output"]]
        return items, response["status"], response["usage"]["total_tokens"]

    whole = http.post(ROUTE, json=asking(content, **fields)).json()
    events = events_of(http.post(ROUTE, json=asking(content, stream=True, **fields)))
    Response.model_validate(whole)
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    final = events[-1]["response"]
    assert essence(final) == essence(whole)
    assert [item["type"] for item in whole["output"]] == kinds
    assert whole["status"] == ("incomplete" if "max_output_tokens" in fields else "completed")
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [e["item"] for e in events if e["type"].endswith("item.done")] == final["output"]
    for item in final["output"]:
        [part] = item.get("content") or item.get("summary") or [item]
        deltas = [e["delta"] for e in events if e.get("item_id") == item["id"] and "delta" in e]
        assert "".join(deltas) == (part.get("text") or part.get("arguments") or part["input"])
        assert bool(part.get("logprobs")) == ("top_logprobs" in fields)


def test_a_custom_tool_keeps_to_its_grammar_and_its_namespace(responses):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "+" /[0-9]{3}/ "\\n"'}
    inner = [{"type": "custom", "name": "dial", "format": grammar}]
    tools = [TOOL, {"type": "namespace", "name": "phone", "description": "", "tools": inner}]
    allowed = [{"type": "custom", "name": "dial", "namespace": "phone"}]
    asked = {"model": "starter", "tools": tools, "parallel_tool_calls": False}
    choice = {"type": "allowed_tools", "mode": "required", "tools": allowed}
    first = responses.create(input=WEATHER, tool_choice=choice, **asked)
    [call] = first.output
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "phone", "dial")
    assert re.fullmatch(r"\+[0-9]{3}\n", call.input)
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "4 °C"}
    second = responses.create(
        input=[result], previous_response_id=first.id, max_output_tokens=1, **asked
    )
    history = [{"role": "user", "content": WEATHER}, call.model_dump(exclude_none=True), result]
    spelled_out = responses.create(input=history, max_output_tokens=1, **asked)
    assert second.usage.input_tokens == spelled_out.usage.input_tokens > first.usage.input_tokens


def test_hosted_tools_are_named_unless_one_is_forced(http):
    body = asking(
        [{"type": "web_search_call", "id": "ws_1"}, {"role": "user", "content": WEATHER}],
        tools=[{"type": "web_search"}, TOOL],
        include=["reasoning.encrypted_content"],
    )
    response = http.post(ROUTE, json=body)
    assert response.json()["output"][0]["name"] == "get_weather"
    assert response.headers["Gemkiln-Ignored"] == (
        "include.reasoning.encrypted_content, input.web_search_call, tools.web_search"
    )
    forced = http.post(ROUTE, json=body | {"tool_choice": {"type": "web_search"}})
    assert (forced.status_code, forced.json()["error"]["param"]) == (400, "tool_choice")


@pytest.mark.parametrize(
    "fields, param",
    [
        ({"input": []}, "input"),
        ({"input": "7" * 5000}, "input"),
        ({"input": [{"type": "input_text", "text": "Hello"}]}, "input[0]"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0]"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]},
            "input[0].content[0]",
        ),
    ],
)
def test_a_refusal_names_the_protocols_own_field(http, fields, param):
    response = http.post(ROUTE, json=asking("Hello", stream=True) | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_the_memory_is_bounded_and_writes_no_file(bundles, own_home, monkeypatch):
    monkeypatch.setattr(memory, "MOST_CHARACTERS", 6000)
    with running(saying(bundles(), "Hi")) as address, plain_client(address) as client:

        def after(earlier):
            return client.post(ROUTE, json={"input": "Hi", "previous_response_id": earlier["id"]})

        files = set(own_home.rglob("*"))
        first, *_, last = (client.post(ROUTE, json={"input": "Hi"}).json() for _ in range(5))
        assert (after(first).status_code, after(last).status_code) == (400, 200)
        large = [{"role": "user", "content": "Hi", "padding": "-" * 6000}]
        assert client.post(ROUTE, json={"input": large}).json()["store"] is False
        assert set(own_home.rglob("*")) == files


def test_a_fault_of_the_model_fails_the_stream(bundles):
    broken = Scripted(bundles(), lambda canvas: certain(canvas.ids, float("nan")))
    with running(broken) as address, openai_client(address) as client:
        with pytest.raises(openai.APIError, match="not numbers"):
            list(client.responses.create(model="gemkiln", input="Hi", stream=True))
        with plain_client(address) as plain:
            events = events_of(plain.post(ROUTE, json={"input": "Hi", "stream": True}))
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["type"] for event in events[-2:]] == ["error", "response.failed"]


def test_the_memory_counts_small_values_by_what_python_needs_for_them(monkeypatch):
    monkeypatch.setattr(memory, "MOST_CHARACTERS", 100_000)
    kept = memory.Memory()
    assert kept.keep("text", memory.Items.of([{"note": "a" * 40_000}]))
    assert not kept.keep("lists", memory.Items.of([{"note": [[]] * 10_000}]))
