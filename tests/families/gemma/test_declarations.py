"""The model is shown all that a tool's schema says, and nothing else."""

import random

import pytest
from pydantic import BaseModel

from gemkiln import Appliance, RequestError
from gemkiln.chat.grammars.choice import reply_guide
from gemkiln.chat.prompt.template import compile_template
from gemkiln.chat.request.options import read_options
from gemkiln.chat.request.tools import read_tools
from gemkiln.families.gemma.declarations import declaration
from tests.support.published import published_template
from tests.support.scripted import tokens


def tool(parameters, name="f"):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


@pytest.fixture(scope="module")
def shown():
    template = compile_template(published_template())

    def render(given):
        tools = [*map(declaration, read_tools([given]))]
        text = template.render(messages=[{"role": "user", "content": ""}], tools=tools)
        return text.partition("<|tool>")[2].partition("<tool|>")[0].replace('<|"|>', "'")

    return render


@pytest.mark.parametrize(
    "schema, text",
    [
        (
            {"type": "integer", "enum": [1, 2]},
            """description:'Schema: {"enum":[1,2]}',type:'INTEGER'""",
        ),
        ({"const": 3}, """description:'Schema: {"const":3}',type:'INTEGER'"""),
        ({"const": "on"}, "enum:['on'],type:'STRING'"),
        ({"enum": ["on", "off"]}, "enum:['on','off'],type:'STRING'"),
        (
            {"enum": ["on", 1]},
            """description:'Schema: {"enum":["on",1]}',type:'STRING OR INTEGER'""",
        ),
        (
            {"type": "number", "description": "Size.", "minimum": 0, "default": None},
            """description:'Size. Schema: {"minimum":0,"default":null}',type:'NUMBER'""",
        ),
        ({"title": "A"}, "type:'ANY'"),
        (True, "type:'ANY'"),
        ({"title": "Age", "type": "integer"}, "description:'Age',type:'INTEGER'"),
        (
            {"type": "object", "title": "A", "additionalProperties": False},
            "properties:{},type:'OBJECT'",
        ),
        (
            {"properties": {"title": {"type": "string"}, "b": False}},
            "properties:{title:{type:'STRING'}},type:'OBJECT'",
        ),
        (
            {"type": "array", "items": {"type": "integer", "minimum": 1}},
            "items:{minimum:1,type:'INTEGER'},type:'ARRAY'",
        ),
        (
            {"type": "array", "prefixItems": [{"type": "null"}], "maxItems": 1},
            """description:'Schema: {"prefixItems":[{"type":"null"}],"maxItems":1}',type:'ARRAY'""",
        ),
        (
            {"allOf": [{"properties": {"x": {"type": "string"}}}, {"required": ["x"]}]},
            "properties:{x:{type:'STRING'}},required:['x'],type:'OBJECT'",
        ),
    ],
)
def test_a_property_is_shown_whole(shown, schema, text):
    assert f"properties:{{a:{{{text}}}}},type:'OBJECT'}}}}" in shown(
        tool({"properties": {"a": schema}})
    )


def label(names: dict[str, str], rows: list[dict[str, int]]):
    """Labels things."""


def test_a_dict_has_no_invented_property(shown):
    text = shown(label)
    assert "additionalProperties" not in text and "title" not in text
    assert """names:{description:'Any key, with a value that fits {"type":"string"}.'""" in text
    assert """items:{description:'Any key, with a value that fits {"type":"integer"}.'""" in text


def test_a_union_at_the_root_shows_its_properties_and_the_choice(shown):
    branches = [
        {"properties": {"by": {"const": name}, name: {"type": "string"}}, "required": [name]}
        for name in ("id", "mail")
    ]
    description, _, parameters = shown(tool({"anyOf": branches, "description": "Who."})).partition(
        ",parameters:"
    )
    assert 'Who. Schema: {"anyOf":[' in description and '"required":["mail"]' in description
    assert "id:{type:'STRING'},mail:{type:'STRING'}},type:'OBJECT'}" in parameters
    assert '{"anyOf":[{"const":"id"},{"const":"mail"}]}' in parameters
    assert "required" not in parameters


class Tree(BaseModel):
    children: list["Tree"]


def grow(tree: Tree):
    pass


def test_a_reference_that_stays_has_its_definition(shown):
    text = shown(grow)
    assert "items:{$ref:'#/$defs/Tree'}" in text
    assert 'Definitions: {"#/$defs/Tree":{"required":["children"]' in text


WORDS = [
    "type",
    "enum",
    "const",
    "properties",
    "required",
    "additionalProperties",
    "items",
    "prefixItems",
    "anyOf",
    "oneOf",
    "allOf",
    "$ref",
    "$defs",
    "description",
    "title",
    "nullable",
    "minimum",
    "maxLength",
    "minItems",
    "pattern",
    "patternProperties",
    "format",
    "default",
    "discriminator",
    "unevaluatedItems",
    "not",
    "a",
]
LEAVES = [None, True, False, 0, -1.5, "", "a", "(", "object", "array", "string", "#", "#/a", [], {}]


def junk(chance, depth):
    kind = chance.randrange(5) if depth else 0
    if kind == 1:
        return [junk(chance, depth - 1) for _ in range(chance.randrange(3))]
    if kind:
        return {word: junk(chance, depth - 1) for word in chance.sample(WORDS, chance.randrange(5))}
    return chance.choice(LEAVES)


def test_a_tool_with_any_malformed_schema_is_shown_and_guided(shown, bundles):
    chance = random.Random(0)
    with Appliance(bundles()) as app:
        for _ in range(150):
            array = {"type": "array", "items": junk(chance, 2)}
            given = tool(
                {
                    "properties": {"a": junk(chance, 3), "b": array},
                    chance.choice(WORDS): junk(chance, 3),
                }
            )
            assert shown(given).startswith("declaration:f{")
            options = read_options({"tools": [given]})
            guide = reply_guide(app._guides, options, app._prompts.chat_format, [])
            opening = tokens("<|tool_call>call:f{")
            assert guide.take(opening) == opening and guide.masks([]).any()


def test_the_limit_on_tools_counts_what_references_expand_to():
    def reusing(uses):
        properties = {f"p{n}": {"$ref": "#/$defs/A"} for n in range(uses)}
        return {"properties": properties, "$defs": {"A": {"description": "word " * 200}}}

    assert len(read_tools([tool(reusing(2), f"f{n}") for n in range(51)])) == 51
    with pytest.raises(RequestError, match=r"first 2\d tools have more than 1,000,000") as refusal:
        read_tools([tool(reusing(48), f"f{n}") for n in range(51)])
    assert (refusal.value.code, refusal.value.param) == ("request_too_large", "tools")
