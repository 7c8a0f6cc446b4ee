"""A schema holds wherever another protocol puts it."""

import pytest

from gemkiln.chat.request.schemas import StrictSchema, read_schema
from gemkiln.chat.request.tools import read_tools

SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}}
NAMED = {"name": "a", "schema": SCHEMA}


@pytest.mark.parametrize(
    "wrapper",
    [
        NAMED | {"$schema": "https://json-schema.org/draft/2020-12/schema"},
        {"type": "json_object", "schema": SCHEMA},
        {"json_schema": NAMED},
        {"response_format": {"type": "json_schema", "json_schema": NAMED}},
        {"format": {"type": "json_schema", "schema": SCHEMA}},
        {"type": "function", "function": {"name": "a", "parameters": SCHEMA}},
        {"name": "a", "input_schema": SCHEMA},
    ],
)
def test_a_wrapper_is_taken_off_and_its_strictness_kept(wrapper):
    loose, strict = read_schema(wrapper), read_schema(wrapper | {"strict": True})
    assert loose == strict == SCHEMA
    assert (type(loose), type(strict)) == (dict, StrictSchema)


def test_a_schema_with_a_stray_field_is_no_wrapper():
    assert read_schema(given := SCHEMA | {"schema": {"type": "null"}}) == given


@pytest.mark.parametrize(
    "tool",
    [
        {"function": {"name": "a", "input_schema": SCHEMA}},
        {"function": {"name": "a", "inputSchema": SCHEMA}},
        {"function": {"name": "a"}, "parameters": SCHEMA},
    ],
)
def test_a_tools_schema_is_not_lost(tool):
    [read] = read_tools([{"type": "function", **tool}])
    assert read["function"] == {"name": "a", "parameters": SCHEMA}
