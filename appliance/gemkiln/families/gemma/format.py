"""Gemma's side of the chat-format seam."""

from collections.abc import Callable, Mapping, Sequence

from gemkiln.errors import RequestError
from gemkiln.families.chat_format import Call, ChatFormat
from gemkiln.families.gemma import markers as gemma
from gemkiln.families.gemma.call_grammar import ArgumentRules
from gemkiln.families.gemma.call_parser import parse_call
from gemkiln.families.gemma.declarations import declaration
from gemkiln.schemas.lark import UnsupportedError, literal, special
from gemkiln.schemas.simplify import simplified
from gemkiln.schemas.values import Json

FOUND_NEXT = "{%- set next_nt.found = true -%}"
PAST_RESULTS = "{%- set ns_tool_scan.stopped = true -%}"
# The published template takes quadratic time in three places. Two searches go on after they have
# found their message, and a third looks through all calls for a name that the result already has.
TEMPLATE_MENDS = {
    FOUND_NEXT: FOUND_NEXT + "{%- break -%}",
    PAST_RESULTS: PAST_RESULTS + "{%- break -%}",
    "{%- for tc in message.get('tool_calls') -%}": (
        "{%- for tc in ([] if follow.get('name') else message.get('tool_calls')) -%}"
    ),
}


class GemmaFormat(ChatFormat):
    markers = gemma.MARKERS

    @classmethod
    def mended_template(cls, source: str) -> str:
        for slow, quick in TEMPLATE_MENDS.items():
            source = source.replace(slow, quick)
        return source

    def render(self, messages: list[Json], template: Callable[[list[Json]], str]) -> str:
        prompt = template(messages)
        turn_is_closed = prompt.rfind(gemma.TURN_CLOSE) > prompt.rfind(gemma.TURN_OPEN)
        if messages[-1]["role"] == "tool" and turn_is_closed:
            return template(_text_first(messages))
        return prompt

    def declaration(self, tool: Json) -> Json:
        return declaration(tool)

    def parse_call(self, parts: Sequence[str], tools: Sequence[Json]) -> Call | None:
        return parse_call(parts)

    def call_rules(self, parameters: Mapping[str, Json]) -> list[str]:
        opening, closing, quote = map(self.token, (gemma.CALL_OPEN, gemma.CALL_CLOSE, gemma.QUOTE))
        if opening is None or closing is None or quote is None:
            raise RequestError(
                "This model's tokenizer has no tokens for tool calls. Leave tools out.",
                param="tools",
            )
        rules = ArgumentRules(special(quote))
        calls = " | ".join(
            f"{literal(f'call:{name}')} {_arguments(rules, name, schema)}"
            for name, schema in parameters.items()
        )
        return [f"call: {special(opening)} ({calls}) {special(closing)}", *rules.lines]


def _arguments(rules: ArgumentRules, name: str, schema: Json) -> str:
    try:
        if rule := rules.arguments(simplified(schema, f"The tool {name}")):
            return rule
        fault = "no arguments can fit it"
    except UnsupportedError as error:
        fault = str(error)
    except (TypeError, ValueError, AttributeError, KeyError, OverflowError, RecursionError):
        fault = "it is not a valid JSON Schema"
    raise RequestError(
        f"A call of {name} cannot be held to its parameters: {fault}. "
        "Simplify the schema, or use tool_choice='auto' without strict.",
        param="tools",
    )


def _text_first(messages: list[Json]) -> list[Json]:
    """Gemma's template puts a message's text after its calls' results and ends the turn there,
    which leaves the model none to answer in. As a message of its own, the text goes where it was
    written.
    """
    last = max((n for n, message in enumerate(messages) if "tool_calls" in message), default=0)
    said = dict(messages[last])
    calls = {"role": said["role"], "content": "", "tool_calls": said.pop("tool_calls", [])}
    return [*messages[:last], said, calls, *messages[last + 1 :]]
