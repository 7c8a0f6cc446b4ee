"""Histories as agents send them, and the prompts that they give."""

import copy

import pytest
from jinja2.sandbox import SandboxedEnvironment

from gemkiln.bundle.vocabulary import Vocabulary
from gemkiln.chat.prompt.template import ChatTemplate, compile_template
from gemkiln.chat.request.history import NO_RESULT
from gemkiln.chat.request.messages import read_turns
from gemkiln.families.gemma.format import GemmaFormat
from tests.support.published import published_template
from tests.support.scripted import saying
from tests.support.small_models import picture

ASK = {"role": "user", "content": "Go"}
MORE = {"role": "user", "content": "More"}


def calling(*ids, name="f", arguments=None, **fields):
    calls = [
        {"id": each, "function": {"name": name, "arguments": arguments or {"n": n}}}
        for n, each in enumerate(ids)
    ]
    return {"role": "assistant", "tool_calls": calls, **fields}


def result(call_id, content="ok", **fields):
    return {"role": "tool", "tool_call_id": call_id, "content": content, **fields}


def said(content, **fields):
    return {"role": "assistant", "content": content, **fields}


@pytest.fixture(scope="module")
def prompt(checkpoints):
    vocabulary = Vocabulary(checkpoints() / "tokenizer.json")
    template = ChatTemplate(published_template(), {}, GemmaFormat(vocabulary))

    def render(*messages):
        before = copy.deepcopy(messages)
        ids = template.encode(read_turns(messages, None), thinking=False)
        assert messages == before
        return "".join(vocabulary.spell(ids)).replace('<|"|>', "'")

    return render


@pytest.mark.parametrize(
    "form",
    [
        {"reasoning_content": "Hm"},
        {"reasoning": "Hm"},
        {"thinking": "Hm"},
        {"reasoning_content": "", "reasoning": "Hm"},
        {"reasoning": "Hm", "content": [{"type": "thinking", "thinking": "Hm"}]},
        {"content": [{"type": "redacted_thinking"}, {"type": "thinking", "thinking": "Hm"}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}]},
        {"content": [{"type": "reasoning", "text": "Hm"}]},
    ],
)
def test_a_thought_reaches_the_prompt_under_any_name(prompt, form):
    shown = prompt(ASK, calling("a", **form), result("a"))
    assert "model\n<|channel>thought\nHm\n<channel|><|tool_call>" in shown


SAME = {
    "one message for the thought and for each call": (
        [said(None, reasoning="Hm"), calling("a"), calling("b", arguments={"n": 1})],
        [result("a", "A"), result("b", "B")],
    ),
    "results in another order": (
        [calling("a", "b", reasoning="Hm")],
        [result("b", "B"), result("a", "A")],
    ),
    "results without ids": (
        [calling("a", "b", reasoning="Hm")],
        [result(None, "B"), result("a", "A")],
    ),
    "calls without ids": (
        [calling("", None, reasoning="Hm")],
        [result("x", "A"), result("y", "B")],
    ),
    "one id twice": ([calling("a", "a", reasoning="Hm")], [result("a", "A"), result("a", "B")]),
    "an empty last message": (
        [calling("a", "b", reasoning="Hm")],
        [result("a", "A"), result("b", "B"), said(" "), said([])],
    ),
}


@pytest.mark.parametrize("case", SAME)
def test_other_shapes_of_one_exchange_give_its_prompt(prompt, case):
    calls, results = SAME[case]
    plain = prompt(ASK, calling("a", "b", reasoning="Hm"), result("a", "A"), result("b", "B"))
    assert prompt(ASK, *calls, *results) == plain
    assert plain.endswith(
        "'A'}<tool_response|><|tool_response>response:f{value:'B'}<tool_response|>"
    )


def test_text_that_is_sent_before_its_call_stays_there(prompt):
    shown = prompt(ASK, said("Look."), calling("a"), result("a"), MORE)
    assert "model\nLook.<|tool_call>" in shown


def test_each_prompt_of_a_tool_loop_begins_with_the_one_before(prompt):
    first = [ASK, calling("a", content="Look.", reasoning="Hm"), result("a")]
    second = [*first, calling("b", content=[{"type": "text", "text": "Again."}]), result("b")]
    assert prompt(*second).startswith(prompt(*first))
    assert "Again.<|tool_call>" in prompt(*second, MORE)


def test_a_result_moves_up_past_a_message_that_came_between(prompt):
    assert prompt(ASK, calling("a"), MORE, result("a")) == prompt(
        ASK, calling("a"), result("a"), MORE
    )


@pytest.mark.parametrize("after", [[], [MORE]])
def test_a_call_without_a_result_is_said_to_have_none(prompt, after):
    whole = prompt(ASK, calling("a", "b"), result("a", NO_RESULT), result("b"), *after)
    assert prompt(ASK, calling("a", "b"), result("b"), *after) == whole


def test_a_result_without_a_call_stays_a_result(prompt):
    assert "call:f{}<tool_call|><|tool_response>response:f{value:'7'}" in prompt(
        result("a", "7", name="f"), MORE
    )
    twice = prompt(ASK, calling("a"), result("a", "1"), result("a", "2"))
    assert "response:f{value:'1'}" in twice and "response:unknown{value:'2'}" in twice


@pytest.mark.parametrize(
    "arguments, shown",
    [
        ('{"city":', """{invalid_arguments:'{"city":'}"""),
        ("[1]", "{invalid_arguments:'[1]'}"),
        ([1], "{invalid_arguments:'[1]'}"),
        ('{"a":"\\ud800"}', """{invalid_arguments:'{"a":"\\ud800"}'}"""),
        ("null", "{}"),
        (" ", "{}"),
    ],
)
def test_broken_arguments_are_shown_as_they_came(prompt, arguments, shown):
    history = ASK, calling("a", name="files: read", arguments=arguments), result("a")
    assert f"call:files: read{shown}<tool_call|>" in prompt(*history)


@pytest.mark.parametrize(
    "fields, shown",
    [
        ({"content": None}, ""),
        ({"content": 0}, "0"),
        ({"content": [{"type": "tram", "å": True}]}, '[{"type": "tram", "å": true}]'),
        ({"content": [{"type": "text", "text": "gone"}], "is_error": True}, "Error: gone"),
    ],
)
def test_a_result_may_be_any_value(prompt, fields, shown):
    assert f"response:f{{value:'{shown}'}}" in prompt(ASK, calling("a"), result("a") | fields)


def test_a_later_developer_message_is_a_system_turn(prompt):
    shown = prompt(ASK, {"role": "developer", "content": "Be brief."}, said(""))
    assert shown.endswith("<turn|>\n<|turn>system\nBe brief.<turn|>\n<|turn>model\n")


def test_a_picture_in_a_result_follows_it(prompt, bundles):
    parts = [{"type": "image", "image": picture(20, 20)}, {"type": "text", "text": "Here"}]
    history = [ASK, calling("a"), result("a", parts)]
    assert prompt(*history).endswith("{value:'Here'}<tool_response|><|image|>")
    with saying(bundles(), "Yes") as app:
        assert app.spell(app.tokenize(history, image_tokens=70)).count("<|image|>") > 50


def agent_loop(calls, together):
    ids = list(map(str, range(calls)))
    if together:
        return [ASK, calling(*ids), *map(result, ids)]
    return [ASK, *(message for each in ids for message in (calling(each), result(each)))]


@pytest.mark.parametrize("together", [False, True])
def test_the_published_template_takes_linear_work_and_gives_its_own_text(
    prompt, monkeypatch, together
):
    short = agent_loop(20, together)
    theirs = compile_template(published_template()).render(
        messages=short, add_generation_prompt=True
    )
    assert prompt(*short) == theirs.replace('<|"|>', "'")
    lookups, look_up = [], SandboxedEnvironment.getattr
    monkeypatch.setattr(
        SandboxedEnvironment, "getattr", lambda *given: (lookups.append(0), look_up(*given))[1]
    )
    prompt(*agent_loop(50, together))
    few = len(lookups)
    prompt(*agent_loop(200, together))
    assert few > 50 and len(lookups) - few <= 4.1 * few
