"""A schema is a guarantee: a valid value, or `length`."""

import json
import sys
from typing import Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from gemkiln import Appliance, RequestError, Step
from gemkiln.runner.segments import CanvasPass, Round
from tests.support.scripted import Dictated, Watched, dictation, saying, tokens
from tests.support.small_models import prompt_of
from tests.support.tools import ROOT, run


class Stop(BaseModel):
    city: str = Field(max_length=5)
    nights: int = Field(ge=1, le=30)
    by: Literal["train", "båt"] | None


class Trip(BaseModel):
    stops: list[Stop] = Field(min_length=1, max_length=2)
    paid: bool


BOUNDED = [
    Trip.model_json_schema(),
    {"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"},
    {"type": "string", "format": "date"},
    {"enum": ['a"b', "<turn|>", "答", 1.5, None]},
    {"type": "array", "prefixItems": [{"type": "boolean"}, {"const": "x"}], "items": False},
    {
        "oneOf": [
            {"properties": {"kind": {"const": tag}}, "additionalProperties": False} for tag in "ab"
        ],
        "discriminator": {"propertyName": "kind"},
    },
    {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    {
        "type": "array",
        "items": {"type": "string", "format": "path", "maxLength": 2},
        "maxItems": 1,
        "uniqueItems": False,
    },
    # Settings that would have llguidance drop what it cannot check are not the caller's to give.
    {"type": "integer", "minimum": -5, "maximum": 5, "x-guidance": {"whitespace_pattern": "x"}},
]
OPEN = [{}, {"type": "object"}, {"type": "array", "items": {"$ref": "#"}}, {"type": "number"}]


@pytest.fixture(scope="module")
def app(bundles):
    with Watched(bundles("plain", "q4", "plain")) as appliance:
        yield appliance


@pytest.mark.parametrize("mode", ["diffusion", "autoregressive"])
@pytest.mark.parametrize("schema", [*BOUNDED, *OPEN], ids=range(len(BOUNDED + OPEN)))
def test_random_weights_give_a_valid_value_or_length(app, schema, mode):
    limit = 100 if schema in OPEN else 2000  # more than the longest bounded value
    options = {"schema": schema, "mode": mode, "max_tokens": limit, "temperature": 5, "top_k": 0}
    steps = {"max_steps": 2} if mode == "diffusion" else {}
    replies = [app.chat("Go", seed=seed, **options, **steps) for seed in range(4)]
    for reply in replies:
        if reply.finish_reason == "stop":
            jsonschema.validate(
                json.loads(reply.text), schema, format_checker=jsonschema.FormatChecker()
            )
        else:
            assert (reply.finish_reason, len(reply.token_ids)) == ("length", limit)
    assert schema in OPEN or [reply.finish_reason for reply in replies] == ["stop"] * 4


def test_a_pydantic_model_is_a_schema_and_the_model_is_told_of_it(app):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Go"}]
    reply = app.chat(messages, schema=Trip, seed=1, max_steps=2)
    assert Trip.model_validate_json(reply.text).stops
    prompt = b"".join(map(app._prompts.vocabulary.token_bytes, reply.prompt_ids)).decode()
    assert "Be brief.\n\nAnswer with JSON" in prompt
    assert json.dumps(Trip.model_json_schema(), ensure_ascii=False) in prompt


def test_a_seed_gives_one_value_whatever_the_drafts_the_cache_and_the_company(app):
    options = {"schema": Stop, "seed": 4, "max_steps": 2}
    alone = app.chat(prompt_of(90), draft_tokens=0, **options)
    app.running.clear()
    streams = [app.stream(prompt_of(90), draft_tokens=n, **options) for n in (None, 1, 8)]
    free = app.stream("Hello", mode="autoregressive", max_tokens=40, seed=1)
    app.running.set()
    assert [list(stream)[-1].token_ids for stream in streams] == [alone.token_ids] * 3
    assert (
        list(free)[-1].token_ids
        == app.chat("Hello", mode="autoregressive", max_tokens=40, seed=1).token_ids
    )


POINT = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "x": {"enum": [1, 2]}},
    "required": ["name", "x"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("canvas_length", [1, 7, 256])
@pytest.mark.parametrize(
    "thinking, thought",
    [
        (False, ""),
        (False, "<|channel>thought\n<channel|>"),
        (True, "<|channel>thought\n{想<channel|>"),
    ],
)
def test_a_valid_canvas_needs_no_round(bundles, canvas_length, thinking, thought):
    value = '{\n  "name": "\\u00e9 答案是🦉 \\"", "x": 2\n}'
    with Dictated(bundles(), thought + value) as app:
        reply = app.chat("Go", schema=POINT, thinking=thinking, canvas_length=canvas_length)
    assert (reply.text, reply.thinking, reply.finish_reason) == (value, "{想" * thinking, "stop")
    assert reply.stats.drafts.rounds == 0


@pytest.mark.parametrize("canvas_length", [1, 7, 256])
@pytest.mark.parametrize(
    "valid, rest",
    [
        ('{"name": "Oslo", "x": ', "3}"),
        ('{"name": "Oslo"', "}"),
        ('{"name":"","x":1', ""),
        ("", "Sure!"),
    ],
)
def test_the_valid_prefix_is_kept_and_rounds_go_on_from_the_violation(
    bundles, canvas_length, valid, rest
):
    with Dictated(bundles(), valid + rest) as app:
        *events, reply = app.stream(
            "Go", schema=POINT, canvas_length=canvas_length, seed=2, temperature=9, top_k=0
        )
    jsonschema.validate(json.loads(reply.text), POINT)
    assert reply.text.startswith(valid)
    assert "".join(getattr(event, "text", "") for event in events) == reply.text
    segments = [segment for batch in app.batches for segment in batch]
    first = next(n for n, segment in enumerate(segments) if isinstance(segment, Round))
    assert segments[first].start == len(reply.prompt_ids) + len(tokens(valid)) - 1
    assert not any(isinstance(segment, CanvasPass) for segment in segments[first:])
    assert any(isinstance(event, Step) for event in events)


def test_rounds_after_a_canvas_see_what_rounds_alone_would(bundles):
    options = {"schema": Trip, "seed": 3}
    with Appliance(bundles()) as app:
        plain = app.chat("Go", mode="autoregressive", **options)
    with Dictated(bundles(), [*plain.token_ids[:20], 0]) as app:
        assert app.chat("Go", **options).token_ids == plain.token_ids
    assert len(plain.token_ids) > 40


def test_after_a_tool_result_the_open_thought_comes_first(bundles):
    history = [
        {"role": "user", "content": "Where?"},
        {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f"}}]},
        {"role": "tool", "tool_call_id": "a", "content": "Oslo"},
    ]
    with Dictated(bundles(), 'check<channel|>{"name":"Oslo","x":1}') as app:
        reply = app.chat(history, schema=POINT, thinking=True)
    assert (reply.thinking, reply.text) == ("check", '{"name":"Oslo","x":1}')


def strict(schema):
    return {"schema": {"name": "answer", "strict": True, "schema": schema}}


@pytest.mark.parametrize(
    "wrapped",
    [
        {"name": "n", "strict": True, "schema": {"const": 7}},
        {"schema": {"const": 7}, "description": "A number."},
        {"type": "json_schema", "name": "n", "schema": {"const": 7}},
        {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": 7}}},
        {"const": 7, "schema": {"const": 8}},
    ],
)
def test_openais_wrappers_are_taken_off(app, wrapped):
    reply = app.chat("Go", schema=wrapped, mode="autoregressive", max_tokens=99, seed=1)
    assert reply.text.strip() == "7"


class Tags(BaseModel):
    tags: set[str]


@pytest.mark.parametrize(
    "schema, fitting, misfit, reason",
    [
        (Tags, '{"tags":["a","b"]}', '{"tags":["a","a"]}', r"\$.tags.*non-unique"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "1.5", "1", "valid under each"),
        ({"pattern": "^(?!b)", "format": "slug"}, '"a"', '"b"', "does not match"),
        ({"multipleOf": 0.1, "not": {"const": 0.2}}, "0.3", "0.2", "should not be valid"),
    ],
)
def test_what_no_grammar_enforces_is_checked_afterwards(bundles, schema, fitting, misfit, reason):
    with saying(bundles(), fitting) as app:
        assert app.chat("Go", schema=schema).text == fitting
        app.script = dictation(misfit)
        with pytest.raises(RequestError, match=reason) as refusal:
            app.chat("Go", schema=schema)
    assert refusal.value.code == "schema_mismatch"


def test_the_rest_of_such_a_schema_still_guides(app):
    schema = {"type": "array", "items": {"const": 7}, "minItems": 1, "maxItems": 1}
    reply = app.chat("Go", schema=schema | {"uniqueItems": True}, mode="autoregressive")
    assert json.loads(reply.text) == [7]


@pytest.mark.parametrize(
    "options, message",
    [
        (strict({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (strict({"not": {}, "x-guidance": {"lenient": True}}), '"not"'),
        (strict({"type": "string", "pattern": "(?=a)b"}), "look-around"),
        ({"schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "Unsatisfiable"),
        ({"schema": {"$ref": "elsewhere.json"}}, "elsewhere.json"),
        ({"schema": {"$ref": "#"}}, "no value can fit"),
        ({"schema": "object"}, "is a str"),
        ({"schema": {"const": {1}}}, "holds a set"),
        ({"schema": {}, "stop": "}"}, "Leave stop out"),
    ],
)
def test_what_cannot_be_guaranteed_is_refused_before_any_work(app, options, message):
    batches = len(app.batches)
    with pytest.raises(RequestError, match=message):
        app.stream("Go", **options)
    assert len(app.batches) == batches


LARGEST = """
import sys, threading
from gemkiln import Appliance, RequestError
from gemkiln.chat.grammars.choice import reply_guide
from gemkiln.chat.request.options import read_options
from gemkiln_export.generated.tokenizer import MARKER_IDS
from tests.support.scripted import tokens

def chain(links, through):
    steps = {str(n): through({"$ref": f"#/$defs/{n + 1}"}) for n in range(links)}
    return {"$ref": "#/$defs/0", "$defs": steps | {str(links): {"type": "object"}}}

def ask(schema, forced):
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}]
    options = {"tools": tools, "tool_choice": "f"} if forced else {"schema": schema}
    try:
        guide = reply_guide(app._guides, read_options(options), app._prompts.chat_format, [])
        guide.masks(tokens("<|tool_call>call:f{" if forced else "{"))
        print("ready")
    except RequestError as error:
        print("refused" if "2,000 parts" in str(error) else "explained")

with Appliance(sys.argv[1]) as app:
    threading.stack_size(2 << 20)
    for size in (1990, 4000):
        wide = {"type": "object", "properties": {f"p{n}": True for n in range(size)}}
        nested = chain(size // 3, lambda inner: {"properties": {"a": inner}})
        for schema in (chain(size, dict), nested, wide):
            for forced in (False, True):
                (thread := threading.Thread(target=ask, args=[schema, forced])).start()
                thread.join()
"""


def test_no_schema_overflows_the_compilers_stack(bundles):
    outcomes = run(sys.executable, "-c", LARGEST, bundles(), cwd=ROOT).stdout.split()
    # The second is a chain too long for our own compiler, which Python can tell.
    assert outcomes == ["ready", "explained", *["ready"] * 4, *["refused"] * 6]
