"""The grammar of stories, and its checker."""

from random import Random

import pytest

from gemkiln_export.starter import stories
from gemkiln_export.starter.models import CANVAS, TOKENIZER

STORY = (
    "Once there was a shy witch called Yuki. She saw a red lamp by the tower one evening. "
    "Then a goat ran off with her red lamp. But Yuki had fresh cake for the goat. "
    "It ate the cake and gave the lamp back. Now they meet by the tower every evening."
)


def told(seed):
    return stories.tell(random := Random(seed), stories.draw_choices(random))


def test_a_seed_gives_one_of_thousands_of_stories_that_each_need_two_canvases():
    tales = [told(seed) for seed in range(3000)]
    assert told(7) == tales[7]
    assert len(set(tales)) > 2990
    assert all(map(stories.is_story, [STORY, *tales]))
    assert all(CANVAS < len(TOKENIZER.encode(tale).ids) < 2 * CANVAS for tale in tales)


@pytest.mark.parametrize(
    "right, wrong",
    [
        ("But Yuki", "But Nora"),
        ("Yuki", "Hugo"),
        ("witch", "wizard"),
        ("She saw", "He saw"),
        ("with her", "with his"),
        ("her red", "her blue"),
        ("the lamp back", "the key back"),
        ("for the goat", "for the fox"),
        ("ate the cake", "ate the soup"),
        ("every evening", "every night"),
        ("goat", "tower"),
        ("Once there was", "Long ago lived"),
        (" It ate the cake and gave the lamp back.", ""),
        ("every evening.", "every evening. The end."),
        ("back.", "back!"),
    ],
)
def test_the_checker_refuses_any_disagreement(right, wrong):
    assert right in STORY
    assert not stories.is_story(STORY.replace(right, wrong))
