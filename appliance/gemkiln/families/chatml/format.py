"""ChatML's side of the chat-format seam."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import takewhile

from gemkiln.errors import RequestError
from gemkiln.families.chat_format import Call, CallRules, ChatFormat, Markers
from gemkiln.families.chatml.call_grammar import call_rules
from gemkiln.families.chatml.calls import FUNCTION_OPEN, parse_call
from gemkiln.schemas.subschemas import with_each
from gemkiln.schemas.values import Json

MARKERS = Markers(
    ends=("<|im_end|>", "<|endoftext|>"),
    turn_open="<|im_start|>",
    turn_close="<|im_end|>",
    thought_open="<think>",
    thought_close="</think>",
    thought_label="\n",
    call_open="<tool_call>",
    call_close="</tool_call>",
    string_quote=None,
    padded=True,
    all=(
        *("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"),
        *("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"),
    ),
)


class ChatMlFormat(ChatFormat):
    """Turns, and thoughts if the tokenizer can mark them."""

    markers = MARKERS

    @property
    def can_call(self) -> bool:
        return False

    def require_abilities(self, *, thinking: bool, tools: bool) -> None:
        if thinking and not self.can_think:
            raise RequestError(
                "This model cannot think first. Leave thinking out.", param="thinking"
            )
        if tools and not self.can_call:
            raise _no_calls()

    def render(self, messages: list[Json], template: Callable[[list[Json]], str]) -> str:
        """Some templates take only strings, and Qwen's takes one system message, at the start."""
        messages = [message | {"content": _text(message)} for message in messages]
        try:
            return template(messages)
        except RequestError:
            if all(message["role"] != "system" for message in messages[1:]):
                raise
        leading = list(takewhile(lambda message: message["role"] == "system", messages))
        system = [{"role": "system", "content": "\n\n".join(map(_text, leading))}]
        rest = [m | {"role": "user"} if m["role"] == "system" else m for m in messages]
        return template(system[: len(leading)] + rest[len(leading) :])

    def parse_call(self, parts: Sequence[str], tools: Sequence[Json]) -> Call | None:
        return None

    def call_rules(self, parameters: Mapping[str, Json], strict: Collection[str]) -> CallRules:
        raise _no_calls()


class QwenFormat(ChatMlFormat):
    """With calls as `<function=NAME>` and `<parameter=KEY>`."""

    @property
    def can_call(self) -> bool:
        return None not in map(self.token, (MARKERS.call_open, MARKERS.call_close))

    def declaration(self, tool: Json) -> Json:
        function = tool["function"]
        if "parameters" not in function:
            return tool
        return tool | {"function": function | {"parameters": _shown(function["parameters"])}}

    def parse_call(self, parts: Sequence[str], tools: Sequence[Json]) -> Call | None:
        return parse_call("".join(parts), tools)

    def call_heads(self, names: Sequence[str]) -> list[str]:
        return [f"{FUNCTION_OPEN}{name}>" for name in names]

    def call_rules(self, parameters: Mapping[str, Json], strict: Collection[str]) -> CallRules:
        return call_rules(parameters, strict)


def _no_calls() -> RequestError:
    return RequestError("This model cannot call tools. Leave tools out.", param="tools")


def _text(message: Json) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _shown(schema: Json) -> Json:
    """A custom tool's grammar is in its description already."""
    return with_each({word: value for word, value in schema.items() if word != "x-lark"}, _shown)
