"""A string with `x-lark` is held to that grammar."""

import re

import pytest

from gemkiln import Appliance, RequestError


def forced(app, grammar, seed):
    parameters = {"properties": {"input": {"type": "string", "x-lark": grammar}}}
    function = {"name": "f", "strict": True, "parameters": parameters | {"required": ["input"]}}
    tools = [{"type": "function", "function": function}]
    return app.chat("Hi", tools=tools, tool_choice="f", seed=seed, max_steps=1, max_tokens=99)


def test_random_weights_keep_to_the_grammar(bundles):
    grammar = 'start: "{" line~1..2\nline: /[+-][0-9]/ LF -> change\n%import common.LF'
    with Appliance(bundles()) as app:
        for seed in range(3):
            [call] = forced(app, grammar, seed).tool_calls
            assert re.fullmatch(r"\{([+-][0-9]\n){1,2}", call["function"]["arguments"]["input"])


@pytest.mark.parametrize(
    "grammar, fault",
    [
        ("start: MISSING", 'at line 1, column 8, unknown name: "MISSING"'),
        ('start: a\na: "a" (', "at line 2, column 9, Expected token ')'"),
        ('begin: "a"', "no start rule found"),
    ],
)
def test_a_broken_grammar_is_refused_with_its_tool_and_its_own_line(bundles, grammar, fault):
    with Appliance(bundles()) as app, pytest.raises(RequestError) as refusal:
        forced(app, grammar, 0)
    assert f"The Lark grammar of the tool f cannot be used: {fault}" in str(refusal.value)
