"""A conversation as one file that stands alone."""

import base64
import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

from markdown_it import MarkdownIt

from gemkiln import Attachment
from gemkiln_ui.history.records import Conversation, Message, StoredFile
from gemkiln_ui.history.store import ConversationStore
from gemkiln_ui.rendering.canvas import draft_text
from gemkiln_ui.rendering.pictures import encoded
from gemkiln_ui.rendering.templates import ENDINGS

EXPORT_VERSION = 1
INTERNAL_FIELDS = {"conversation", "writer", "has_draft", "tokens", "seconds"}
LONGEST_NAME = 60
# Persian and the Indic scripts spell with these.
JOINERS = "\u200c\u200d"


def file_name(title: str) -> str:
    """The title's letters, with their vowel signs and accents, and its digits."""
    kept = (c for c in title if unicodedata.category(c)[0] in "LMN" or c in f" ,-_{JOINERS}")
    return "".join(kept)[:LONGEST_NAME].strip() or "conversation"


def as_json(conversation: Conversation, store: ConversationStore) -> str:
    """Every branch, and the files as they were uploaded."""
    messages = store.messages(conversation.nodes)
    names = {file.digest: file.name for message in messages for file in message.files}
    exported = {
        "format": "gemkiln-conversation",
        "version": EXPORT_VERSION,
        "title": conversation.title,
        "created": _time(conversation.created),
        "settings": conversation.settings,
        "leaf": conversation.leaf,
        "messages": [
            message.model_dump(exclude=INTERNAL_FIELDS)
            | {"created": _time(message.created), "draft": _draft(message, store)}
            for message in messages
        ],
        "files": {
            d: base64.b64encode(store.uploads.content(d, n)).decode() for d, n in names.items()
        },
    }
    return json.dumps(exported, ensure_ascii=False, indent=1)


def as_markdown(
    conversation: Conversation,
    store: ConversationStore,
    attached: Callable[[StoredFile], Attachment],
) -> str:
    """The branch that is shown, with the pictures as the model saw them."""
    blocks = [f"# {_literal(conversation.title)}"]
    if system := conversation.settings.get("system"):
        blocks += ["## System", _fenced(system)]
    for message in store.messages(conversation.thread(conversation.leaf)):
        if message.role == "user":
            blocks += _user_blocks(message, attached)
        else:
            blocks += _reply_blocks(message, _draft(message, store))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _user_blocks(message: Message, attached: Callable[[StoredFile], Attachment]) -> Iterator[str]:
    yield "## You"
    for file in message.files:
        attachment = attached(file)
        if attachment.text is not None:
            yield from (_literal(file.name), _fenced(attachment.text))
        for view in attachment.views:
            data = base64.b64encode(encoded(view.image, "JPEG")).decode()
            yield f"![{_literal(file.name)}](data:image/jpeg;base64,{data})"
    yield _fenced(message.text) if "\n" in message.text else _literal(message.text)


def _reply_blocks(message: Message, draft: str) -> Iterator[str]:
    yield f"## {_literal(message.model)}"
    if message.thinking.strip():
        yield from ("Thinking:", _fenced(message.thinking))
    yield _closed(message.text.strip())
    if draft.strip():
        yield from ("Unfinished draft:", _fenced(draft))
    for call in message.calls:
        yield f"Call of {_literal(call.name)}:"
        yield _fenced(json.dumps(call.arguments, ensure_ascii=False, indent=2), "json")
        if call.result is not None:
            yield from ("Result:", _fenced(call.result))
    if message.state != "done":
        yield f"*{ENDINGS.get(message.state) or f'Failed: {_literal(message.error)}'}*"


def _draft(message: Message, store: ConversationStore) -> str:
    step = store.steps.last(message.id) if message.has_draft else None
    return draft_text(step) if step else ""


def _closed(text: str) -> str:
    """A code fence or an HTML block that a reply left open would swallow the turns after it."""
    last = MarkdownIt("commonmark").parse(f"{text}\n\n# Next")[-1]
    if last.type == "heading_close":
        return text
    return f"{text}\n{last.markup}" if last.type == "fence" else _fenced(text)


def _literal(text: str) -> str:
    """What a person typed is no Markdown."""
    return re.sub(r"[\\`*_\[\]<>&#|~$]|^[-+]|(?<=\d)[.)](?= )", r"\\\g<0>", " ".join(text.split()))


def _fenced(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
