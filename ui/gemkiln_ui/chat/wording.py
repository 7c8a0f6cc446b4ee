"""Errors in the page's words: they name its controls, and no flags or Python options."""

import re

from gemkiln import ContextError, GemkilnError
from gemkiln_ui.chat.numbers import LABELS

CONTROLS = {name: label for name, label in LABELS.items() if "_" in name} | {
    "image_tokens": "Soft tokens per picture",
    "strip_tokens": "Strips",
    "--name": "Name in the store",
}
# What stands in quotes is the user's own text, such as a file's name.
NAMES = re.compile(rf"(?<!\w)'[^']*'|(?<![\w/-])({'|'.join(CONTROLS)})\b")
REMOVE_COMMAND = re.compile(r"`gemkiln rm [^`]*`")
FLAG = re.compile(r" --[a-z]")
NO_CONTROL = "The page has no control for that flag: it is for the gemkiln command, in a terminal."
PLACES = {"tools": "Tools", "schema": "Answer format"}
TOO_LONG = (
    "The message leaves no room for a reply in the model's context. Shorten it, remove a file, "
    "or choose fewer Soft tokens per picture."
)


def in_page_words(error: Exception) -> str:
    if isinstance(error, ContextError):
        return TOO_LONG
    words = with_control_names(str(error))
    if isinstance(error, GemkilnError) and error.param in PLACES:
        return f"{words} See {PLACES[error.param]} in Settings."
    return words


def with_control_names(text: str) -> str:
    text = NAMES.sub(lambda found: f"“{CONTROLS[found[1]]}”" if found[1] else found[0], text)
    text = REMOVE_COMMAND.sub("“Remove”", text)
    return f"{text} {NO_CONTROL}" if FLAG.search(text) else text
