"""The body of a message, which also serves for counting its tokens."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from gemkiln.api.appliance import Appliance
from gemkiln.server import limits
from gemkiln.server.protocols.messages.blocks import Conversation
from gemkiln.server.protocols.messages.reply import AnthropicError, MessageWriter
from gemkiln.server.protocols.parts import (
    ReplyBody,
    function_choice,
    function_tool,
    unusable_choice,
)
from gemkiln.server.protocols.protocol import (
    Json,
    Order,
    QueryOrder,
    ReplyOrder,
    Route,
    unreadable,
)

CHOICES = {"auto": "auto", "none": "none", "any": "required"}
Content = str | Annotated[list[Json], Field(fail_fast=True)]


class Turn(BaseModel):
    model_config = ConfigDict(strict=True, extra="ignore")

    role: Literal["user", "assistant", "system"]
    content: Content


class MessagesBody(ReplyBody):
    messages: list[Turn] = Field(min_length=1, max_length=limits.MOST_MESSAGES, fail_fast=True)
    system: Content | None = None
    tool_choice: Json | None = None
    output_config: Json | None = None


class MessagesOrder(Order[MessagesBody]):
    own_fields = ("messages", "system", "stream", "tools", "tool_choice")

    def __init__(self, body: MessagesBody) -> None:
        super().__init__(body)
        conversation = Conversation(body.system, [dict(turn) for turn in body.messages])
        self.prompts = [conversation.messages]
        self.ignored += conversation.ignored
        if conversation.ends_in_a_prefill:
            self.set_option("continue_final_message", True, "messages")
        tools = [self._function(tool, f"tools[{n}]") for n, tool in enumerate(body.tools or ())]
        self.set_option("tools", list(filter(None, tools)) or None, "tools")
        if body.tool_choice:
            self.set_option("tool_choice", _choice(body.tool_choice), "tool_choice")
            if body.tool_choice.get("disable_parallel_tool_use"):
                self.set_option("parallel_tool_calls", False, "tool_choice")

    def _function(self, tool: Json, where: str) -> Json | None:
        match tool.get("type") or "custom", tool:
            case "custom", {"name": str(name), "input_schema": dict(schema)}:
                if examples := tool.get("input_examples"):
                    schema = {"examples": examples} | schema
                return function_tool(name, tool.get("description"), schema, tool.get("strict"))
            case str(kind), _ if kind not in ("custom", "function"):
                # Anthropic runs it, or only its own models know its parameters.
                self.ignored.append(f"tools.{kind}")
                return None
        raise unreadable(where, "its name and its input_schema")


class CreateOrder(MessagesOrder, ReplyOrder[MessagesBody]):
    def __init__(self, body: MessagesBody) -> None:
        super().__init__(body)
        self.streamed = bool(body.stream)

    def writer(self, appliance: Appliance) -> MessageWriter:
        return MessageWriter(self, appliance)


class CountOrder(MessagesOrder, QueryOrder[MessagesBody]):
    async def answer(self, appliance: Appliance, options: Json) -> tuple[Json, None]:
        return {"input_tokens": len(await appliance.atokenize(self.prompts[0], **options))}, None


def _choice(choice: Json) -> Any:
    match choice:
        case {"type": str(kind)} if kind in CHOICES:
            return CHOICES[kind]
        case {"type": "tool", "name": str(name)}:
            return function_choice(name)
    raise unusable_choice()


ROUTES = (
    Route("/v1/messages", "Anthropic's Messages", MessagesBody, CreateOrder, True, AnthropicError),
    Route(
        "/v1/messages/count_tokens",
        "The length of a message's prompt",
        MessagesBody,
        CountOrder,
        errors=AnthropicError,
    ),
)
