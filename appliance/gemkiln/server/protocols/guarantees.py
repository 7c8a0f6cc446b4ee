"""Tells a guarantee, which is refused if it cannot be kept, from a hint, which can be ignored."""

import difflib
import re
from typing import Any

from gemkiln.server.errors import Refusal

USE_A_SCHEMA = "Give a JSON Schema, whose `enum` and `pattern` are enforced."
SEND_THE_HISTORY = "Send the whole conversation."
# Fields without which a reply would be wrong and not just different, each with the remedy.
GUARANTEES = {
    **dict.fromkeys(("guided_regex", "guided_choice", "guided_grammar"), USE_A_SCHEMA),
    **dict.fromkeys(("grammar", "regex", "ebnf", "structural_tag", "format"), USE_A_SCHEMA),
    **{
        f"structured_outputs.{kind}": USE_A_SCHEMA
        for kind in ("regex", "choice", "grammar", "structural_tag")
    },
    **dict.fromkeys(("functions", "function_call"), "Use tools and tool_choice."),
    **dict.fromkeys(("allowed_token_ids", "bad_words"), "Use logit_bias, or a JSON Schema."),
    **dict.fromkeys(("conversation", "thread", "prompt", "input", "messages"), SEND_THE_HISTORY),
    **dict.fromkeys(("system", "instructions"), "Send it as a system message."),
    **dict.fromkeys(("images", "documents", "prompt_embeds"), "Put them in a message."),
    **dict.fromkeys(("audio", "modalities"), "The model writes only text."),
    **dict.fromkeys(("schema", "tools", "tool_choice"), "This route does not take it."),
    "moderation": "gemkiln moderates nothing.",
    "suffix": "Use /v1/fill for a gap in a text.",
}
# A misspelling of one of these is refused too.
OFTEN_MEANT = ("schema", "response_format", "tools", "tool_choice", "structured_outputs")
# Servers and SDKs have too many names for a schema or a grammar to list them all.
TELLING_NAME = re.compile(
    r"schema|grammar|regex|json_?(mode|object)|response_?(format|mime)|tool_?choice"
    r"|guided_(?!decoding_backend|whitespace)",
    re.IGNORECASE,
)


def refuse_a_guarantee(name: str, option: str, value: Any) -> None:
    """For a field that would be ignored. `option` is our name for it, if we have one."""
    if option in GUARANTEES:
        remedy = GUARANTEES[option]
    elif meant := difflib.get_close_matches(name[:60], OFTEN_MEANT, 1, 0.85):
        remedy = f"If you meant {meant[0]}, mend its name or its type."
    elif _constrains(name, value):
        remedy = "Give a JSON Schema in the field `schema`, or force a tool with tool_choice."
    else:
        return
    message = f"gemkiln cannot honour {name:.64}, and ignores no guarantee. {remedy}"
    raise Refusal(400, message, "unsupported_parameter", name[:64])


def _constrains(name: str, value: Any) -> bool:
    """Whether the field, or one inside it, is a schema or is named as a constraint."""
    match value:
        case {"type": "json_schema" | "json_object"} | {"type": "object", "properties": dict()}:
            return True
        case dict() if any(_constrains(*member) for member in value.items()):
            return True
    return bool(value and TELLING_NAME.search(name))
