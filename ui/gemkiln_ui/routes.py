"""The routes behind the Chat tab. None takes a path or an address: a file is named by its hash."""

import json
import re
from typing import Annotated, Literal
from urllib.parse import quote

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from gemkiln import RequestError
from gemkiln_ui.chat.actions import Chat, UnsentMessage
from gemkiln_ui.chat.settings import Settings
from gemkiln_ui.feed import LINES, ReplyFeed
from gemkiln_ui.history.records import Json, StoredFile
from gemkiln_ui.rendering import export, pictures, views

Index = Annotated[int, Path(ge=0, lt=2**63)]
EXPORT_TYPES = {"md": "text/markdown", "json": "application/json"}


class ReplyRequest(BaseModel):
    settings: Settings = Settings()
    results: list[str] = []


class Revision(BaseModel):
    text: str


class Title(BaseModel):
    text: str = Field(max_length=200)


class ChatRoutes:
    def __init__(self, chat: Chat) -> None:
        self._chat, self._store = chat, chat.store

    def router(self) -> APIRouter:
        router = APIRouter(prefix="/page")
        for method, path, handler in (
            ("GET", "/view", self.view),
            ("GET", "/conversations", self.listing),
            ("GET", "/conversations/{identity}/live", self.follow),
            ("GET", "/conversations/{identity}/export/{form}", self.export),
            ("POST", "/conversations/{identity}/stop", self.stop),
            ("POST", "/conversations/{identity}/rename", self.rename),
            ("POST", "/conversations/{identity}/delete", self.delete),
            ("POST", "/composer", self.composer),
            ("POST", "/send", self.send),
            ("POST", "/messages/{message}/retry", self.retry),
            ("POST", "/messages/{message}/continue", self.resume),
            ("POST", "/messages/{message}/results", self.give_results),
            ("POST", "/messages/{message}/revise", self.revise),
            ("POST", "/messages/{message}/show", self.show),
            ("GET", "/messages/{message}/steps", self.inspect),
            ("POST", "/files", self.upload),
            ("GET", "/files/{digest}/{index}", self.seen),
            ("POST", "/files/{digest}/discard", self.discard),
        ):
            router.add_api_route(path, handler, methods=[method], response_model=None)
        return router

    def view(self, conversation: str = "") -> Json:
        return views.transcript(self._chat, conversation)

    def listing(self, search: str = "", limit: Annotated[int, Query(ge=1, le=10**6)] = 100) -> Json:
        return {"html": views.listing(self._chat, search, limit)}

    def follow(self, identity: str, request: Request) -> Response:
        if reply := self._chat.running.get(identity):
            return ReplyFeed(self._chat, reply, request, owns=False)
        return Response(json.dumps({"view": self.view(identity)}) + "\n", media_type=LINES)

    def export(self, identity: str, form: Literal["md", "json"]) -> Response:
        conversation = self._store.conversation(identity)
        if form == "json":
            content = export.as_json(conversation, self._store)
        else:
            content = export.as_markdown(conversation, self._chat.files.attached)
        name = re.sub(r"[^\w ,-]", "", conversation.title)[:60].strip() or "conversation"
        disposition = f"attachment; filename*=UTF-8''{quote(name)}.{form}"
        return Response(content, 200, {"Content-Disposition": disposition}, EXPORT_TYPES[form])

    def stop(self, identity: str) -> None:
        self._chat.stop(identity)

    def rename(self, identity: str, title: Title) -> None:
        self._store.rename(identity, title.text)

    def delete(self, identity: str) -> None:
        self._chat.stop(identity)
        self._store.delete(identity)

    def composer(self, unsent: UnsentMessage) -> Json:
        return views.composer(self._chat, unsent)

    def send(self, unsent: UnsentMessage, request: Request) -> Response:
        return ReplyFeed(self._chat, self._chat.send(unsent), request, owns=True)

    def retry(self, message: Index, body: ReplyRequest, request: Request) -> Response:
        return ReplyFeed(self._chat, self._chat.retry(message, body.settings), request, owns=True)

    def resume(self, message: Index, body: ReplyRequest, request: Request) -> Response:
        return ReplyFeed(self._chat, self._chat.resume(message, body.settings), request, owns=True)

    def give_results(self, message: Index, body: ReplyRequest, request: Request) -> Response:
        reply = self._chat.give_results(message, body.results, body.settings)
        return ReplyFeed(self._chat, reply, request, owns=True)

    def revise(self, message: Index, words: Revision) -> None:
        self._chat.revise(message, words.text)

    def show(self, message: Index) -> None:
        conversation = self._store.holding(message)
        self._store.show_branch(conversation.id, conversation.newest_leaf(message))

    def inspect(self, message: Index, index: int | None = None) -> Json:
        return views.inspector(self._store, message, index)

    async def upload(self, request: Request, name: str, image_tokens: int = 280) -> StoredFile:
        content = await request.body()
        return await run_in_threadpool(self._chat.files.upload, name, content, image_tokens)

    def seen(
        self,
        digest: str,
        index: Index,
        name: str,
        image_tokens: int,
        strip_tokens: int | None = None,
        small: bool = False,
    ) -> Response:
        """What the model gets. The file itself is never served, so it cannot run as markup."""
        self._store.require_file(digest, name)
        attached = self._chat.files.attached(
            StoredFile(
                digest=digest, name=name, image_tokens=image_tokens, strip_tokens=strip_tokens
            )
        )
        if attached.text is not None:
            return PlainTextResponse(attached.text)
        if index >= len(attached.views):
            raise RequestError(f"'{name}' has {len(attached.views)} pictures. Reload the page.")
        image = attached.views[index].image
        content = pictures.encoded(pictures.thumbnail(image) if small else image, "PNG")
        return Response(content, media_type="image/png")

    def discard(self, digest: str) -> None:
        self._store.discard_file(digest)
