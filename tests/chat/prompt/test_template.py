"""Prompts against transformers' tokenizer, with our small files and with the published ones."""

import json

import pytest
from transformers import AutoTokenizer

from gemkiln.bundle.vocabulary import Vocabulary
from gemkiln.chat.prompt.template import ChatTemplate, compile_template
from gemkiln.chat.request.messages import read_turns
from gemkiln.chat.request.tools import read_tools
from gemkiln.families.gemma.declarations import declaration
from gemkiln.families.gemma.format import GemmaFormat
from tests.support.published import copy_published_files, published_template

AWKWARD = "  a < b <tag> {{ 7*7 }} {% x %}\r\n\t答案是🦉 \U000f0000 \x00  e\u0301 <0x41> "


@pytest.fixture(scope="module", params=["small", "published"])
def files(request, checkpoints, tmp_path_factory):
    small = request.param == "small"
    folder = checkpoints() if small else copy_published_files(tmp_path_factory.mktemp("published"))
    vocabulary = Vocabulary(folder / "tokenizer.json")
    source = (folder / "chat_template.jinja").read_text()
    template = ChatTemplate(source, {"bos_token": "<bos>"}, GemmaFormat(vocabulary))
    return template, vocabulary, AutoTokenizer.from_pretrained(folder)


def said(role, *texts):
    return {"role": role, "content": [{"type": "text", "text": text} for text in texts]}


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize(
    "messages",
    [
        [{"role": "user", "content": AWKWARD}],
        [{"role": "user", "content": ""}],
        [{"role": "system", "content": " Be brief. "}, said("user", "one ", " two")],
        [
            said("developer", "a", "b"),
            said("user", "Hi"),
            said("assistant", AWKWARD),
            said("user", "?"),
        ],
        [
            {
                "role": "user",
                "content": [{"type": "image", "image": b""}, {"type": "text", "text": "?"}],
            }
        ],
    ],
)
def test_prompts_tokenise_as_in_transformers(files, messages, thinking):
    template, _, tokenizer = files
    expected = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, enable_thinking=thinking
    )
    assert template.encode(read_turns(messages, None), thinking=thinking) == expected["input_ids"]


@pytest.mark.parametrize("role", ["user", "assistant"])
def test_spelled_out_markers_stay_text(files, role):
    template, vocabulary, _ = files
    spelled = "".join(vocabulary.markers)

    def encode(*texts):
        ids = template.encode(read_turns([said(role, *texts)], None), thinking=False)
        return [i for i in ids if i in vocabulary.markers.values()], ids

    markers, ids = encode(spelled, "<tu", "rn|>")
    assert markers == encode("plain")[0]
    assert f"{spelled}<turn|>".encode() in b"".join(map(vocabulary.token_bytes, ids))


def test_token_bytes_add_up_to_the_text(files):
    _, vocabulary, _ = files
    assert (
        b"".join(map(vocabulary.token_bytes, vocabulary.encode_text(AWKWARD))) == AWKWARD.encode()
    )


def tool_loop(text, arguments):
    function = {"name": "look-up", "arguments": arguments}
    call = {"id": "call_9", "type": "function", "function": function}
    parameters = {"type": "object", "properties": {"word": {"type": "string", "description": text}}}
    tools = [
        {
            "type": "function",
            "function": {"name": "look-up", "description": text, "parameters": parameters},
        }
    ]
    return tools, [
        {"role": "user", "content": "Look it up"},
        {"role": "assistant", "content": None, "tool_calls": [call], "reasoning_content": text},
        {"role": "tool", "tool_call_id": "call_9", "content": text},
    ]


@pytest.mark.parametrize("thinking", [False, True])
def test_a_tool_loop_tokenises_as_in_transformers_with_arguments_in_either_form(files, thinking):
    template, _, tokenizer = files
    arguments = {"word": AWKWARD, "more": {"n": [1.5, None, True]}}
    tools, messages = tool_loop(AWKWARD, arguments)
    expected = tokenizer.apply_chat_template(
        messages, tools=tools, add_generation_prompt=True, enable_thinking=thinking
    )
    for form in (arguments, json.dumps(arguments)):
        turns = read_turns(tool_loop(AWKWARD, form)[1], None)
        assert (
            template.encode(turns, thinking=thinking, tools=[*map(declaration, read_tools(tools))])
            == expected["input_ids"]
        )


def test_markers_in_tools_calls_and_results_stay_text(files):
    template, vocabulary, _ = files

    def markers(text):
        tools, messages = tool_loop(text, {text: [text]})
        ids = template.encode(
            read_turns(messages, None), thinking=True, tools=[*map(declaration, read_tools(tools))]
        )
        return [token for token in ids if token in vocabulary.markers.values()]

    assert markers("".join(vocabulary.markers)) == markers("plain")


def spelled(vocabulary, ids):
    markers = {token: marker.encode() for marker, token in vocabulary.markers.items()}
    return b"".join(markers.get(i) or vocabulary.token_bytes(i) for i in ids).decode()


def answered_call(content):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": {"x": [1, "a"]}}}
    return [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": content, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "4"},
    ]


def test_text_beside_a_call_leaves_the_models_turn_open(files):
    template, vocabulary, _ = files
    prompt = spelled(
        vocabulary, template.encode(read_turns(answered_call("Let me see."), None), thinking=False)
    )
    assert "<|turn>model\nLet me see.<|tool_call>call:f" in prompt
    assert prompt.endswith("<tool_response|>")


def test_the_published_template_is_shown_references_and_unions():
    source = published_template()
    properties = {
        "a": {"$ref": "#/$defs/Unit"},
        "b": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "c": {"type": ["string", "null"], "enum": ["on"]},
        "d": {"anyOf": [{"type": "integer"}, {"$ref": "#/$defs/Unit"}]},
    }
    parameters = {"properties": properties, "$defs": {"Unit": {"type": "string", "enum": ["cm"]}}}
    tools = [declaration({"type": "function", "function": {"name": "f", "parameters": parameters}})]
    shown = (
        compile_template(source)
        .render(messages=[said("user", "")], tools=tools)
        .replace('<|"|>', "'")
    )
    assert "a:{enum:['cm'],type:'STRING'},b:{nullable:true,type:'INTEGER'},c:{enum:['on']," in shown
    assert 'Schema: {"anyOf":[{"type":"integer"},{"type":"string","enum":["cm"]}]}' in shown
