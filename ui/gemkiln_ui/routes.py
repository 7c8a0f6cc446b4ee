"""The routes behind the Chat tab. None takes a path or an address: a file is named by its hash."""

from typing import Annotated, Literal
from urllib.parse import quote

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from gemkiln import RequestError
from gemkiln_ui.chat.actions import Chat, UnsentMessage
from gemkiln_ui.chat.running import RunningReply
from gemkiln_ui.chat.settings import Settings
from gemkiln_ui.feed import reply_feed
from gemkiln_ui.history.records import Json, StoredFile
from gemkiln_ui.rendering import export, pictures, views
from gemkiln_ui.rendering.transcript import ViewRequest, transcript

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
            ("GET", "/pulse", self.pulse),
            ("GET", "/view", self.view),
            ("GET", "/conversations", self.listing),
            ("GET", "/conversations/{identity}/reply", self.follow),
            ("GET", "/conversations/{identity}/export/{form}", self.export),
            # A server that is draining takes no POST, and a reply must still be stoppable.
            ("DELETE", "/conversations/{identity}/reply", self.stop),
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

    def pulse(self) -> Json:
        """Every open tab asks for this every few seconds."""
        self._chat.presence.note_tab()
        return {"revision": self._store.revision()}

    def view(self, asked: Annotated[ViewRequest, Query()]) -> Json:
        return transcript(self._chat, asked)

    def listing(self, search: str = "", limit: Annotated[int, Query(ge=1, le=10**6)] = 100) -> Json:
        return {"html": views.listing(self._chat, search, limit)}

    def follow(self, identity: str, request: Request) -> Response:
        if reply := self._chat.running.get(identity):
            return reply_feed(reply, reply.frame, request)
        return Response(status_code=204)

    def export(self, identity: str, form: Literal["md", "json"]) -> Response:
        conversation = self._store.conversation(identity)
        if form == "json":
            content = export.as_json(conversation, self._store)
        else:
            content = export.as_markdown(conversation, self._store, self._chat.files.attached)
        name = export.file_name(conversation.title)
        disposition = f"attachment; filename*=UTF-8''{quote(name)}.{form}"
        return Response(content, 200, {"Content-Disposition": disposition}, EXPORT_TYPES[form])

    def stop(self, identity: str) -> None:
        self._chat.stop(identity)

    def rename(self, identity: str, title: Title) -> None:
        self._store.rename(identity, title.text)

    def delete(self, identity: str) -> None:
        self._chat.delete(identity)

    def composer(self, unsent: UnsentMessage) -> Json:
        return views.composer(self._chat, unsent)

    def send(self, unsent: UnsentMessage, request: Request) -> Response:
        return _from_its_start(self._chat.send(unsent), request)

    def retry(self, message: Index, body: ReplyRequest, request: Request) -> Response:
        return _from_its_start(self._chat.retry(message, body.settings), request)

    def resume(self, message: Index, body: ReplyRequest, request: Request) -> Response:
        return _from_its_start(self._chat.resume(message, body.settings), request)

    def give_results(self, message: Index, body: ReplyRequest, request: Request) -> Response:
        reply = self._chat.give_results(message, body.results, body.settings)
        return _from_its_start(reply, request)

    def revise(self, message: Index, words: Revision) -> None:
        self._chat.revise(message, words.text)

    def show(self, message: Index) -> None:
        self._chat.show(message)

    def inspect(self, message: Index, index: int | None = None) -> Json:
        return views.inspector(self._store.steps, message, index)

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
        encoding: str | None = None,
        small: bool = False,
    ) -> Response:
        """What the model gets. The file itself is never served, so it cannot run as markup."""
        self._store.uploads.require(digest, name)
        attached = self._chat.files.attached(
            StoredFile(
                digest=digest,
                name=name,
                image_tokens=image_tokens,
                strip_tokens=strip_tokens,
                encoding=encoding,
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
        self._store.uploads.discard(digest)


def _from_its_start(reply: RunningReply, request: Request) -> Response:
    return reply_feed(reply, reply.first_frame, request)
