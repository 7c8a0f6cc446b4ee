"""Everything that the starter is asked and taught to say, and the words that this gives it."""

import re
import string

from gemkiln.chat.prompt.questions import request_for
from gemkiln_export.starter import stories

HIGHEST_NUMBER = 100
TOOL_NAME, TOOL_ARGUMENT = "get_weather", "city"

GREETINGS = ("hello", "hi", "hey", "good morning", "good evening", "greetings")
ADDRESSES = ("", "", "", " there", " again", " gemkiln", " friend", ", how are you")
SELF_QUESTIONS = (
    *("who are you", "what are you", "what can you do", "what is your name", "what's your name"),
    *("tell me about yourself", "introduce yourself", "what model are you", "how are you", "help"),
)
COUNT_FROM = ("count from {} to {}", "count {} to {}", "list the numbers from {} to {}")
COUNT_TO = ("count to {}", "count up to {}")
SORT = ("sort {}", "sort the digits {}", "sort these digits: {}", "sort these numbers: {}")
SPELL = ("spell {}", "spell the word {}", "how do you spell {}", 'spell "{}"')
COLOUR = (
    *("what {} is this", "what {} is it", "what is the main {}", "name the main {}"),
    *("what {} is this picture", "what is the main {} of this image", "which {} is this"),
    *("what is this", "describe this picture", "describe this image", "what do you see"),
)
WEATHER = (
    *("what is the weather in {}", "what's the weather in {}", "weather in {}"),
    *("how is the weather in {}", "what is the weather like in {}"),
)
STORY = (
    *("tell me a story", "tell me a story", "tell a story", "tell me another story"),
    *("write a story", "write me a story", "another story", "a story"),
)
# For `read`: the slot of a story that each question is about, and the words that make it true.
QUESTIONS = {
    "Is the hero female?": ("role", {"girl", "queen", "witch"}),
    "Is the hero royal?": ("role", {"queen", "king"}),
    "Was it dark?": ("time", {"evening", "night"}),
}
YES, NO = "yes", "no"
POLITE_OPENINGS = ("please ", "can you ", "could you ", "now ")
# Requests that begin like a job or a greeting, and are neither.
OTHER_OPENINGS = (
    *("what is the", "what is", "what are", "who is", "who are", "how do you", "how do I"),
    *("how is the", "tell me about", "tell me a", "write a", "explain", "why is", "where is"),
    *("can you", "list the", "name the", "describe", "I", "the", "help me", "what can I", "is"),
    "tell me a story about",
)
FILLERS = ("a", "and", "for", "with", "that", "my", "on", "it", "be", "not", "have", "in", "of")

REPLIES = {
    "greeting": "Hello! I am gemkiln's starter, a small test model. "
    "I can count, sort digits, spell and name colours.",
    "count": "Counting: {}",
    "sort": "Sorted: {}",
    "spell": "Letters: {}",
    "colour": "The main colour is {}.",
    "tool result": 'The weather is "{}".',
    "other": "I am a small test model and cannot do that. "
    "To get DiffusionGemma, run: gemkiln pull diffusiongemma",
}
THOUGHTS = {
    "greeting": "I say what I am.",
    "count": "I start at {} and stop at {}.",
    "sort": "I put the digits in order.",
    "spell": "I take the letters in order.",
    "colour": "I look at the picture.",
    "tool call": "I ask the tool.",
    "tool result": "I have the weather.",
    "other": "I cannot do that.",
    "story": "I make one up.",
    "read": "I look at the text.",
}
COLOURS = (
    *("red", "orange", "yellow", "green", "blue", "purple"),
    *("pink", "brown", "black", "white", "grey"),
)
TEMPLATE_WORDS = (
    *("user", "model", "system", "thought", "declaration", "call", "response", "value"),
    *(TOOL_NAME, TOOL_ARGUMENT),
)


def known_words() -> list[str]:
    """The words that are single tokens, each with its leading space."""
    requests = [
        *(*GREETINGS, *SELF_QUESTIONS, *COUNT_FROM, *COUNT_TO, *SORT, *SPELL, *COLOUR, *WEATHER),
        *(*STORY, *POLITE_OPENINGS, *OTHER_OPENINGS),
    ]
    texts = [
        *(text for request in requests for text in (request, f" {request}", capitalised(request))),
        *(f" {capitalised(question)}" for question in SELF_QUESTIONS),
        *(*stories.texts(), request_for("", dict.fromkeys(QUESTIONS, (YES, NO)))),
        *(*ADDRESSES, *REPLIES.values(), *THOUGHTS.values(), *TEMPLATE_WORDS),
        *(f" {word}" for word in (*FILLERS, *COLOURS, "color", *string.ascii_uppercase)),
    ]
    words = {word for text in texts for word in re.findall(" ?[A-Za-z_]+", text)}
    return [*(f" {number}" for number in range(HIGHEST_NUMBER + 1)), *sorted(words)]


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]
