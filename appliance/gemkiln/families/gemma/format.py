"""Gemma's side of the chat-format seam."""

from collections.abc import Callable, Collection, Mapping, Sequence

from gemkiln.errors import RequestError
from gemkiln.families.chat_format import Call, CallRules, ChatFormat
from gemkiln.families.gemma import markers as gemma
from gemkiln.families.gemma.call_grammar import MALFORMED, ArgumentRules
from gemkiln.families.gemma.call_parser import parse_call
from gemkiln.families.gemma.declarations import declaration
from gemkiln.schemas.lark import UnsupportedError, literal, special
from gemkiln.schemas.relax import relaxed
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
PROBE_TEXT = "Looking."
TEXT_BESIDE_A_CALL: list[Json] = [
    {"role": "user", "content": "Look."},
    {
        "role": "assistant",
        "content": PROBE_TEXT,
        "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": {}}}],
    },
    {"role": "tool", "tool_call_id": "1", "content": "Done."},
]


class GemmaFormat(ChatFormat):
    markers = gemma.MARKERS

    @classmethod
    def mended_template(cls, source: str) -> str:
        for slow, quick in TEMPLATE_MENDS.items():
            source = source.replace(slow, quick)
        return source

    def render(self, messages: list[Json], template: Callable[[list[Json]], str]) -> str:
        """The published template puts a message's text after its calls' results. After the last
        results that would end the model's turn, and earlier it would undo the prefix cache.
        """
        apart = [piece for message in messages for piece in _text_first(message)]
        if len(apart) > len(messages):
            probe = template(TEXT_BESIDE_A_CALL)
            if probe.rfind(PROBE_TEXT) > probe.rfind(gemma.CALL_OPEN):
                return template(apart)
        return template(messages)

    def declaration(self, tool: Json) -> Json:
        return declaration(tool)

    def parse_call(self, parts: Sequence[str], tools: Sequence[Json]) -> Call | None:
        return parse_call(parts)

    def call_heads(self, names: Sequence[str]) -> list[str]:
        return [f"call:{name}{{" for name in names]

    def call_rules(self, parameters: Mapping[str, Json], strict: Collection[str]) -> CallRules:
        opening, closing, quote = map(self.token, (gemma.CALL_OPEN, gemma.CALL_CLOSE, gemma.QUOTE))
        if opening is None or closing is None or quote is None:
            raise RequestError(
                "This model's tokenizer has no tokens for tool calls. Leave tools out.",
                param="tools",
            )
        rules, calls, loose = ArgumentRules(special(quote)), [], set()
        for name, schema in parameters.items():
            try:
                rule, is_whole = _arguments(rules, name, schema, strict=name in strict)
            except RequestError:
                if name in strict:
                    raise
                rule, is_whole = str(rules.any_arguments), False
            calls.append(f"{literal(f'call:{name}')} {rule}")
            if not is_whole:
                loose.add(name)
        return CallRules([f"call: {' | '.join(calls)}", *rules.lines], loose)


def _arguments(rules: ArgumentRules, name: str, schema: Json, *, strict: bool) -> tuple[str, bool]:
    """The rule, and whether it enforces the whole schema."""
    try:
        plain = simplified(schema, f"The tool {name}")
        enforced = plain if strict else relaxed(plain)
        if rule := rules.arguments(enforced, lenient=not strict):
            return rule, enforced == plain and not rules.gave_way
        fault = "no arguments can fit it"
    except UnsupportedError as error:
        fault = str(error)
    except (*MALFORMED, RecursionError):
        fault = "it is not a valid JSON Schema"
    raise RequestError(
        f"A call of {name} cannot be held to its parameters: {fault}. "
        "Simplify the schema, or leave strict out.",
        param="tools",
    )


def _text_first(message: Json) -> list[Json]:
    """As a message of its own, the text goes where the model wrote it."""
    content = message["content"]
    texts = [content] if isinstance(content, str) else [part.get("text", "") for part in content]
    if "tool_calls" not in message or not "".join(texts).strip():
        return [message]
    said = dict(message)
    return [said, {"role": said["role"], "content": "", "tool_calls": said.pop("tool_calls")}]
