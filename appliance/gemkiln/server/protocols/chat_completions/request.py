"""The body of a chat completion. Its messages and tools are in the Python API's own form."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator
from pydantic_core import PydanticCustomError

from gemkiln.api.appliance import Appliance
from gemkiln.server import limits
from gemkiln.server.errors import Refusal
from gemkiln.server.protocols.chat_completions.reply import ChatWriter
from gemkiln.server.protocols.choices import Choices, StreamOptions
from gemkiln.server.protocols.parts import USERS_CONTENT, ReplyBody, only_allowed, result_content
from gemkiln.server.protocols.protocol import Json, ReplyOrder, Route


class Echoed(BaseModel):
    """Clients send back what they got, with fields of their own."""

    model_config = ConfigDict(strict=True, extra="ignore")


class TextPart(Echoed):
    type: Literal["text"]
    text: str


class ThinkingPart(Echoed):
    type: Literal["thinking", "reasoning", "redacted_thinking"]
    thinking: str | list[Any] | None = None
    text: str | None = None


class RefusalPart(Echoed):
    type: Literal["refusal"]
    refusal: str


class ImageUrl(Echoed):
    url: str = Field(description="A base64 data: URL.")
    detail: Literal["auto", "low", "high", "original"] | None = None


class ImagePart(Echoed):
    type: Literal["image_url"]
    image_url: ImageUrl

    @field_validator("image_url", mode="before")
    @classmethod
    def _wrap_a_bare_url(cls, given: Any) -> Any:
        return {"url": given} if isinstance(given, str) else given


class FileContent(Echoed):
    file_data: str = Field(description="A picture, a PDF or a text, in base64 or as a data: URL.")
    filename: str | None = None


class FilePart(Echoed):
    type: Literal["file"]
    file: FileContent


Part = Annotated[
    TextPart | ThinkingPart | RefusalPart | ImagePart | FilePart, Field(discriminator="type")
]


class Message(Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[Part], Field(fail_fast=True)] | Json | None = None
    tool_calls: Annotated[list[Json], Field(fail_fast=True)] | None = None
    tool_call_id: str | int | None = None
    reasoning_content: str | None = None
    # Clients have notes of their own under these names too, so no type is refused.
    name: Any = None
    is_error: Any = None
    reasoning: Any = None
    thinking: Any = None
    function_call: None = None
    audio: None = None

    @model_validator(mode="before")
    @classmethod
    def _lose_no_content(cls, given: Any) -> Any:
        match given:
            case {"role": "tool", "content": content} if content != []:
                return given | {"content": result_content(content, USERS_CONTENT)}
            case {"role": "assistant", "refusal": str(refusal)} if not given.get("content"):
                return given | {"content": refusal}
            case {"role": "user", "images": [_, *_]}:  # Ollama's form
                raise PydanticCustomError("images", "Give its images as image_url parts of content")
        return given


Messages = Annotated[
    list[Message], Field(min_length=1, max_length=limits.MOST_MESSAGES, fail_fast=True)
]


def plain_messages(messages: list[Message]) -> list[Json]:
    return [message.model_dump(exclude_none=True) for message in messages]


class ChatBody(ReplyBody):
    messages: Messages
    n: Choices | None = None
    stream_options: StreamOptions | None = None
    stream_canvas: bool | None = Field(None, description="Adds `step` and `progress` chunks.")
    max_completion_tokens: int | None = None
    response_format: Json | None = None
    reasoning_effort: str | None = None


class ChatOrder(ReplyOrder[ChatBody]):
    own_fields = ("messages", "n", "stream", "stream_canvas", "tools", "tool_choice")

    def __init__(self, body: ChatBody) -> None:
        super().__init__(body)
        if body.stream_canvas and not body.stream:
            message = "stream_canvas needs stream to be true. Set that too."
            raise Refusal(400, message, param="stream_canvas")
        self.prompts = [plain_messages(body.messages)]
        self.choices, self.streamed = body.n or 1, bool(body.stream)
        tools, choice = list(filter(self._is_the_clients, body.tools or ())), body.tool_choice
        match choice:
            case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(listed)}}:
                tools, choice = only_allowed(tools, listed), mode
        self.set_option("tools", tools or None, "tools")
        self.set_option("tool_choice", choice, "tool_choice")

    def writer(self, appliance: Appliance) -> ChatWriter:
        return ChatWriter(self, appliance)

    def _is_the_clients(self, tool: Json) -> bool:
        kind = tool.get("type")
        if hosted := isinstance(kind, str) and kind not in ("function", "custom"):
            self.ignored.append(f"tools.{kind}")
        return not hosted


ROUTE = Route(
    "/v1/chat/completions", "OpenAI's Chat Completions", ChatBody, ChatOrder, streams=True
)
