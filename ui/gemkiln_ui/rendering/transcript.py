"""A conversation's shown branch, of which a tab holds only a window."""

import json
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from gemkiln import GemkilnError
from gemkiln.store.names import STARTER
from gemkiln_ui.chat.actions import Chat
from gemkiln_ui.history.records import Conversation, Json, Message
from gemkiln_ui.rendering.canvas import as_written, draft_text
from gemkiln_ui.rendering.markdown import markdown
from gemkiln_ui.rendering.pictures import address
from gemkiln_ui.rendering.templates import render

# In messages. A browser's work for each key and each step grows with what it holds.
FIRST_WINDOW, LARGEST_WINDOW = 16, 48
Count = Annotated[int, Field(ge=0)]


class ViewRequest(BaseModel):
    """`start` and `end` count the branch's messages. Without `end`, the window follows its end."""

    conversation: str = ""
    start: Count | None = None
    end: Count | None = None
    # The side that stays when the window would be too large.
    keeps: Literal["start", "end"] = "end"
    # A message that the window must hold.
    around: int | None = None
    # A reply that the tab is still playing, though it may have ended.
    playing: int | None = None

    def window(self, thread: list[int]) -> range:
        end = min(self.end or len(thread), len(thread))
        start = min(end - FIRST_WINDOW, end if self.start is None else self.start)
        if self.keeps == "start":
            end = min(end, max(0, start) + LARGEST_WINDOW)
        window = range(max(0, start, end - LARGEST_WINDOW), end)
        if self.around in thread and (at := thread.index(self.around)) not in window:
            start = max(0, at - FIRST_WINDOW // 2)
            return range(start, min(start + FIRST_WINDOW, len(thread)))
        return window


def transcript(chat: Chat, asked: ViewRequest) -> Json:
    """With no conversation, the welcome."""
    model, has_vision, fault = "", False, chat.store.database.fault
    try:
        appliance = chat.holder.appliance
        model, has_vision = appliance.name, appliance.has_vision
    except GemkilnError as error:
        fault = str(error)
    view: Json = {
        "conversation": asked.conversation,
        "model": model,
        "takes": f"{'pictures, PDFs, ' * has_vision}text files, .docx or .xlsx",
        "banner": render("banner", is_starter=model == STARTER, fault=fault),
    }
    if asked.conversation:
        return view | _branch(chat, asked)
    welcome = render("welcome", is_starter=model == STARTER, model=model, takes=view["takes"])
    blank = {"title": "New chat", "settings": None, "leaf": None, "running": False}
    return (
        view | blank | {"start": 0, "end": 0, "total": 0, "messages": [{"id": 0, "html": welcome}]}
    )


def _branch(chat: Chat, asked: ViewRequest) -> Json:
    # Asked before and after the read, so that no reply is taken for an interrupted one.
    running = chat.running.get(asked.conversation)
    elsewhere = chat.store.written_elsewhere(asked.conversation)
    conversation = chat.store.conversation(asked.conversation)
    thread = conversation.thread(conversation.leaf)
    window = asked.window(thread)
    messages = chat.store.messages(thread[at] for at in window)
    running = running or chat.running.get(asked.conversation)
    live = running.message.id if running else asked.playing
    return {
        "title": conversation.title,
        "settings": conversation.settings,
        "leaf": conversation.leaf,
        "running": live is not None,
        "start": window.start,
        "end": window.stop,
        "total": len(thread),
        "messages": [_shown(chat, conversation, m, live, elsewhere) for m in messages],
    }


def _shown(
    chat: Chat,
    conversation: Conversation,
    message: Message,
    live: int | None,
    elsewhere: int | None,
) -> Json:
    step = chat.store.steps.last(message.id) if message.has_draft else None
    html = render(
        message.role,
        message=message,
        versions=conversation.children(message.parent),
        is_last=message.id == conversation.leaf,
        is_live=message.id == live,
        is_elsewhere=message.id == elsewhere,
        has_steps=chat.store.steps.count(message.id) > 0,
        shown=as_written(step) if step else [],
        markdown=markdown,
        address=address,
        pretty=lambda value: json.dumps(value, ensure_ascii=False, indent=2),
    )
    # Copy and Edit take the draft too, which is how it can be kept for good.
    text = message.text + (draft_text(step) if step else "")
    return message.model_dump(include={"id", "role", "parent", "files"}) | {
        "text": text,
        "html": html,
    }
