"""The parts of the Chat tab around the messages, which the browser puts in place."""

from datetime import date, datetime
from itertools import groupby

from gemkiln import IMAGE_BUDGETS, GemkilnError
from gemkiln_ui.chat.actions import Chat, UnsentMessage
from gemkiln_ui.chat.meter import measure
from gemkiln_ui.chat.wording import in_page_words
from gemkiln_ui.history.records import Json, Listing, StoredFile
from gemkiln_ui.history.steps import Steps
from gemkiln_ui.rendering import canvas, plots
from gemkiln_ui.rendering.encodings import ENCODINGS
from gemkiln_ui.rendering.matches import find_match
from gemkiln_ui.rendering.pictures import address
from gemkiln_ui.rendering.templates import render

STRIP_BUDGETS = (560, 1120, 2240, 4480, 8960, 17920)
AGES = ((0, "Today"), (1, "Yesterday"), (7, "This week"), (30, "This month"))


def composer(chat: Chat, unsent: UnsentMessage) -> Json:
    """The tray of files and the context meter. A fault of either is shown in its place."""
    entries = [_tray_entry(chat, file) for file in unsent.files]
    meter, fault = None, ""
    try:
        meter = measure(chat, unsent)
    except GemkilnError as error:
        fault = "" if any(entry["fault"] for entry in entries) else in_page_words(error)
    budgets = {"image_budgets": IMAGE_BUDGETS, "strip_budgets": STRIP_BUDGETS}
    return {
        "tray": render("tray", entries=entries, address=address, encodings=ENCODINGS, **budgets),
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
        find_match=find_match,
    )


def inspector(steps: Steps, message: int, index: int | None) -> Json:
    summaries = steps.summaries(message)
    index = max(0, len(summaries) - 1 if index is None else min(index, len(summaries) - 1))
    step, runs = steps.at(message, index), plots.canvas_runs(summaries)
    html = render(
        "step",
        step=step,
        summary=summaries[index],
        index=index,
        count=len(summaries),
        runs=runs,
        run=next(run for run in runs if index in run.steps),
        positions=canvas.in_full(step),
        plots=plots.plots(summaries, runs, index),
        box=(plots.WIDTH, plots.HEIGHT),
    )
    return {"html": html, "index": index, "count": len(summaries)}


def _tray_entry(chat: Chat, file: StoredFile) -> Json:
    entry: Json = {"file": file, "attached": None, "fault": "", "needs_encoding": False}
    try:
        return entry | {"attached": chat.files.attached(file)}
    except GemkilnError as error:
        if error.param == "encoding":
            fault = "Some of it is not text in this encoding. Choose another."
            return entry | {"fault": fault, "needs_encoding": True}
        return entry | {"fault": in_page_words(error)}


def _age(listed: Listing) -> str:
    days = (date.today() - datetime.fromtimestamp(listed.updated).date()).days
    return next((name for most, name in AGES if days <= most), "Earlier")
