"""The starter's jobs: seeded conversations, each with a right reply."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from typing import Any

from gemkiln.chat.prompt.questions import request_for
from gemkiln_export.starter import babble, phrases, stories
from gemkiln_export.starter.phrases import HIGHEST_NUMBER, REPLIES, THOUGHTS, capitalised
from gemkiln_export.starter.pictures import draw_picture
from gemkiln_export.starter.quizzes import Quiz, draw_quiz

Message = dict[str, Any]

HELD_OUT_ONE_IN = 10


@dataclass
class Exchange:
    """`subject` decides whether it is held out, whatever its wording; None is never held out."""

    messages: list[Message]
    subject: object
    thought: str
    text: str = ""
    call: Message | None = None
    tools: list[Message] = field(default_factory=list)
    # Another text that is as right.
    rival: str | None = None

    @property
    def held_out(self) -> bool:
        key = repr(self.subject).lower().encode()
        return self.subject is not None and zlib.crc32(key) % HELD_OUT_ONE_IN == 0

    def as_history(self) -> list[Message]:
        return [*self.messages, {"role": "assistant", "content": self.text}]


def draw_exchange(random: Random, job: str, *, held_out: bool) -> Exchange:
    while (exchange := TAUGHT[job](random)).held_out != held_out:
        pass
    return exchange


def tool(name: str = phrases.TOOL_NAME) -> Message:
    parameters = {"type": "object", "properties": {phrases.TOOL_ARGUMENT: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def _typed(random: Random, request: str) -> str:
    """As people type: with or without a capital, a courtesy or a closing mark."""
    is_order = request.startswith(("count", "list", "sort", "spell", "name", "tell", "write"))
    if is_order and random.random() < 0.25:
        request = random.choice(phrases.POLITE_OPENINGS) + request
    ending = random.choice(["", "", "", ".", ".", "?", "?", "!", ", please", " please."])
    return (capitalised(request) if random.random() < 0.6 else request) + ending


def _asked(content: object) -> list[Message]:
    return [{"role": "user", "content": content}]


def _exchange(job: str, content: object, subject: object, answer: str = "") -> Exchange:
    return Exchange(_asked(content), subject, THOUGHTS[job], REPLIES[job].format(answer))


def _greeting(random: Random) -> Exchange:
    hello = random.choice(phrases.GREETINGS) + random.choice(phrases.ADDRESSES)
    question = random.choice(phrases.SELF_QUESTIONS)
    both = hello + random.choice([f", {question}", f"! {capitalised(question)}"])
    request = _typed(random, random.choice([hello, question, both]))
    return _exchange("greeting", request, request)


def _count(random: Random) -> Exchange:
    span = random.randint(1, random.choice([12, 40, HIGHEST_NUMBER]))
    first = random.randint(0, HIGHEST_NUMBER - span)
    wording = random.choice(phrases.COUNT_FROM).format(first, first + span)
    if span < HIGHEST_NUMBER and random.random() < 0.15:
        first = 1
        wordings = [phrases.COUNT_FROM[0].format(1, "{}"), random.choice(phrases.COUNT_TO)]
        wording = random.choice(wordings).format(1 + span)
    numbers = " ".join(map(str, range(first, first + span + 1)))
    exchange = _exchange("count", _typed(random, wording), (first, span), numbers)
    exchange.thought = exchange.thought.format(first, first + span)
    return exchange


def _sort(random: Random) -> Exchange:
    digits = random.choices("0123456789", k=random.randint(3, 8))
    listed = random.choice([" ", " ", ", ", ""]).join(digits)
    request = _typed(random, random.choice(phrases.SORT).format(listed))
    return _exchange("sort", request, digits, " ".join(sorted(digits)))


def _spell(random: Random) -> Exchange:
    # A word that is one token hides its letters, so those can only be learned by heart.
    word = random.choice(babble.KNOWN) if random.random() < 0.4 else babble.word(random)
    subject = None if word in babble.KNOWN else word
    word = word.capitalize() if random.random() < 0.15 else word
    request = _typed(random, random.choice(phrases.SPELL).format(word))
    return _exchange("spell", request, subject, " ".join(word.upper()))


def _colour(random: Random) -> Exchange:
    colour, seed = random.choice(phrases.COLOURS), random.getrandbits(48)
    parts: list[Message] = [{"type": "image", "image": draw_picture(Random(seed), colour)}]
    if random.random() < 0.9:
        question = random.choice(phrases.COLOUR).format(random.choice(["colour", "color"]))
        parts.append({"type": "text", "text": _typed(random, question)})
    return _exchange("colour", parts, seed, colour)


def _weather_question(random: Random) -> tuple[str, str]:
    words = [babble.word(random, 3, 6) for _ in range(2)]
    city = " ".join(words).title() if random.random() < 0.1 else babble.word(random, 3).title()
    return _typed(random, random.choice(phrases.WEATHER).format(city)), city


def _tool_call(random: Random) -> Exchange:
    question, city = _weather_question(random)
    call = {"name": phrases.TOOL_NAME, "arguments": {phrases.TOOL_ARGUMENT: city}}
    return Exchange(_asked(question), city, THOUGHTS["tool call"], call=call, tools=[tool()])


def _tool_result(random: Random) -> Exchange:
    asked = _tool_call(random)
    degrees = f"{random.randint(-20, 45)}{random.choice([' °C', '°C', ' C', ' °F', 'F'])}"
    sky = babble.word(random, 3, 7)
    result = random.choice([degrees, degrees, sky, f"{sky}, {degrees}", f"{degrees} and {sky}"])
    call = {"id": "call_0", "type": "function", "function": asked.call}
    messages = [
        *asked.messages,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_0", "content": result},
    ]
    text = REPLIES["tool result"].format(result)
    return Exchange(messages, asked.subject, THOUGHTS["tool result"], text, tools=asked.tools)


def _other(random: Random) -> Exchange:
    kind = random.random()
    request = babble.sentence(random, random.randint(1, random.choice([3, 6, 6, 30])))
    if kind < 0.5:
        request = f"{random.choice(phrases.OTHER_OPENINGS)} {request}"
    elif kind < 0.55:
        too_high = random.randrange(HIGHEST_NUMBER + 1, 10 ** random.randint(3, 4) + 1)
        wording = random.choice(phrases.COUNT_FROM).format(random.randrange(20), "{}")
        request = random.choice([wording, *phrases.COUNT_TO]).format(too_high)
    elif kind < 0.6:
        sum_ = random.choice(["{} + {}", "{}+{}", "{} * {}", "{} - {}"])
        request = "what is " + sum_.format(random.randrange(50), random.randrange(50))
    request = _typed(random, request)
    if kind > 0.88:
        request, _ = _weather_question(random)
    exchange = _exchange("other", request, request)
    if kind > 0.95:
        exchange.tools = [tool(babble.word(random))]
    return exchange


def _story(random: Random) -> Exchange:
    story, rival = stories.tell_twice(random)
    request = _typed(random, random.choice(phrases.STORY))
    return Exchange(_asked(request), story, THOUGHTS["story"], story, rival=rival)


def quiz_exchange(quiz: Quiz) -> Exchange:
    request = request_for(quiz.text, quiz.questions)
    return Exchange(_asked(request), quiz.text, THOUGHTS["read"], quiz.sheet())


# The chat requests that have only one right reply.
JOBS: dict[str, Callable[[Random], Exchange]] = {
    "greeting": _greeting,
    "count": _count,
    "sort": _sort,
    "spell": _spell,
    "colour": _colour,
    "tool call": _tool_call,
    "tool result": _tool_result,
    "other": _other,
}
TAUGHT = JOBS | {"story": _story, "read": lambda random: quiz_exchange(draw_quiz(random))}
