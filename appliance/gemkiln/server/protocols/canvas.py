"""gemkiln's own routes, for what only a canvas can do: `read` and `fill`."""

from dataclasses import asdict
from typing import Any

from pydantic import Field

from gemkiln.api.appliance import Appliance
from gemkiln.events import Stats
from gemkiln.media.data_urls import data_url
from gemkiln.options import FILL_OPTIONS, READ_OPTIONS
from gemkiln.server.protocols.chat_completions.request import Messages, plain_messages
from gemkiln.server.protocols.protocol import AnyBody, Json, QueryOrder, Route, with_options


class ReadBody(with_options(READ_OPTIONS)):  # type: ignore[misc]
    text: str = ""
    questions: dict[str, list[str]]
    images: list[str] = Field([], description="Base64 data: URLs.", fail_fast=True)


class FillBody(with_options(FILL_OPTIONS)):  # type: ignore[misc]
    text: str | list[str | int]
    prompt: str | Messages | None = None
    images: list[str] = Field([], description="Base64 data: URLs.", fail_fast=True)


class CanvasOrder(QueryOrder[AnyBody]):
    body: Any
    prompt_field = "text"

    @property
    def content(self) -> Any:
        return self.body.model_dump(exclude_none=True)

    @property
    def pictures(self) -> list[str]:
        return [*self.body.images, *super().pictures]

    def _images(self) -> list[bytes]:
        return [data_url(url, f"Picture {n}") for n, url in enumerate(self.body.images, 1)]


class ReadOrder(CanvasOrder[ReadBody]):
    allowed, own_fields = READ_OPTIONS, ("text", "questions", "images")

    async def answer(self, appliance: Appliance, options: Json) -> tuple[Json, Stats]:
        body = self.body
        reading = await appliance.aread(body.text, body.questions, self._images(), **options)
        return {"answers": [asdict(answer) for answer in reading.answers]}, reading.stats


class FillOrder(CanvasOrder[FillBody]):
    allowed, own_fields = FILL_OPTIONS, ("text", "prompt", "images")

    def __init__(self, body: FillBody) -> None:
        super().__init__(body)
        prompt = body.prompt
        self.prompts = [plain_messages(prompt) if isinstance(prompt, list) else prompt]

    async def answer(self, appliance: Appliance, options: Json) -> tuple[Json, Stats]:
        filling = await appliance.afill(self.body.text, self.prompts[0], self._images(), **options)
        return {"text": filling.text, "gaps": filling.gaps}, filling.stats


ROUTES = (
    Route("/v1/read", "Answers multiple-choice questions in one step", ReadBody, ReadOrder),
    Route("/v1/fill", "Completes a text whose gaps are marked as [___]", FillBody, FillOrder),
)
