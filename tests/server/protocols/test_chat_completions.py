"""The official client, against `gemkiln serve` with the starter."""

import base64
import io
import json
import re
from typing import Literal

import openai
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel, Field

from gemkiln_export.starter.jobs import tool
from tests.support.browser import serving
from tests.support.serving import openai_client, plain_client
from tests.support.tools import ROOT


@pytest.fixture(scope="module")
def address():
    with serving("starter", "--context", "2048") as served:
        yield served


@pytest.fixture(scope="module")
def chat(address):
    with openai_client(address) as client:
        yield client.chat.completions


def asking(content, **fields):
    messages = (
        content
        if isinstance(content, list) and "role" in content[0]
        else [{"role": "user", "content": content}]
    )
    return {"model": "starter", "messages": messages, "seed": 7, **fields}


def picture(colour, **more):
    Image.new("RGB", (96, 96), colour).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url, **more}}


def test_a_streamed_chat(chat):
    chunks = list(
        chat.create(
            **asking("Count from 1 to 60", stream=True, stream_options={"include_usage": True})
        )
    )
    *said, totals = chunks
    texts = [chunk.choices[0].delta.content for chunk in said if chunk.choices[0].delta.content]
    assert "".join(texts) == "Counting: " + " ".join(map(str, range(1, 61)))
    assert len(texts) > 1
    assert [chunk.choices[0].finish_reason for chunk in said] == [None] * (len(said) - 1) + ["stop"]
    assert (said[0].choices[0].delta.role, totals.choices) == ("assistant", [])
    assert (
        totals.usage.total_tokens
        == totals.usage.prompt_tokens + totals.usage.completion_tokens
        > 60
    )
    assert len({chunk.id for chunk in chunks}) == 1


def test_a_picture_question_and_its_detail(chat):
    def ask(**more):
        return chat.create(
            **asking(
                [picture("red", **more), {"type": "text", "text": "What colour is this?"}],
                max_tokens=20,
            )
        )

    usual, low, high = ask(), ask(detail="low"), ask(detail="high")
    assert (
        usual.choices[0].message.content
        == low.choices[0].message.content
        == "The main colour is red."
    )
    assert [r.usage.prompt_tokens - low.usage.prompt_tokens + 64 for r in (usual, high)] == [
        256,
        1089,
    ]


@pytest.mark.parametrize(
    "choice", ["auto", "required", {"type": "function", "function": {"name": "get_weather"}}]
)
def test_a_tool_loop(chat, choice):
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    [first] = chat.create(**asking(messages, tools=[tool()], tool_choice=choice)).choices
    [call] = first.message.tool_calls
    assert (first.finish_reason, first.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "get_weather",
        {"city": "Oslo"},
    )
    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "4 °C"}]
    second = chat.create(**asking(messages, tools=[tool()]))
    assert second.choices[0].message.content == 'The weather is "4 °C".'
    assert second.usage.prompt_tokens_details.cached_tokens > 0


class Look(BaseModel):
    colour: Literal["red", "blue"]
    word: str = Field(max_length=12)
    count: int = Field(ge=0, le=100)
    sure: bool | None


def test_parse(chat):
    [choice] = chat.parse(**asking("Count from 1 to 3", response_format=Look)).choices
    assert isinstance(choice.message.parsed, Look)
    tools = [openai.pydantic_function_tool(Look)]
    [choice] = chat.parse(
        **asking("Hello", tools=tools, tool_choice="required", parallel_tool_calls=False)
    ).choices
    assert isinstance(choice.message.tool_calls[0].function.parsed_arguments, Look)
    with pytest.raises(openai.LengthFinishReasonError):
        chat.parse(**asking("Hello", response_format=Look, max_completion_tokens=5))


@pytest.mark.parametrize(
    "content, fields",
    [
        ("Count from 1 to 70", {"logprobs": True, "top_logprobs": 2}),
        ("Count from 1 to 70", {"stop": [" 41 42"], "temperature": 0, "top_p": 0.9}),
        ("Sort 3 1 4", {"reasoning_effort": "high"}),
        (
            "Spell banana",
            {
                "extra_body": {"mode": "autoregressive", "top_k": 5, "draft_tokens": 3},
                "logprobs": True,
            },
        ),
        (
            "What is the weather in Oslo?",
            {"tools": [tool() | {"function": tool()["function"] | {"strict": True}}]},
        ),
        ("Hello", {"response_format": openai.lib._parsing.type_to_response_format_param(Look)}),
        ([{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Hello"}], {}),
    ],
)
def test_streamed_and_whole_replies_are_equal(chat, content, fields):
    def essence(completion):
        [choice], usage = completion.choices, completion.usage
        calls = [
            (c.id, c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()
        ]
        thinking = getattr(choice.message, "reasoning_content", None)
        logprobs = choice.logprobs and choice.logprobs.model_dump()["content"]
        return (
            choice.message.content,
            thinking,
            calls,
            logprobs,
            choice.finish_reason,
            usage.total_tokens,
        )

    whole = essence(chat.create(**asking(content, **fields)))
    with chat.stream(**asking(content, stream_options={"include_usage": True}, **fields)) as stream:
        assert essence(stream.get_final_completion()) == whole
    assert whole[0] or whole[2]
    assert (bool(whole[1]), bool(whole[3])) == ("reasoning_effort" in fields, "logprobs" in fields)


def test_the_live_canvas_streams_beside_the_text(chat):
    chunks = list(
        chat.create(
            **asking(
                "Count from 2 to 9",
                stream=True,
                extra_body={"stream_canvas": True, "canvas_length": 24},
            )
        )
    )
    steps = [chunk.step for chunk in chunks if hasattr(chunk, "step")]
    assert [step["step"] for step in steps] == list(range(1, chunks[-1].stats["steps"] + 1))
    assert steps[-1]["text"].endswith("Counting: 2 3 4 5 6 7 8 9")
    assert {len(steps[0][name]) for name in ("canvas", "draft", "entropy", "accepted")} == {24}
    assert any(hasattr(chunk, "progress") for chunk in chunks)


def test_errors_are_the_clients_own(chat):
    with pytest.raises(openai.NotFoundError, match="Use 'starter'"):
        chat.create(**asking("Hello", model="another"))
    with pytest.raises(openai.BadRequestError) as raised:
        chat.create(**asking("7" * 5000, stream=True))
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "messages")


def test_models_read_fill_health_and_metrics(address):
    with openai_client(address) as client:
        [model] = client.models.list()
        assert (model.id, model.context, client.models.retrieve("starter")) == (
            "starter",
            2048,
            model,
        )
    with plain_client(address) as client:

        def total(name):
            families = text_string_to_metric_families(client.get("/metrics").text)
            return sum(s.value for family in families for s in family.samples if s.name == name)

        before = total("gemkiln_requests_total"), total("gemkiln_returned_tokens_total")
        body = {"text": "Counting: 3 [__] 6 [_] 8", "prompt": "Count from 3 to 8", "seed": 1}
        assert client.post("/v1/fill", json=body).json()["gaps"] == ["4 5", "7"]
        body = {
            "questions": {"Red?": ["yes", "no"]},
            "images": [picture("red")["image_url"]["url"]],
        }
        [answer] = client.post("/v1/read", json=body).json()["answers"]
        assert sum(answer["probabilities"].values()) == pytest.approx(1)
        assert total("gemkiln_requests_total") - before[0] == 2
        assert total("gemkiln_returned_tokens_total") - before[1] == 3
        assert (total("gemkiln_requests_running"), client.get("/health").status_code) == (0, 200)
        assert "gradio" in client.get("/").text


def test_the_documented_example_prints_what_it_shows(address, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/server.md").read_text(), re.DOTALL)
    exec(example.replace("http://127.0.0.1:7860", address), {})
    assert capsys.readouterr().out.strip() == example.rpartition("# ")[2].strip()
