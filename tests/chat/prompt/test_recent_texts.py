from array import array

import pytest

from gemkiln import ContextError
from gemkiln.bundle.vocabulary import Vocabulary
from gemkiln.chat.prompt.encoder import COUNTED_BEYOND
from gemkiln.chat.prompt.recent_texts import KEPT_TOKENS, RecentTexts
from tests.support.scripted import saying

TURNS = [
    {"role": ("user", "assistant")[n % 2], "content": f"Turn {n}, <turn|> and all. " * 10}
    for n in range(7)
]


def test_a_conversation_that_comes_again_has_only_its_new_turns_tokenised(bundles, monkeypatch):
    with saying(bundles(), "Yes.", context=4096) as app:
        due = app.tokenize(TURNS)
    tokenised, encode = [], Vocabulary.encode_pieces
    with saying(bundles(), "Yes.", context=4096) as app:
        app.chat(TURNS[:5])
        monkeypatch.setattr(
            Vocabulary,
            "encode_pieces",
            lambda own, text: tokenised.append(text) or encode(own, text),
        )
        assert app.chat(TURNS).prompt_ids == due
    assert [n for n in range(7) if f"Turn {n}" in "".join(tokenised)] == [5, 6]


def test_a_known_text_that_is_far_too_long_is_still_refused(bundles):
    text = "x" * (2 * COUNTED_BEYOND)
    with saying(bundles(), "Yes.", context=1024) as app:
        assert app.count_tokens(text) > len(text)
        with pytest.raises(ContextError, match="at least"):
            app.chat(text)


def test_the_oldest_texts_go_and_one_beyond_the_limit_is_not_kept():
    recent, half = RecentTexts(), array("i", range(KEPT_TOKENS // 2))
    for text in "abc":
        recent.keep(text, half)
    recent.keep("d", half * 3)
    assert [recent.find(text) for text in "abcd"] == [None, half, half, None]
