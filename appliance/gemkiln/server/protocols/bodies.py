"""The bodies of requests, and the Python API's options that each stands for.

No part can hold a path: a picture is a data URL, or it is refused.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model

from gemkiln.options import CHAT_OPTIONS, FILL_OPTIONS, READ_OPTIONS, Options
from gemkiln.server import limits
from gemkiln.server.errors import Refusal

# OpenAI's parameters that we lack, with the values that ask for nothing.
NEUTRAL: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "logit_bias": ({},),
    "store": (False,),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "verbosity": ("medium",),
}


class Closed(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Echoed(BaseModel):
    """Clients send back what they got, with fields of their own."""

    model_config = ConfigDict(strict=True, extra="ignore")


class TextPart(Echoed):
    type: Literal["text"]
    text: str


class ImageUrl(Closed):
    url: str = Field(description="A base64 data: URL.")
    detail: Literal["auto", "low", "high", "original"] | None = None


class ImagePart(Echoed):
    type: Literal["image_url"]
    image_url: ImageUrl


class FileContent(Closed):
    file_data: str = Field(description="A picture, a PDF or a text, in base64 or as a data: URL.")
    filename: str | None = None


class FilePart(Echoed):
    type: Literal["file"]
    file: FileContent


Part = Annotated[TextPart | ImagePart | FilePart, Field(discriminator="type")]


class Message(Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    function_call: None = None
    audio: None = None

    @property
    def pictures(self) -> list[str]:
        parts = self.content if isinstance(self.content, list) else []
        files = (part for part in parts if not isinstance(part, TextPart))
        return [p.image_url.url if isinstance(p, ImagePart) else p.file.file_data for p in files]


Messages = Annotated[list[Message], Field(min_length=1, max_length=limits.MOST_MESSAGES)]
Stop = Annotated[str, Field(max_length=limits.LONGEST_STOP)]


class NamedSchema(Closed):
    name: str | None = None
    description: str | None = None
    json_schema: dict[str, Any] = Field({}, alias="schema")
    strict: bool | None = None


class ResponseFormat(Closed):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def as_schema(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (named := self.json_schema is not None):
            message = f"A response_format of type {self.type} {'takes no' if named else 'needs a'}"
            raise Refusal(400, f"{message} json_schema. Mend it.", param="response_format")
        if self.json_schema is None:
            return {"type": "object"} if self.type == "json_object" else None
        schema, purpose = self.json_schema.json_schema, self.json_schema.description
        if not purpose:
            return schema
        return schema | {"description": f"{purpose} {schema.get('description', '')}".rstrip()}


class StreamOptions(Closed):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class Body(Closed):
    model: str | None = None

    def fields(self, names: tuple[str, ...]) -> dict[str, Any]:
        given = self.model_dump(by_alias=True, exclude={"messages", "images", "prompt"})
        return {name: given[name] for name in names if given[name] is not None}


def with_options(names: tuple[str, ...]) -> Any:
    """A body with a field for each option. The Python API checks their limits."""
    fields: dict[str, Any] = {
        field_name: (
            field.annotation | None,
            Field(None, alias=field.alias, description=field.description),
        )
        for field_name, field in Options.model_fields.items()
        if (field.alias or field_name) in names and field.annotation
    }
    return create_model("OptionsBody", __base__=Body, **fields)


class ChatBody(with_options(CHAT_OPTIONS)):  # type: ignore[misc]
    messages: Messages
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    stream_canvas: bool | None = Field(None, description="Adds `step` and `progress` chunks.")
    max_completion_tokens: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=limits.MOST_STOPS)] | None = None
    tools: list[dict[str, Any]] | None = Field(None, max_length=limits.MOST_TOOLS)
    tool_choice: str | dict[str, Any] | None = None
    response_format: ResponseFormat | None = None
    json_schema: dict[str, Any] | None = Field(None, alias="schema")
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )
    n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    store: bool | None = None
    modalities: list[str] | None = None
    service_tier: str | None = None
    verbosity: str | None = None
    # Labels for a provider's records, which ask nothing of the reply.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, Any] | None = None

    @property
    def pictures(self) -> list[str]:
        return [url for message in self.messages for url in message.pictures]

    def options(self) -> dict[str, Any]:
        self._refuse_what_we_lack()
        options, effort = dict(self.fields(CHAT_OPTIONS)), self.reasoning_effort
        shape = self.response_format and self.response_format.as_schema()
        for theirs, ours, value in (
            ("max_completion_tokens", "max_tokens", self.max_completion_tokens),
            ("reasoning_effort", "thinking", effort and effort not in ("none", "minimal")),
            ("response_format", "schema", shape),
        ):
            if value is not None and options.setdefault(ours, value) != value:
                raise Refusal(400, f"{theirs} and {ours} disagree. Give one.", param=theirs)
        return options

    def _refuse_what_we_lack(self) -> None:
        for name, neutral in NEUTRAL.items():
            if (value := getattr(self, name)) is not None and value not in neutral:
                message = f"gemkiln cannot honour {name}={value!r:.60}. Leave it out."
                raise Refusal(400, message, "unsupported_parameter", name)
        for name in ("stream_options", "stream_canvas"):
            if getattr(self, name) and not self.stream:
                raise Refusal(400, f"{name} needs stream to be true. Set that too.", param=name)


class ReadBody(with_options(READ_OPTIONS)):  # type: ignore[misc]
    text: str = ""
    questions: dict[str, list[str]]
    images: list[str] = Field([], description="Base64 data: URLs.")

    @property
    def pictures(self) -> list[str]:
        return self.images

    def options(self) -> dict[str, Any]:
        return dict(self.fields(READ_OPTIONS))


class FillBody(with_options(FILL_OPTIONS)):  # type: ignore[misc]
    text: str | list[str | int]
    prompt: str | Messages | None = None
    images: list[str] = Field([], description="Base64 data: URLs.")

    @property
    def pictures(self) -> list[str]:
        messages = self.prompt if isinstance(self.prompt, list) else []
        return [*self.images, *(url for message in messages for url in message.pictures)]

    def options(self) -> dict[str, Any]:
        return dict(self.fields(FILL_OPTIONS))
