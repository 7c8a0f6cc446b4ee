"""A conversation as one file that stands alone."""

import base64
import json
import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

from gemkiln import Attachment
from gemkiln_ui.history.records import Conversation, Message, StoredFile
from gemkiln_ui.history.store import ConversationStore
from gemkiln_ui.rendering.pictures import encoded

EXPORT_VERSION = 1


def as_json(conversation: Conversation, store: ConversationStore) -> str:
    """Every branch, and the files as they were uploaded."""
    messages = conversation.messages.values()
    names = {file.digest: file.name for message in messages for file in message.files}
    exported = {
        "format": "gemkiln-conversation",
        "version": EXPORT_VERSION,
        "title": conversation.title,
        "created": _time(conversation.created),
        "settings": conversation.settings,
        "leaf": conversation.leaf,
        "messages": [
            message.model_dump(exclude={"conversation"}) | {"created": _time(message.created)}
            for message in messages
        ],
        "files": {d: base64.b64encode(store.file(d, n)).decode() for d, n in names.items()},
    }
    return json.dumps(exported, ensure_ascii=False, indent=1)


def as_markdown(conversation: Conversation, attached: Callable[[StoredFile], Attachment]) -> str:
    """The branch that is shown, with the pictures as the model saw them."""
    blocks = [f"# {_literal(conversation.title)}"]
    if system := conversation.settings.get("system"):
        blocks += ["## System", _fenced(system)]
    for message in conversation.thread(conversation.leaf):
        blocks += _blocks(message, attached)
    return "\n\n".join(filter(None, blocks)) + "\n"


def _blocks(message: Message, attached: Callable[[StoredFile], Attachment]) -> Iterator[str]:
    if message.role == "user":
        yield "## You"
        for file in message.files:
            attachment = attached(file)
            if attachment.text is not None:
                yield from (_literal(file.name), _fenced(attachment.text))
            for view in attachment.views:
                data = base64.b64encode(encoded(view.image, "JPEG")).decode()
                yield f"![{_literal(file.name)}](data:image/jpeg;base64,{data})"
        yield _fenced(message.text) if "\n" in message.text else _literal(message.text)
        return
    yield f"## {_literal(message.model)}"
    if message.thinking.strip():
        yield from ("Thinking:", _fenced(message.thinking))
    yield message.text.strip()
    for call in message.calls:
        yield f"Call of {_literal(call.name)}:"
        yield _fenced(json.dumps(call.arguments, ensure_ascii=False, indent=2), "json")
        if call.result is not None:
            yield from ("Result:", _fenced(call.result))


def _literal(text: str) -> str:
    """What a person typed is no Markdown."""
    return re.sub(r"[\\`*_\[\]<>&#|~$]|^[-+]|(?<=\d)[.)](?= )", r"\\\g<0>", " ".join(text.split()))


def _fenced(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
