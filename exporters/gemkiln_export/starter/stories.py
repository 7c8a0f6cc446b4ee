"""A grammar of short stories, in which names, things and pronouns agree across sentences.

No prompt decides a story, so the model must choose. It can accept only one open choice in a step,
which is why a story takes many.
"""

import itertools
import re
from collections.abc import Iterator
from functools import cache
from random import Random

Cast = dict[str, tuple[str, ...]]

HEROES: tuple[Cast, ...] = (
    {
        "name": ("Mia", "Nora", "Ines", "Yuki", "Freya", "Zara"),
        "role": ("girl", "queen", "witch"),
        **{"he": ("she",), "He": ("She",), "him": ("her",), "his": ("her",)},
    },
    {
        "name": ("Hugo", "Omar", "Finn", "Ravi", "Theo", "Kofi"),
        "role": ("boy", "king", "wizard"),
        **{"he": ("he",), "He": ("He",), "him": ("him",), "his": ("his",)},
    },
)
WORLD: Cast = {
    "trait": ("brave", "shy", "clever", "sleepy"),
    "time": ("morning", "evening", "night", "winter"),
    "colour": ("red", "green", "blue", "yellow", "purple"),
    "thing": ("key", "crown", "lamp", "drum", "feather", "coin"),
    "place": ("forest", "garden", "cave", "river", "tower"),
    "animal": ("fox", "crow", "goat", "badger", "dragon", "monkey"),
    "taste": ("warm", "sweet", "fresh"),
    "food": ("bread", "soup", "cake", "rice"),
    "mood": ("happy", "proud", "singing"),
    "pastime": ("play", "dance", "meet"),
}
CASTS = (*HEROES, WORLD)
# A story takes one wording of each sentence. But for the last, a sentence's wordings are equally
# long, so that one open choice does not move all that follows it.
SENTENCES = (
    (
        "Once there was a {trait} {role} called {name}.",
        "Long ago lived a {trait} {role} named {name}.",
    ),
    (
        "One {time} {he} found a {colour} {thing} in the {place}.",
        "{He} saw a {colour} {thing} by the {place} one {time}.",
    ),
    (
        "A {animal} came and took the {thing} from {him}.",
        "Then a {animal} ran off with {his} {colour} {thing}.",
    ),
    (
        "So {name} gave the {animal} some {taste} {food}.",
        "But {name} had {taste} {food} for the {animal}.",
    ),
    (
        "It ate the {food} and gave the {thing} back.",
        "It dropped the {thing} to eat all the {food}.",
    ),
    (
        "Then {he} went home {mood}.",
        "Now they {pastime} by the {place} every {time}.",
        "And {name} kept it for ever.",
    ),
)
SLOT = re.compile(r"\{(\w+)\}")


def draw_choices(random: Random) -> dict[str, str]:
    return {slot: random.choice(words) for slot, words in (random.choice(HEROES) | WORLD).items()}


def tell(random: Random, choices: dict[str, str], sentences: slice = slice(None)) -> str:
    return " ".join(random.choice(wordings) for wordings in SENTENCES[sentences]).format(**choices)


def tell_twice(random: Random) -> tuple[str, str]:
    """One story, and the same with another wording of every sentence."""
    choices = draw_choices(random)
    pairs = zip(*(random.sample(wordings, 2) for wordings in SENTENCES), strict=True)
    story, rival = (" ".join(wordings).format(**choices) for wordings in pairs)
    return story, rival


def is_story(text: str) -> bool:
    """Whether the grammar can tell exactly this text."""
    return any(pattern.fullmatch(text) for pattern in _patterns())


def texts() -> Iterator[str]:
    """Pieces that hold every word of every story, spaced as it stands there."""
    yield from (SLOT.sub("", wording) for wording in SENTENCES[0])
    yield from (f" {SLOT.sub('', wording)}" for wordings in SENTENCES[1:] for wording in wordings)
    yield from (f" {word}" for cast in CASTS for words in cast.values() for word in words)


@cache
def _patterns() -> list[re.Pattern[str]]:
    plots = [" ".join(wordings) for wordings in itertools.product(*SENTENCES)]
    return [_pattern(plot, hero | WORLD) for plot in plots for hero in HEROES]


def _pattern(plot: str, cast: Cast) -> re.Pattern[str]:
    """A slot's first mention chooses its word, and each later one must repeat that."""
    first, *rest = SLOT.split(plot)
    slots, pattern = rest[::2], re.escape(first)
    for index, (slot, following) in enumerate(zip(slots, rest[1::2], strict=True)):
        repeated = slot in slots[:index]
        pattern += f"(?P={slot})" if repeated else f"(?P<{slot}>{'|'.join(cast[slot])})"
        pattern += re.escape(following)
    return re.compile(pattern)
