"""The body of a response."""

from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from gemkiln.api.appliance import Appliance
from gemkiln.server import limits
from gemkiln.server.errors import Refusal
from gemkiln.server.protocols.parts import USERS_CONTENT, ReplyBody
from gemkiln.server.protocols.protocol import Json, ReplyOrder, Route, unreadable
from gemkiln.server.protocols.responses.items import KNOWN, kind_of, message_of
from gemkiln.server.protocols.responses.memory import Items, Memory
from gemkiln.server.protocols.responses.reply import ResponseWriter
from gemkiln.server.protocols.responses.tools import Tools

LOGPROBS = "message.output_text.logprobs"
SUMMARY = ("reasoning.summary", "reasoning.generate_summary")


class ResponseBody(ReplyBody):
    input: str | Annotated[list[Json], Field(max_length=limits.MOST_MESSAGES, fail_fast=True)] = (
        Field([], examples=["Hello"])
    )
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    include: Annotated[list[str], Field(fail_fast=True)] | None = None
    max_output_tokens: int | None = None
    reasoning: Json | None = None
    text: Json | None = None
    truncation: Literal["auto", "disabled"] | None = None
    metadata: Json | None = None


class ResponseOrder(ReplyOrder[ResponseBody]):
    own_fields = (
        *("input", "instructions", "previous_response_id", "store", "include", "stream"),
        *("tools", "tool_choice"),
    )
    prompt_field = "input"

    def __init__(self, memory: Memory, body: ResponseBody) -> None:
        super().__init__(body)
        self.streamed, self._memory = bool(body.stream), memory
        self._as_summary = any(name in self.ignored for name in SUMMARY)
        self.ignored = [name for name in self.ignored if name not in SUMMARY]
        self.ignored += [f"include.{name}" for name in body.include or () if name != LOGPROBS]
        if LOGPROBS in (body.include or ()) or body.top_logprobs:
            self.set_option("logprobs", True, "include")
        self._conversation = self._read_conversation()
        instructions = [{"role": "system", "content": body.instructions}] * bool(body.instructions)
        messages, added_tools = self._read_items()
        self.prompts = [[*instructions, *messages]]
        self._tools = Tools([*(body.tools or ()), *added_tools])
        self.ignored += self._tools.hosted
        tools, choice = self._tools.chosen(body.tool_choice)
        self.set_option("tools", tools or None, "tools")
        self.set_option("tool_choice", choice, "tool_choice")

    def writer(self, appliance: Appliance) -> ResponseWriter:
        return ResponseWriter(self, appliance, self._tools, self._keep, as_summary=self._as_summary)

    def _keep(self, response_id: str, output: list[Json]) -> bool:
        if self.body.store is False:
            return False
        for item in output:
            self._memory.keep(item["id"], Items.of([item]))
        return self._memory.keep(response_id, Items.joined([self._conversation, Items.of(output)]))

    def _read_conversation(self) -> Items:
        """The previous response's items and the new ones, with references resolved."""
        given, previous = self.body.input, self.body.previous_response_id
        if not (given or previous):
            raise Refusal(400, "input is missing. Add it.", "missing_required_parameter", "input")
        parts = [self._recall(previous, "previous_response_id")] if previous else []
        self._first_new = len(parts[0].items) if parts else 0
        recalled = 0
        for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
            if kind_of(item) == "item_reference":
                parts.append(self._recall(str(item.get("id")), "input"))
                if (recalled := recalled + parts[-1].characters) > limits.MOST_CHARACTERS:
                    raise limits.too_large("The request", limits.MOST_CHARACTERS, "characters")
            else:
                parts.append(Items.of([item]))
        if sum(len(part.items) for part in parts) > limits.MOST_MESSAGES:
            raise limits.too_large("The conversation", limits.MOST_MESSAGES, "items")
        return Items.joined(parts)

    def _read_items(self) -> tuple[list[Json], list[Any]]:
        """The messages, and any tools that items declare."""
        messages, tools = [], []
        for number, item in enumerate(self._conversation.items, -self._first_new):
            match kind_of(item), item:
                case "additional_tools", {"tools": list(declared)}:
                    tools += declared
                case kind, _ if kind in KNOWN:
                    messages.append(message_of(item, f"input[{number}]"))
                case str(kind), _ if kind not in USERS_CONTENT:
                    # a hosted tool's work, or another provider's own state
                    self.ignored.append(f"input.{kind}")
                case _:
                    raise unreadable(
                        f"input[{number}]", "a message with a role and this as its content"
                    )
        return messages, tools

    def _recall(self, key: str, param: str) -> Items:
        if kept := self._memory.recall(key):
            return kept
        message = (
            f"{key!r:.80} is not found: the server remembers only recent responses, and none from "
            "before its start. Send the whole conversation as input."
        )
        raise Refusal(400, message, "previous_response_not_found", param)


def route() -> Route:
    """Each server has a memory of its own."""
    order = partial(ResponseOrder, Memory())
    return Route("/v1/responses", "OpenAI's Responses", ResponseBody, order, streams=True)
