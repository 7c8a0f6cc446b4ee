"""Chooses a reply's guide, and how much of each schema that guide enforces.

What is strict is enforced whole or refused. Anything else is enforced as far as a grammar can, and
the rest is checked when the reply has ended.
"""

import json
from collections.abc import Sequence

from llguidance import LLMatcher

from gemkiln.chat.grammars.call_guide import CallGuide
from gemkiln.chat.grammars.guide import Guide, Guides
from gemkiln.chat.grammars.leftovers import Leftovers
from gemkiln.chat.grammars.reply_grammar import calls_grammar, reply_grammar, value_grammar
from gemkiln.chat.reply.bare_calls import BareCalls
from gemkiln.chat.request.schemas import StrictSchema
from gemkiln.errors import RequestError
from gemkiln.families.chat_format import CallRules, ChatFormat
from gemkiln.options import Options
from gemkiln.schemas.relax import relaxed, without_unknown_formats
from gemkiln.schemas.simplify import simplified
from gemkiln.schemas.subschemas import with_each
from gemkiln.schemas.values import Json


def value_guide(guides: Guides, schema: Json) -> Guide:
    """For a reply that is a JSON value and nothing else."""
    return _enforced(guides, schema)[1]


def reply_guide(
    guides: Guides, options: Options, chat_format: ChatFormat, prompt: Sequence[int]
) -> Guide | None:
    can_call = bool(options.tools) and chat_format.token(chat_format.markers.call_open) is not None
    if not (options.has_reply_grammar or can_call):
        return None
    answer, unchecked = None, None
    if options.json_schema is not None:
        answer, alone = _enforced(guides, options.json_schema)
        unchecked = alone.leftovers.answer
    whole = _parameters(options)
    strict = {tool["function"]["name"] for tool in options.tools if tool["function"].get("strict")}

    def guide_for(parameters: dict[str, Json]) -> Guide:
        if options.has_reply_grammar:
            rules = chat_format.call_rules(parameters, strict) if parameters else None
            in_thought = chat_format.ends_in_thought(prompt)
            grammar = reply_grammar(options, chat_format, answer, rules, in_thought=in_thought)
            guide = guides.start(grammar)
        else:
            several = options.parallel_tool_calls
            rules, matcher = _compiled_calls(guides, chat_format, parameters, strict, several)
            bare_calls = BareCalls.of_reply(chat_format, options, prompt)
            guide = CallGuide(matcher, guides.model, chat_format, bare_calls, several=several)
        loose = rules.loose if rules else ()
        guide.leftovers = Leftovers(
            unchecked,
            {name: own for name, own in whole.items() if name in loose or parameters[name] != own},
        )
        return guide

    try:
        return guide_for(whole)
    except RequestError:
        for name in sorted(strict & whole.keys()):
            _require_sound_grammars(guides, name, whole[name])
        if whole.keys() <= strict:
            raise
    # The schemas did not compile, so tools that are not strict are held to the syntax alone.
    return guide_for({name: own if name in strict else {} for name, own in whole.items()})


def _require_sound_grammars(guides: Guides, tool: str, schema: Json) -> Json:
    """Compiles each Lark grammar alone, so that a fault's place is in the caller's own lines."""
    grammar = schema.get("x-lark")
    if isinstance(grammar, str) and (fault := guides.fault_in(grammar)):
        raise RequestError(
            f"The Lark grammar of the tool {tool} cannot be used: {fault}. Mend it.", param="tools"
        ) from None
    return with_each(schema, lambda inner: _require_sound_grammars(guides, tool, inner))


def _compiled_calls(
    guides: Guides,
    chat_format: ChatFormat,
    parameters: dict[str, Json],
    strict: set[str],
    several: bool,
) -> tuple[CallRules, LLMatcher]:
    def compile_tools() -> tuple[CallRules, LLMatcher]:
        rules = chat_format.call_rules(parameters, strict)
        return rules, guides.matcher(calls_grammar(rules, chat_format, several=several))

    return guides.for_tools(json.dumps([parameters, sorted(strict), several]), compile_tools)


def _enforced(guides: Guides, schema: Json) -> tuple[Json, Guide]:
    """What a grammar can enforce of an answer's schema, and a guide for that alone."""
    plain = simplified(schema, "The schema")
    try:
        return plain, guides.start(value_grammar(plain))
    except RequestError as error:
        loose = without_unknown_formats(relaxed(plain))
        if isinstance(schema, StrictSchema) or loose == plain:
            raise RequestError(str(error), param="schema") from None
    guide = guides.start(value_grammar(loose))
    guide.leftovers = Leftovers(schema)
    return loose, guide


def _parameters(options: Options) -> dict[str, Json]:
    """The tools that may be called, each with the schema of its arguments."""
    choice, schemas = options.tool_choice, {}
    for function in (tool["function"] for tool in options.tools if choice != "none"):
        if isinstance(choice, dict) and choice["function"]["name"] != function["name"]:
            continue
        takes_none = options.forces_a_call or function.get("strict")
        schemas[function["name"]] = function.get("parameters") or (
            {"properties": {}} if takes_none else {}
        )
    return schemas
