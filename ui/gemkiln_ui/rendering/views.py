"""The parts of the Chat tab that the browser puts in place."""

import json
import re
from collections.abc import Callable
from datetime import date, datetime
from itertools import groupby

from gemkiln import IMAGE_BUDGETS, GemkilnError
from gemkiln.store.names import STARTER
from gemkiln_ui.chat.actions import Chat, UnsentMessage
from gemkiln_ui.chat.meter import measure
from gemkiln_ui.chat.running import RunningReply
from gemkiln_ui.history.records import Json, Listing
from gemkiln_ui.history.store import ConversationStore
from gemkiln_ui.rendering import canvas
from gemkiln_ui.rendering.markdown import markdown, unremembered_markdown
from gemkiln_ui.rendering.pictures import address
from gemkiln_ui.rendering.templates import render

STRIP_BUDGETS = (560, 1120, 2240, 4480, 8960, 17920)
AGES = ((0, "Today"), (1, "Yesterday"), (7, "This week"), (30, "This month"))
EXCERPT_LEAD, EXCERPT_REST = 20, 80


def transcript(chat: Chat, identity: str) -> Json:
    """A conversation's shown branch, or with no identity the welcome."""
    model, fault = "", chat.store.database.fault
    try:
        model = chat.holder.appliance.name
    except GemkilnError as error:
        fault = str(error)
    view: Json = {
        "conversation": identity,
        "model": model,
        "banner": render("banner", is_starter=model == STARTER, fault=fault),
        "title": "New chat",
        "settings": None,
        "leaf": None,
        "running": False,
    }
    if not identity:
        welcome = render("welcome", is_starter=model == STARTER, model=model)
        return view | {"messages": [{"id": 0, "html": welcome}]}
    # In this order, a reply that ends between the two is not taken for an interrupted one.
    running, conversation = chat.running.get(identity), chat.store.conversation(identity)
    running = running or chat.running.get(identity)
    with_steps = chat.store.with_steps(identity)
    messages = [
        message.model_dump(include={"id", "role", "parent", "text", "files"})
        | {
            "html": render(
                message.role,
                message=message,
                versions=conversation.children(message.parent),
                is_last=message.id == conversation.leaf,
                is_live=running is not None and running.message.id == message.id,
                has_steps=message.id in with_steps,
                markdown=markdown,
                address=address,
                pretty=lambda value: json.dumps(value, ensure_ascii=False, indent=2),
            )
        }
        for message in conversation.thread(conversation.leaf)
    ]
    facts = {"title": conversation.title, "settings": conversation.settings}
    return (
        view | facts | {"leaf": conversation.leaf, "running": bool(running), "messages": messages}
    )


class LiveParts:
    """The parts of a running reply that have changed since they were last asked for."""

    def __init__(self, reply: RunningReply) -> None:
        self._reply = reply
        self._shown: dict[str, object] = {}

    def changed(self) -> dict[str, str]:
        message, step, progress = self._reply.message, self._reply.step, self._reply.progress
        is_thinking = bool(message.thinking and not message.text)
        parts: dict[str, tuple[object, Callable[[], str]]] = {
            "thinking": (message.thinking, lambda: render("thought", text=message.thinking)),
            "answer": (message.text, lambda: unremembered_markdown(message.text)),
            "canvas": (
                step,
                lambda: render("draft", shown=canvas.as_written(step) if step else []),
            ),
            "activity": (
                (step, progress, is_thinking),
                lambda: render("activity", step=step, progress=progress, is_thinking=is_thinking),
            ),
        }
        stale = [n for n, (source, _) in parts.items() if self._shown.get(n, ...) != source]
        self._shown = {name: source for name, (source, _) in parts.items()}
        return {name: parts[name][1]() for name in stale}


def composer(chat: Chat, unsent: UnsentMessage) -> Json:
    """The tray of files and the context meter. A fault of either is shown in its place."""
    entries: list[Json] = []
    for file in unsent.files:
        try:
            entries.append({"file": file, "attached": chat.files.attached(file), "fault": ""})
        except GemkilnError as error:
            entries.append({"file": file, "attached": None, "fault": str(error)})
    meter, fault = None, ""
    try:
        meter = measure(chat, unsent)
    except GemkilnError as error:
        fault = "" if any(entry["fault"] for entry in entries) else str(error)
    budgets = {"image_budgets": IMAGE_BUDGETS, "strip_budgets": STRIP_BUDGETS}
    return {
        "tray": render("tray", entries=entries, address=address, **budgets),
        "meter": render("meter", meter=meter, fault=fault, notes=unsent.settings.unusual()),
    }


def listing(chat: Chat, search: str, limit: int) -> str:
    found = chat.store.listings(search, limit + 1)
    return render(
        "conversations",
        groups=[(age, list(group)) for age, group in groupby(found[:limit], _age)],
        search=search.strip(),
        has_more=len(found) > limit,
        running=set(chat.running),
        excerpt=_excerpt,
    )


def inspector(store: ConversationStore, message: int, index: int | None) -> Json:
    summaries = store.step_summaries(message)
    index = max(0, len(summaries) - 1 if index is None else min(index, len(summaries) - 1))
    step = store.step(message, index)
    html = render(
        "step",
        step=step,
        summary=summaries[index],
        positions=canvas.in_full(step),
        plots=canvas.plots(summaries, index),
        box=(canvas.PLOT_WIDTH, canvas.PLOT_HEIGHT),
    )
    return {"html": html, "index": index, "count": len(summaries)}


def _age(listed: Listing) -> str:
    days = (date.today() - datetime.fromtimestamp(listed.updated).date()).days
    return next((name for most, name in AGES if days <= most), "Earlier")


def _excerpt(text: str, search: str) -> tuple[str, str, str]:
    """What comes before the search's first word, the word, and what follows."""
    found = re.search(re.escape(search.split()[0]), text, re.IGNORECASE)
    start, end = found.span() if found else (0, 0)
    lead = max(0, start - EXCERPT_LEAD)
    return "…" * (lead > 0) + text[lead:start], text[start:end], text[end : end + EXCERPT_REST]
