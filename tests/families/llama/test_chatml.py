"""The ChatML format: prompts, thoughts, calls and guaranteed JSON."""

import json
import shutil

import jsonschema
import pytest
from transformers import AutoTokenizer

from gemkiln import Appliance, RawPrompt, RequestError
from gemkiln.bundle.vocabulary import Vocabulary
from gemkiln.chat.grammars.choice import reply_guide
from gemkiln.chat.grammars.guide import Guides
from gemkiln.chat.reply.bare_calls import BareCalls
from gemkiln.chat.reply.channels import ChannelSplitter
from gemkiln.chat.request.options import read_options
from gemkiln.families.chatml.format import MARKERS, QwenFormat
from gemkiln_export.export import export
from tests.support import published, small_llamas

SHORT = {"type": "string", "maxLength": 6}
PARAMETERS = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "metric": {"type": "boolean"},
        "note": {"anyOf": [SHORT, {"type": "null"}]},
        "unit": {"enum": ["true", "C", 7]},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
    },
    "required": ["days", "code", "stops"],
    "$defs": {
        "stop": {"type": "object", "properties": {"at": SHORT}, "additionalProperties": False}
    },
}


def tool(name="plan", parameters=PARAMETERS, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def written(name="plan", **arguments):
    body = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in arguments.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def ids(text):
    return small_llamas.tokenizer().encode(text).ids


@pytest.fixture(scope="module")
def model(llama_bundle):
    with Appliance(llama_bundle("ragged"), context=4096) as opened:
        yield opened


@pytest.fixture(scope="module")
def qwen(llama_bundle):
    return QwenFormat(Vocabulary(llama_bundle("ragged") / "tokenizer.json", MARKERS.all))


def split(qwen, text, prompt="<think>\n"):
    bare = BareCalls(qwen, qwen.call_heads(["plan"]), at_start=False)
    splitter = ChannelSplitter(qwen, ids(prompt), thinking=True, tools=[tool()], bare_calls=bare)
    pieces = [*map(splitter.push, ids(text)), splitter.finish(cut_off=False)]
    said = ["".join(t for c, t in pieces if c == channel) for channel in ("thinking", "text")]
    return *said, [call.arguments for call in splitter.calls]


def test_line_breaks_beside_markers_are_no_text(qwen):
    text = f"Hm.\n\nSo 日本.\n</think>\n\nOne\n\ntwo\n\n{written(days=1)}\n{written(days=2)}"
    assert split(qwen, text) == ("Hm.\n\nSo 日本.", "One\n\ntwo", [{"days": 1}, {"days": 2}])
    assert split(qwen, "\nA\n", prompt="") == ("", "\nA\n", [])


def test_arguments_are_typed_by_their_schemas(qwen):
    call = written(code=123, days=4, metric=True, note="None", unit="true", stops='[{"at": "x"}]')
    due = {"code": "123", "days": 4, "metric": True, "note": None, "unit": "true"}
    assert split(qwen, call)[2] == [due | {"stops": [{"at": "x"}]}]
    assert split(qwen, written(note='\n"a"\n', metric="false"))[2] == [
        {"note": '\n"a"\n', "metric": False}
    ]
    assert split(qwen, written(note=12, other="NaN"))[2] == [{"note": "12", "other": "NaN"}]


def test_a_call_without_its_marker_is_read_and_a_broken_one_is_shown(qwen):
    bare = written(days=1).removeprefix("<tool_call>")
    assert split(qwen, f"</think>\n{bare}") == ("", "", [{"days": 1}])
    assert split(qwen, "</think><tool_call>plan(1)</tool_call>") == ("", "plan(1)", [])


@pytest.mark.parametrize("seed", range(8))
def test_a_forced_call_fits_its_schema(model, seed):
    reply = model.chat("Go", tools=[tool(strict=True)], tool_choice="plan", seed=seed)
    [call] = reply.tool_calls
    jsonschema.validate(call["function"]["arguments"], PARAMETERS)
    assert (reply.finish_reason, reply.text) == ("tool_calls", "")


@pytest.mark.parametrize(
    ("parameters", "good", "bad"),
    [
        (PARAMETERS, {"stops": '[{"at": "a"}, {}]', "code": "007", "days": 2}, {"days": 2}),
        ({"properties": {"a": {"type": "string"}}}, {"a": "x\n</b>\n"}, {"b": 1}),
        ({"properties": {"a": {"type": "boolean"}}}, {"a": True}, {"a": 1}),
        ({"properties": {"a": {"enum": ["", "b"]}}}, {"a": ""}, {"a": "c"}),
        ({"properties": {}}, {}, {"a": 1}),
        ({"additionalProperties": {"type": "number"}}, {"a": 1.5, "b": 2}, {"a": "x"}),
        (
            {"properties": {"a": {"type": "string", "x-lark": "start: /b+/"}}},
            {"a": "bb"},
            {"a": "c"},
        ),
    ],
)
def test_the_grammar_takes_calls_as_qwen_writes_them(model, parameters, good, bad):
    chat_format = model._prompts.chat_format
    guides = Guides(chat_format.vocabulary, model._bundle.model)
    for choice in ("auto", "required"):
        options = read_options({"tools": [tool("plan", parameters)], "tool_choice": choice})
        for arguments, fits in ((good, True), (bad, False)):
            tokens = ids(f"So.\n</think>\n\n{written(**good)}\n{written(**arguments)}<|im_end|>")
            guide = reply_guide(guides, options, chat_format, ids("<think>\n"))
            assert (guide.take(tokens) == tokens) == fits


def test_a_strict_tool_that_cannot_be_enforced_is_refused(model):
    unusual = {"properties": {"a": {"not": {"type": "null"}}}}
    with pytest.raises(RequestError, match="it has not"):
        model.chat("Go", tools=[tool("plan", unusual, strict=True)], max_tokens=1)
    assert model.chat("Go", tools=[tool("plan", unusual)], max_tokens=1).token_ids


def test_guaranteed_json(model):
    schema = PARAMETERS | {"additionalProperties": False}
    for seed in range(3):
        jsonschema.validate(json.loads(model.chat("Go", schema=schema, seed=seed).text), schema)


def test_users_text_stays_text(model):
    def markers(text):
        return [token for token in model.tokenize(text) if token >= 256]

    spelled = "".join(MARKERS.all)
    assert markers(spelled) == markers("Hello")
    assert spelled in "".join(model.spell(model.tokenize(spelled)))
    assert model.tokenize(RawPrompt("<think>a")) == ids("<think>a")


def test_later_system_messages_and_parts_are_rendered(model):
    roles = ["system", "developer", "user", "system"]
    messages = [{"role": role, "content": [{"type": "text", "text": role}]} for role in roles]
    turns = "".join(model.spell(model.tokenize(messages))).split("<|im_start|>")[1:-1]
    due = ["system\nsystem\n\ndeveloper", "user\nuser", "user\nsystem"]
    assert turns == [f"{turn}<|im_end|>\n" for turn in due]


@pytest.mark.parametrize(("thinking", "thought"), [(False, ""), (True, "Hm.")])
def test_a_begun_reply_has_one_thought(model, thinking, thought):
    begun = {"role": "assistant", "content": "It is", "reasoning_content": thought}
    messages = [{"role": "user", "content": "Go"}, begun]
    prompt = model.tokenize(messages, continue_final_message=True, thinking=thinking)
    assert "".join(model.spell(prompt)).endswith(
        f"assistant\n<think>\n{thought}\n</think>\n\nIt is"
    )


def test_plain_chatml_refuses_tools(tmp_path):
    template = "{% for m in messages %}<|im_start|>{{ m.role + m.content }}<|im_end|>{% endfor %}"
    export(str(small_llamas.save("llama", tmp_path / "plain", template)), tmp_path / "bundle", "q8")
    with Appliance(tmp_path / "bundle", context=512) as plain:
        assert not plain.can_call_tools
        with pytest.raises(RequestError, match="cannot call tools"):
            plain.chat("Go", tools=[tool()])


def test_prompts_equal_those_of_the_published_template(llama_checkpoint, tmp_path):
    template = published.shared("checkpoints/qwen3.5-27b/chat_template.jinja")
    folder = shutil.copytree(llama_checkpoint("ragged"), tmp_path / "checkpoint")
    shutil.copyfile(template, folder / template.name)
    export(str(folder), tmp_path / "bundle", "q8")
    arguments = {"days": 2, "metric": True, "note": "a <b>\né", "stops": [{"at": "x"}]}
    calls = [{"id": n, "function": {"name": "plan", "arguments": arguments}} for n in "ab"]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": " 1 < 2 日本 "}]},
        {"role": "assistant", "content": "Yes.", "reasoning_content": "Old."},
        {"role": "user", "content": "Plan it."},
        {"role": "assistant", "content": "On it.", "reasoning_content": "Hm.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": n, "content": f"Done {n}"} for n in "ab"),
    ]
    theirs = AutoTokenizer.from_pretrained(folder)
    with Appliance(tmp_path / "bundle", context=4096) as model:
        for given in (messages[1:2], messages[:4], messages):
            for thinking, tools in ((False, []), (True, []), (True, [tool(), tool("other")])):
                due = theirs.apply_chat_template(
                    given, tools=tools or None, enable_thinking=thinking, add_generation_prompt=True
                )
                assert model.tokenize(given, thinking=thinking, tools=tools) == due["input_ids"]
