"""A call is never lost: under tool_choice="auto" it is held to the grammar too."""

from dataclasses import replace

import jsonschema
import pytest

from gemkiln import Appliance, RawPrompt
from gemkiln.bundle.vocabulary import Vocabulary
from gemkiln.chat.grammars.guide import Guides
from gemkiln.runner.segments import Round, RoundResult
from gemkiln_export.generated.tokenizer import MARKER_IDS
from tests.support.scripted import Dictated, dictation, saying, tokens

OPEN, CLOSE, THOUGHT = "<|tool_call>", "<tool_call|>", "<|channel>thought\n<channel|>"
PARAMETERS = {
    "type": "object",
    "properties": {
        "q": {"type": "string", "maxLength": 12},
        "n": {"type": "integer"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "unit": {"enum": ["km", "mi"]},
        "extra": {"type": "object", "properties": {}},
    },
}


def tool(parameters=PARAMETERS, name="find"):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [tool()]


def spelled(text):
    return text.replace("¦", '<|"|>')


def call(body):
    return spelled(f"{OPEN}call:{body}{CLOSE}")


def arguments_of(reply):
    return [each["function"]["arguments"] for each in reply.tool_calls]


@pytest.fixture(scope="module")
def denoised(bundles):
    """The reply of a model that can only denoise, which must be the same for any canvas length."""
    with saying(bundles(), "") as app:

        def reply_to(said, tools=TOOLS, **options):
            app.script = dictation(said)
            first, second = (
                app.chat("Go", tools=tools, seed=1, canvas_length=length, **options)
                for length in (3, 256)
            )
            assert replace(first, stats=None) == replace(second, stats=None)
            return first

        yield reply_to


@pytest.fixture(scope="module")
def app(bundles):
    with Appliance(bundles("plain", "q4", "plain")) as appliance:
        yield appliance


@pytest.mark.parametrize(
    "body, arguments",
    [
        ('find{"n": 2}', {"n": 2}),
        ('find{tags:["red", ¦"b"¦,],}', {"tags": ["red", '"b"']}),
        (
            'find{\n  "unit": "km",\n  "tags": ["a,\\n}\\ud83e\\udd89"]\n}\n',
            {"unit": "km", "tags": ["a,\n}🦉"]},
        ),
        ("find{q:¦tram¦,n:2}", {"q": "tram", "n": 2}),
        (
            'find{extra:{città:1,a b:null,"c:":[],¦d,¦:true}}',
            {"extra": {"città": 1, "a b": None, "c:": [], "d,": True}},
        ),
    ],
)
def test_a_call_in_any_order_and_in_jsons_spelling_is_kept(denoised, body, arguments):
    reply = denoised(call(body))
    assert (arguments_of(reply), reply.text, reply.stats.misfits) == ([arguments], "", [])


@pytest.mark.parametrize(
    "said, count",
    [
        (THOUGHT + "call:find{n:2}", 1),
        (THOUGHT + "\ncall:find{n:2}" + CLOSE, 1),
        ("call:find{n:2}", 1),
        (call("find{n:2}") + "call:find{n:2}", 2),
        (OPEN + "call:find{n:2}" + call("find{n:2}"), 2),
        ("<|channel>thought\n" + call("find{n:2}"), 1),
    ],
)
def test_a_call_with_a_marker_missing_is_the_call(denoised, said, count):
    reply = denoised(said)
    assert (arguments_of(reply), reply.text) == ([{"n": 2}] * count, "")


def test_a_bare_call_beside_a_schema_is_the_call(denoised):
    assert arguments_of(denoised(THOUGHT + "call:find{n:2}", schema={"const": 7})) == [{"n": 2}]


@pytest.mark.parametrize(
    "text, options",
    [
        ("call:other{n:2}", {}),
        ("call:find", {}),
        ("call me", {}),
        ("\n\n\n\n\n\ncall:find{", {}),
        ("Write call:find{n:2}", {}),
        ("call:find{n:2}", {"tool_choice": "none"}),
    ],
)
def test_text_that_only_looks_like_a_call_stays_text(denoised, text, options):
    reply = denoised(THOUGHT + text, **options)
    assert (reply.text, reply.tool_calls, reply.finish_reason) == (text, [], "stop")


def test_anything_outside_a_call_is_kept_as_without_tools(denoised):
    said = [*tokens("a<pad>b<|channel>thought\nc<channel|><unk>"), *tokens("🦉")[1:], *tokens("d")]
    assert denoised(said).text == denoised(said, tools=()).text


@pytest.mark.parametrize(
    "valid, rest",
    [
        ("find{q:", "night trams¦}"),
        ("find{q:¦tram¦,n", "=2}"),
        ("find{q:", "None}"),
        ("find{n:", "¦2¦}"),
        ("find{n:1,", "n:2}"),
        ("fi", "x{}"),
        ("find{n:1", "<turn|>"),
    ],
)
def test_after_a_slip_the_valid_prefix_goes_on_to_a_valid_call(bundles, valid, rest):
    bounded = {"q": PARAMETERS["properties"]["q"], "n": {"enum": [1, 2]}}
    with Dictated(bundles(), "Look: " + call(valid + rest)) as app:
        options = {"tools": [tool({"properties": bounded})], "parallel_tool_calls": False}
        reply = app.chat("Go", seed=1, **options)
    kept = tokens(spelled(f"Look: {OPEN}call:{valid}"))
    first = next(s for batch in app.batches for s in batch if isinstance(s, Round))
    assert (reply.token_ids[: len(kept)], reply.text) == (kept, "Look: ")
    assert first.start == len(reply.prompt_ids) + len(kept) - 1
    [arguments] = arguments_of(reply)
    jsonschema.validate(arguments, {"properties": bounded, "additionalProperties": False})


def eager(opening):
    """Makes random weights open calls, and end strings and replies."""
    bias = dict.fromkeys(tokens(spelled('¦":}]<turn|>')), 12) | {MARKER_IDS[OPEN]: opening}
    return {"mode": "autoregressive", "logit_bias": bias, "temperature": 3, "top_k": 0, "top_p": 1}


@pytest.mark.parametrize("parameters", [PARAMETERS, {}], ids=["typed", "open"])
def test_random_weights_that_open_a_call_finish_it_or_run_out(app, parameters):
    made = 0
    for seed in range(6):
        options = {"tools": [tool(parameters)], "seed": seed, "max_tokens": 80, **eager(14)}
        reply = app.chat("Go", draft_tokens=0, **options)
        cut_off = reply.finish_reason == "length"
        assert 0 <= reply.token_ids.count(MARKER_IDS[OPEN]) - len(reply.tool_calls) <= cut_off
        assert "call:" not in reply.text
        for arguments in arguments_of(reply):
            jsonschema.validate(arguments, parameters)
            made += 1
    assert made >= 4


def test_drafts_that_cross_a_calls_markers_never_change_the_reply(app, monkeypatch):
    options = {"tools": [tool()], "seed": 2, "max_tokens": 120, **eager(14)}
    alone = app.chat("Go", draft_tokens=0, **options)
    said = alone.prompt_ids + alone.token_ids
    monkeypatch.setattr(
        "gemkiln.runner.drafters.assistant.AssistantDrafter.propose",
        lambda _, rounds: [said[each.start + 1 :][:count] for each, count in rounds],
    )
    drafted = app.chat("Go", draft_tokens=8, **options)
    assert drafted.token_ids == alone.token_ids
    assert alone.tool_calls and drafted.stats.drafts.accepted > len(alone.token_ids) / 2


def test_requests_with_the_same_tools_share_one_compilation_and_no_state(app, monkeypatch):
    compiled, matcher = [], Guides.matcher
    monkeypatch.setattr(Guides, "matcher", lambda *given: compiled.append(0) or matcher(*given))
    options = {"tools": [tool(name="shared")], "seed": 2, "max_tokens": 30, **eager(14)}
    streams = [app.stream("Go", **options) for _ in range(2)]
    first, second = (list(stream)[-1].token_ids for stream in streams)
    assert first == second and MARKER_IDS[OPEN] in first
    assert len(compiled) == 1


def test_tools_change_no_token_before_a_call(app):
    options = {"mode": "autoregressive", "seed": 1, "max_tokens": 20}
    with_tools = app.chat("Go", tools=[tool()], **options)
    assert app.chat(RawPrompt(with_tools.prompt_ids), **options).token_ids == with_tools.token_ids


def test_a_token_that_shows_a_bare_call_and_breaks_it_is_drawn_again(bundles, monkeypatch):
    """A real vocabulary has tokens such as `{'`. Here ~ stands for one."""
    [odd], script = tokens("~"), iter(tokens("call:find~{}<turn|>"))
    spell = Vocabulary.token_bytes
    monkeypatch.setattr(Vocabulary, "token_bytes", lambda v, t: b"{'" if t == odd else spell(v, t))
    with saying(bundles(), "") as app:
        app._scheduler._runner.run = lambda batch: [
            RoundResult([next(script)], 0) if isinstance(s, Round) else True for s in batch
        ]
        reply = app.chat("Go", tools=[tool()], mode="autoregressive")
    assert (arguments_of(reply), reply.token_ids) == ([{}], tokens("call:find{}<turn|>"))


@pytest.mark.parametrize(
    "schema, fitting, misfit",
    [
        ({"type": "array", "uniqueItems": True}, "[1,2]", "[1,1]"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "1.5", "1"),
        ({"type": "string", "pattern": "^(?!b)"}, "¦a¦", "¦b¦"),
        ({"patternProperties": {"^x": {}}, "additionalProperties": False}, "{x1:1}", "{y:1}"),
        (
            {
                "properties": {"k": {}},
                "allOf": [{"if": {"required": ["k"]}, "then": {"required": ["x"]}}],
            },
            "{k:1,x:1}",
            "{k:1}",
        ),
        ({"allOf": [{"type": "integer", "minimum": 1}, {"minimum": 3}]}, "3", "2"),
    ],
)
def test_a_call_that_fails_the_later_check_is_returned_and_named(denoised, schema, fitting, misfit):
    tools = [tool({"properties": {"a": schema}})]
    assert denoised(call(f"find{{a:{fitting}}}"), tools).stats.misfits == []
    reply = denoised(call(f"find{{a:{misfit}}}"), tools)
    assert len(reply.tool_calls) == len(reply.stats.misfits) == 1
    assert "find does not fit its parameters: at $.a" in reply.describe()


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "text"},
        {"type": "object", "required": True},
        {"properties": 3},
        {"$ref": "other.json"},
        {"type": "integer", "minimum": 3, "maximum": 2},
        {"enum": []},
        {"properties": {f"p{n}": {} for n in range(2100)}},
    ],
)
def test_no_schema_of_a_tool_that_is_not_strict_is_refused(denoised, schema):
    tools = [tool({"properties": {"a": schema}, "required": ["a"]})]
    assert arguments_of(denoised(call("find{a:{}}"), tools)) == [{"a": {}}]


def test_more_required_properties_than_a_rule_has_bits(denoised):
    names = [f"p{n:02}" for n in range(70)]
    body = ",".join(f"{name}:1" for name in [*names[:6], "z", *reversed(names[6:])])
    tools = [tool({"properties": dict.fromkeys([*names, "z"], True), "required": names})]
    assert len(arguments_of(denoised(call(f"find{{{body}}}"), tools))[0]) == 71
