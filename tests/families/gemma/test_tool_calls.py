import random

import pytest

from gemkiln.chat.prompt.template import compile_template
from gemkiln.families.gemma.call_parser import parse_call
from gemkiln_export.generated.tokenizer import TEMPLATE
from tests.support.published import published_template
from tests.support.scripted import saying

Q = '<|"|>'
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("ping", "save-note")]


def call(body):
    return f"<|tool_call>call:{body}<tool_call|>"


def reply_to(bundle, said, prompt="Hi", **options):
    """The reply, which must be the same wherever the canvas edges fall."""
    with saying(bundle, said) as appliance:
        first, *others = (
            appliance.chat(prompt, canvas_length=length, tools=TOOLS, seed=0, **options)
            for length in (1, 2, 3, 256)
        )
    for other in others:
        assert {**vars(other), "stats": None} == {**vars(first), "stats": None}
    return first


def calls_of(reply):
    return [tuple(each["function"].values()) for each in reply.tool_calls]


def test_a_thought_text_and_two_calls(bundles):
    said = f"<|channel>thought\nHm<channel|>答案是🦉{call('ping{}') * 2}<|tool_response>"
    reply = reply_to(bundles(), said, thinking=True)
    assert (reply.thinking, reply.text, reply.finish_reason) == ("Hm", "答案是🦉", "tool_calls")
    assert calls_of(reply) == [("ping", {})] * 2
    assert len({each["id"] for each in reply.tool_calls}) == 2


def test_strings_are_exact_and_other_values_have_their_types(bundles):
    body = f'a}}, "b":{{ C:\\new{Q},meta:{{tags:[{Q}007{Q}],n:-1.5e-3,ok:false,x:null,e:[]}}}}'
    meta = {"tags": ["007"], "n": -0.0015, "ok": False, "x": None, "e": []}
    assert calls_of(reply_to(bundles(), call(f"save-note{{body:{Q}{body}"))) == [
        ("save-note", {"body": 'a}, "b":{ C:\\new', "meta": meta})
    ]


def test_a_call_that_is_cut_off_is_not_offered(bundles):
    reply = reply_to(bundles(), call("ping{a:1}"), max_tokens=14)
    assert (reply.text, reply.tool_calls, reply.finish_reason) == ("", [], "length")


@pytest.mark.parametrize(
    "body",
    [
        "f{a:}",
        "f{a:1",
        "f{a:007}",
        "f{a:1e999}",
        "f[]",
        "f{a:1 b:2}",
        "f{a:" + "[" * 40 + "]" * 40 + "}",
    ],
)
def test_the_parser_makes_no_call_of_broken_syntax(body):
    assert parse_call([f"call:{body}"]) is None


def test_after_a_result_the_thought_is_already_open(bundles):
    history = [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f"}}]},
        {"role": "tool", "tool_call_id": "a", "content": "4"},
    ]
    reply = reply_to(bundles(), "check units<channel|>It is 4 °C.", history, thinking=True)
    assert (reply.thinking, reply.text) == ("check units", "It is 4 °C.")


def any_value(chance, depth):
    kinds = [
        lambda: "".join(chance.choices('a0 ,:{}[]"\\\n答', k=chance.randrange(6))),
        lambda: chance.choice(
            [
                True,
                False,
                None,
                chance.randint(-99, 99),
                chance.gauss() * 10.0 ** chance.randint(-20, 20),
            ]
        ),
        lambda: [any_value(chance, depth - 1) for _ in range(chance.randrange(4))],
        lambda: {f"key_{n}": any_value(chance, depth - 1) for n in range(chance.randrange(4))},
    ]
    return chance.choice(kinds[: 4 if depth else 2])()


@pytest.mark.parametrize("template", ["ours", "published"])
def test_any_arguments_that_a_template_writes_are_parsed_back(template):
    published = template == "published"
    source = published_template() if published else TEMPLATE
    compiled, chance = compile_template(source), random.Random(0)
    for _ in range(300):
        arguments = {f"a{n}": any_value(chance, 4) for n in range(chance.choice([0, 3, 61]))}
        calls = [{"function": {"name": "f", "arguments": arguments}}]
        text = compiled.render(messages=[{"role": "assistant", "tool_calls": calls}])
        written = text.partition("<|tool_call>")[2].partition("<tool_call|>")[0]
        assert parse_call(written.split(Q)).arguments == arguments
