"""Forced and strict calls fit their parameters, and `tool_choice` is obeyed."""

import enum
import random
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pytest
from pydantic import BaseModel, Field

from gemkiln import Appliance, RequestError
from gemkiln.chat.grammars.choice import reply_guide
from gemkiln.chat.reply.channels import ChannelSplitter
from gemkiln.chat.request.options import read_options
from gemkiln.families.gemma.declarations import declaration
from gemkiln_export.generated.tokenizer import END_IDS
from tests.support.scripted import Dictated, tokens

Q = '<|"|>'


def tool(name="f", strict=None, **parameters):
    return {
        "type": "function",
        "function": {"name": name, "parameters": parameters, "strict": strict},
    }


def call(body):
    return f"<|tool_call>call:{body}<tool_call|>"


def calls_of(reply):
    return [tuple(each["function"].values()) for each in reply.tool_calls]


def tagged(tag, required=("kind",)):
    properties = {"kind": {"const": tag}, "n": {"type": "integer"}}
    return {"type": "object", "properties": properties, "required": list(required)}


def any_schema(chance, depth):
    def members():
        names = chance.sample(["a", "ab", "B", "a b", "a:", "答", "$x", ""], chance.randrange(5))
        required = [name for name in names if chance.random() < 0.5]
        return {
            "type": "object",
            "properties": {n: any_schema(chance, depth - 1) for n in names},
            "required": required,
        }

    def items():
        least = chance.randrange(3)
        schema = {"type": "array", "minItems": least, "items": any_schema(chance, depth - 1)}
        schema |= chance.choice([{}, {"maxItems": least + chance.randrange(3)}])
        return schema | chance.choice([{}, {}, {"prefixItems": [any_schema(chance, 0)] * 2}])

    leaves = [
        {},
        {"type": ["string", "null"]},
        {"type": "string", "minLength": 2, "maxLength": 3},
        {
            "type": "string",
            "pattern": chance.choice([r"^\d+/\w$", "^a", "b$", "ab", "^a|b$", '^"\n$']),
        },
        {"type": chance.choice(["integer", "number", "boolean", "null"])},
        {"type": "integer", "minimum": -20, "exclusiveMaximum": 31, "multipleOf": 5},
        {"type": "number", "minimum": 0.25, "maximum": 0.75},
        {"type": "string", "enum": ["", 'a"b', "<turn|>", 3]},
        {"const": {"k": [1.5, None, "x"], "a b": {}}},
        {"type": "object", "additionalProperties": {"type": "boolean"}},
        {"oneOf": [{"type": "boolean"}, {"type": "integer"}]},
        {"oneOf": [tagged("a"), tagged("b")]},
        {"oneOf": [tagged("a", ()), tagged("b", ())], "discriminator": {"propertyName": "kind"}},
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        {"type": "number", "minimum": 0.5, "maximum": 1.797e308},
        {"type": "string", "maxLength": 2**53 - 1},
        {"enum": ["a", "abc", "\x7f\x7f", 1, 5], "minLength": 2, "minimum": 3},
        {"type": "string", "pattern": r"^[^\W][.\w-][\[/].$"},
        tagged("a") | {"anyOf": [{"required": ["n"]}, {"required": []}]},
        {"type": "object", "propertyNames": {"type": "string"}, "uniqueItems": False},
        {"type": "array", "prefixItems": [{"const": 1}], "unevaluatedItems": False},
        {"properties": {"a": {"const": 1}}, "unevaluatedProperties": {"type": "boolean"}},
        {"allOf": [tagged("a"), {"properties": {"n": {"minimum": 3}, "m": {}}, "required": ["n"]}]},
        {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
        {"$ref": "#/$defs/a~1b", "description": "A reference."},
    ]
    kind = chance.randrange(4) if depth else 0
    if kind == 3:
        return {"anyOf": [any_schema(chance, depth - 1) for _ in range(2)]}
    return [lambda: chance.choice(leaves), members, items][kind]()


@pytest.fixture(scope="module")
def app(bundles):
    with Appliance(bundles()) as appliance:
        yield appliance


def walk(app, options, chance):
    """The calls of a reply whose every token is drawn from the mask, closers most often."""
    guide = reply_guide(app._guides, options, app._prompts.chat_format, [])
    splitter = ChannelSplitter(app._prompts.chat_format, [], thinking=False, tools=options.tools)
    closers = {*tokens(Q + '}],ab":'), *END_IDS}
    for _ in range(3000):
        allowed = np.flatnonzero(
            np.unpackbits(guide.masks([]).view(np.uint8), bitorder="little")
        ).tolist()
        closing = [token for token in allowed if token in closers]
        token = chance.choice(closing if closing and chance.random() < 0.5 else allowed)
        assert guide.take([token]) == [token]
        if token in END_IDS:
            assert splitter.finish(cut_off=False)[1] == ""
            return splitter.calls
        assert splitter.push(token)[1] == ""
    return None


def test_any_path_through_the_grammar_of_any_schema_is_a_valid_call(app):
    chance, checked = random.Random(0), 0
    for _ in range(150):
        properties = {f"p{n}": any_schema(chance, 2) for n in range(chance.randrange(4))}
        parameters = {
            "properties": properties,
            "required": list(properties)[:2],
            "$defs": {"a/b": {"type": "integer"}},
        }
        options = read_options(
            {"tools": [tool(strict=True, type="object", **parameters)], "tool_choice": "f"}
        )
        if (calls := walk(app, options, chance)) is None:
            continue
        [made] = calls
        jsonschema.validate(made.arguments, parameters)
        checked += 1
    assert checked > 140


def test_a_recursive_schema_stops_at_the_depth_that_the_parser_takes(bundles):
    nested = tool(properties={"a": {"$ref": "#"}})
    with Dictated(bundles(), call("f" + "{a:" * 40 + "{}" + "}" * 40)) as app:
        [(_, arguments)] = calls_of(app.chat("Go", tools=[nested], tool_choice="f"))
    assert str(arguments).count("a") == 32


class Unit(enum.Enum):
    C = "c"
    F = "f"


class Place(BaseModel):
    title: str = Field(max_length=4)
    height: int | None = Field(None, ge=0, le=9)


def forecast(
    place: Place,
    unit: Unit,
    days: Annotated[int, Field(ge=1, le=7, description="How far ahead.")] = 1,
    *,
    detail: Literal["low", "high"] | None = None,
):
    """Tomorrow's weather."""


def ping():
    pass


def test_a_typed_function_is_spelled_out_as_the_template_can_show_it():
    definition, growing = map(declaration, read_options({"tools": [forecast, grow]}).tools)
    function = definition["function"]
    assert (function["name"], function["description"]) == ("forecast", "Tomorrow's weather.")
    properties = function["parameters"]["properties"]
    assert function["parameters"]["required"] == ["place", "unit"]
    assert (properties["unit"]["type"], properties["unit"]["enum"]) == ("string", ["c", "f"])
    assert (
        properties["days"]["description"]
        == 'How far ahead. Schema: {"default":1,"maximum":7,"minimum":1}'
    )
    assert (properties["detail"]["enum"], properties["detail"]["nullable"]) == (
        ["low", "high"],
        True,
    )
    assert properties["place"]["properties"]["height"]["type"] == "integer"
    assert "children" in growing["function"]["parameters"]["properties"]["tree"]["properties"]


@pytest.mark.parametrize("mode", [{"max_steps": 2}, {"mode": "autoregressive"}], ids=str)
def test_random_weights_make_the_call_that_is_asked_for(app, mode):
    for seed in range(3):
        options = {"tools": [forecast, ping], "seed": seed, "max_tokens": 500, **mode}
        reply = app.chat("Go", tool_choice=forecast, **options)
        [(name, arguments)] = calls_of(reply)
        assert (name, reply.text, reply.finish_reason) == ("forecast", "", "tool_calls")
        assert Place(**arguments["place"]) and Unit(arguments["unit"])
        assert app.chat("Go", tool_choice="required", **options).tool_calls


NUMBERED = {"properties": {"n": {"enum": [1]}}, "required": ["n"]}
TWO = call("f{n:1}") + call("g{}")


@pytest.mark.parametrize(
    "said, options, text, calls, rounds",
    [
        (TWO, {"tool_choice": "required"}, "", [("f", {"n": 1}), ("g", {})], False),
        (
            TWO,
            {"tool_choice": "required", "parallel_tool_calls": False},
            "",
            [("f", {"n": 1})],
            True,
        ),
        (TWO, {"tool_choice": "g"}, "", [("g", {})], True),
        (
            TWO,
            {"tool_choice": {"type": "function", "function": {"name": "f"}}},
            "",
            [("f", {"n": 1})],
            True,
        ),
        ("Look: " + call("f{n:1}"), {}, "Look: ", [("f", {"n": 1})], False),
        (
            "Look: " + call("g{m:[2]}"),
            {"parallel_tool_calls": False},
            "Look: ",
            [("g", {"m": [2]})],
            False,
        ),
        ("No need.", {"tool_choice": "none"}, "No need.", [], False),
        (TWO, {"schema": {"const": 7}}, "", [("f", {"n": 1}), ("g", {})], False),
        ("Seven", {"schema": {"const": 7}, "tool_choice": "none"}, "7", [], True),
    ],
)
def test_the_choice_is_obeyed_and_what_obeys_it_is_kept(
    bundles, said, options, text, calls, rounds
):
    with Dictated(bundles(), said) as app:
        reply = app.chat("Go", tools=[tool(**NUMBERED), tool("g")], seed=1, **options)
    assert (reply.text.strip("\n"), calls_of(reply)) == (text, calls)
    assert reply.finish_reason == ("tool_calls" if calls else "stop")
    assert bool(reply.stats.drafts.rounds) == rounds


def test_a_strict_tool_is_held_to_its_parameters_and_none_forbids_any_call(bundles):
    with Dictated(bundles(), "Look: " + call("f{n:2}")) as app:
        options = {"tools": [tool(strict=True, **NUMBERED)], "seed": 1, "max_tokens": 40}
        strict, none = app.chat("Go", **options), app.chat("Go", tool_choice="none", **options)
    assert calls_of(strict)[0] == ("f", {"n": 1})
    assert (none.text[:6], none.tool_calls) == ("Look: ", [])
    assert tokens("<|tool_call>")[0] not in none.token_ids


def test_a_long_list_of_values_and_an_old_tuple_can_be_followed(app):
    properties = {
        "a": {"enum": [f"v{n}" for n in range(5000)]},
        "b": {"type": "array", "items": [{"const": 1}], "additionalItems": False},
    }
    options = {"tools": [tool(properties=properties, required=["a", "b"])], "tool_choice": "f"}
    [made] = walk(app, read_options(options), random.Random(0))
    assert (made.arguments["a"] in properties["a"]["enum"], made.arguments["b"]) == (True, [1])


class Tree(BaseModel):
    children: list["Tree"]


def grow(tree: Tree):
    pass


def opaque(thing: random.Random):
    pass


def forced(**property):
    return {
        "tools": [tool(strict=True, properties={"a": property}, required=["a"])],
        "tool_choice": "required",
    }


@pytest.mark.parametrize(
    "options, message",
    [
        ({"tool_choice": "required"}, "Give tools too"),
        ({"tools": [ping], "tool_choice": "pong"}, "Use auto, none, required, ping"),
        ({"tools": [lambda x: x]}, "'x' without a type"),
        (forced(properties={"a": {}}, allOf=[{"additionalProperties": False}]), "on two sides"),
        (forced(oneOf=[tagged("a"), tagged("a")]), "may overlap"),
        ({"tools": [opaque]}, "JSON cannot hold"),
        ({"tools": [Place]}, "Wrap it in a typed function"),
        (forced(type="array", uniqueItems=True), "f cannot be held.*uniqueItems"),
        (forced(oneOf=[{"type": "number"}, {"type": "integer"}]), "may overlap"),
        (forced(type="string", pattern="a)|(b"), "pattern cannot be read"),
        (forced(type="string", pattern="(?=a)"), "look-around"),
        (forced(allOf=[{"prefixItems": [{}]}], unevaluatedItems=False), "unevaluatedItems"),
        (forced(contains=False), "contains"),
        (forced(propertyNames=False), "propertyNames"),
        (forced(type="text"), "the type 'text'"),
        (forced(enum=[]), "no arguments can fit"),
        (forced(properties=3), "not a valid JSON Schema"),
        (forced(**{"$ref": "other.json"}), "leads to nothing"),
    ],
)
def test_what_cannot_be_honoured_is_refused(app, options, message):
    with pytest.raises(RequestError, match=message):
        app.stream("Go", **options)
