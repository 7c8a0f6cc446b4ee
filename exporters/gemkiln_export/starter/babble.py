"""Made-up words and sentences, which stand for all the text that the starter does not know."""

import string
from random import Random

from gemkiln_export.starter import phrases

ENGLISH_LETTERS = "eeeeeeeetttttaaaaaaoooooiiiiinnnnnssssrrrrhhhllldddccuuummffppggwybbvk"
KNOWN = [word[1:] for word in phrases.known_words() if word[0] == " " and word[-1].islower()]
# Any of these could turn a sentence into a job or a greeting.
MEANINGFUL = {
    *("count", "sort", "spell", "weather", "numbers", "hello", "hi", "hey", "greetings"),
    *("you", "your", "yourself", "morning", "evening", "help", "story"),
}
HARMLESS = [word for word in KNOWN if word.islower() and word not in MEANINGFUL]
SCRIPTS = ((0xC0, 0x17F), (0x410, 0x44F), (0x627, 0x64A), (0x4E00, 0x9FFF), (0x1F600, 0x1F64F))


def word(random: Random, shortest: int = 2, longest: int = 10) -> str:
    letters = ENGLISH_LETTERS if random.random() < 0.7 else string.ascii_lowercase
    return "".join(random.choices(letters, k=random.randint(shortest, longest)))


def sentence(random: Random, words: int) -> str:
    return " ".join(_piece(random) for _ in range(words))


def _piece(random: Random) -> str:
    kind = random.random()
    if kind < 0.3:
        return random.choice(HARMLESS)
    if kind < 0.4:
        return random.choice(phrases.FILLERS)
    if kind < 0.47:
        return str(random.randrange(10 ** random.randint(1, 4)))
    if kind < 0.51:
        return "".join(chr(random.randint(*random.choice(SCRIPTS))) for _ in range(2))
    if kind < 0.57:
        return "".join(random.choices(string.punctuation + string.digits + "\nxy", k=3)).strip()
    made_up = word(random, longest=8) + random.choice(["", "", "", "", ",", "."])
    return made_up.capitalize() if kind < 0.65 else made_up
