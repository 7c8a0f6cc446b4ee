"""Multiple-choice questions, and the canvas that has a gap for each one's letter."""

import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gemkiln.chat.prompt.gaps import GAP, closed, too_long
from gemkiln.errors import RequestError
from gemkiln.families.chat_format import ChatFormat
from gemkiln.options import LONGEST_CANVAS
from gemkiln.schemas.values import valid_text

# Labels may be any text, and a letter is one token in one place whatever they are.
LETTERS = string.ascii_uppercase

Questions = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class AnswerSheet:
    tokens: list[int]
    letters: list[int]


def read_questions(given: object) -> dict[str, list[str]]:
    if not isinstance(given, Mapping) or not given:
        raise RequestError("Give the questions as a dict, such as {'Is it spam?': ['yes', 'no']}.")
    if len(given) > LONGEST_CANVAS:
        raise too_long("The answers", len(given))
    for question, labels in given.items():
        where = f"The question {question!r:.60}"
        listed = isinstance(labels, list | tuple) and 2 <= len(labels) <= len(LETTERS)
        if not (
            listed and all(isinstance(text, str) and text.strip() for text in [question, *labels])
        ):
            raise RequestError(
                f"{where} needs words, and a list of 2 to {len(LETTERS)} labels in words."
            )
        if len(set(labels)) < len(labels):
            raise RequestError(f"{where} has a label twice. Give each once.")
        valid_text("".join([question, *labels]), where)
    return {question: list(labels) for question, labels in given.items()}


def request_for(text: str, questions: Questions) -> str:
    """The text comes first, so that other questions about it find it in the cache."""
    asked = (
        f"{number}. {question}\n" + "\n".join(map("{}) {}".format, LETTERS, labels))
        for number, (question, labels) in enumerate(questions.items(), 1)
    )
    instruction = "Answer each question with its number and one letter, a line each."
    return "\n\n".join(filter(None, [text.strip(), instruction, *asked]))


def answer_sheet(questions: Questions, chat_format: ChatFormat) -> AnswerSheet:
    vocabulary = chat_format.vocabulary
    spelled = [vocabulary.encode_text(f" {letter}") for letter in LETTERS]
    space = spelled[0][:-1]  # empty where a letter's token holds its space
    if any(tokens[:-1] != space for tokens in spelled):
        raise RequestError("This model's tokenizer has no token for each letter. Use chat.")
    tokens = chat_format.empty_thought()
    for number in range(1, len(questions) + 1):
        tokens += [*vocabulary.encode_text("\n" * (number > 1) + f"{number}."), *space, GAP]
    letters = [tokens[-1] for tokens in spelled[: max(map(len, questions.values()))]]
    return AnswerSheet(closed(tokens, chat_format, "The answers"), letters)
