"""Exports, and the words of errors."""

from contextlib import closing

import pytest
from markdown_it import MarkdownIt

from gemkiln import RequestError
from gemkiln_ui.chat.wording import in_page_words
from gemkiln_ui.history.database import Database
from gemkiln_ui.history.records import Message, StoredStep
from gemkiln_ui.history.store import ConversationStore
from gemkiln_ui.rendering.export import as_markdown, file_name


@pytest.mark.parametrize(
    "cut", ["```python\nx = 1", "~~~~\n```", "- a\n  ```\n  b", "<!-- a", "<pre>"]
)
def test_turns_after_a_reply_that_stopped_inside_a_block_stand_outside_it(tmp_path, cut):
    stopped = Message(role="assistant", model="m", text=cut, state="stopped", has_draft=True)
    asked = [Message(role="user", text=text) for text in ("Code", "Then\n<b>*more*")]
    fields = {"canvas_index": 1, "step": 5, "retry": False, "temperature": 1, "entropy": [2]}
    with closing(Database(tmp_path)) as database, closing(ConversationStore(database)) as store:
        store.add([asked[0], stopped, asked[1]], {})
        store.steps.add(stopped.id, StoredStep(**fields, pieces=["a draft"], accepted=[False]))
        text = as_markdown(store.conversation(stopped.conversation), store, None)
    html = MarkdownIt("commonmark").render(text)
    assert html.count("<h2>You</h2>") == 2 and "<p><em>Stopped</em></p>" in html
    assert "a draft\n</code>" in html and "&lt;b&gt;*more*\n</code>" in html


@pytest.mark.parametrize(
    "title", ["हिन्दी में कहानी", "ภาษาไทยที่นี่", "Cafe\u0301", "\u0645\u06cc\u200c\u0631"]
)
def test_a_file_name_keeps_vowel_signs_and_loses_punctuation(title):
    assert file_name(f"../{title}?") == title


def test_an_error_names_the_pages_controls_and_leaves_the_users_words():
    error = RequestError("Cannot read 'top_p.png'. Lower image_tokens, or give another --name.")
    assert in_page_words(error) == (
        "Cannot read 'top_p.png'. Lower “Soft tokens per picture”, "
        "or give another “Name in the store”."
    )
