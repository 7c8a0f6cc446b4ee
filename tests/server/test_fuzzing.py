"""No body, however odd, gets a 500."""

import copy
import json

import pytest

from gemkiln import Appliance
from tests.support.serving import plain_client, png_base64, png_url, running
from tests.support.tools import program, run

JUNK = (None, -1, "", [[]], {"type": {}}, "\ud800")
SCHEMA = {"type": "object"}
TEXT = {"type": "text", "text": "a"}
IMAGE = {"type": "image", "source": {"type": "base64", "data": png_base64()}}
CALL = {"call_id": "a", "name": "f", "namespace": "n"}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'}
# The OpenAPI document leaves items and blocks open, so schemathesis seldom gets inside them.
BODIES = {
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_image", "image_url": png_url()}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
            {"type": "function_call", **CALL, "arguments": "{}"},
            {"type": "custom_tool_call", **CALL, "input": "a"},
            {"type": "function_call_output", "call_id": "a", "output": [TEXT]},
            {"type": "additional_tools", "tools": [{"type": "function", "name": "g"}]},
            {
                "role": "user",
                "content": [{"type": "input_file", "file_data": "YQ==", "filename": "a"}],
            },
        ],
        "tools": [
            {
                "type": "function",
                "name": "f",
                "description": "a",
                "parameters": SCHEMA,
                "strict": True,
            },
            {
                "type": "namespace",
                "name": "n",
                "tools": [{"type": "custom", "name": "f", "format": GRAMMAR}],
            },
        ],
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "auto",
            "tools": [{"type": "function", "name": "f"}],
        },
        "text": {"format": {"type": "json_schema", "description": "a", "schema": SCHEMA}},
        "reasoning": {"effort": "low", "summary": "auto"},
    },
    "/v1/messages/count_tokens": {
        "system": [TEXT],
        "messages": [
            {
                "role": "user",
                "content": [
                    {
                        "type": "document",
                        "title": "a",
                        "source": {"type": "content", "content": [TEXT]},
                    }
                ],
            },
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "a"},
                    {"type": "tool_use", "id": "a", "name": "f", "input": {}},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}],
            },
        ],
        "tools": [{"type": "custom", "name": "f", "input_schema": SCHEMA, "input_examples": [{}]}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled"},
    },
    "/v1/chat/completions": {
        "messages": [{"role": "user", "content": "a"}],
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [{}]}},
        "extra_body": {"mode": "diffusion", "seed": 1, "min_p": 0, "stop": [""], "logit_bias": {}},
        "structured_outputs": {"json": SCHEMA},
        "n": 2,
    },
}


@pytest.fixture(scope="module")
def address():
    """The context is short, which bounds what a lucky body can ask for."""
    with running(Appliance("starter", context=512)) as served:
        yield served


def mutants(value):
    """`value` with one of its parts, at any depth, replaced by junk or left out."""
    yield from JUNK
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        del (without := copy.copy(value))[key]
        yield without
        for mutant in mutants(value[key]):
            (changed := copy.copy(value))[key] = mutant
            yield changed


@pytest.mark.slow
@pytest.mark.parametrize("route", BODIES)
def test_no_part_of_a_full_body_can_be_spoilt_into_a_server_error(address, route):
    quick = {"max_tokens": 1, "max_steps": 1, "image_tokens": 70}
    with plain_client(address) as client:
        assert (whole := client.post(route, json=BODIES[route] | quick)).is_success, whole.text
        for body in mutants(BODIES[route]):
            content = json.dumps(body | quick if isinstance(body, dict) else body)
            response = client.post(route, content=content)
            assert response.status_code < 500, content


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(address, tmp_path):
    options = ["--checks", "not_a_server_error", "--max-examples", "25", "--seed", "1"]
    options += ["--phases", "fuzzing", "--suppress-health-check", "all"]
    done = run(program("schemathesis"), "run", f"{address}/openapi.json", *options, cwd=tmp_path)
    assert "Tested: 14" in done.stdout
