"""Questions for `read` about a story or a part of one, each with one right label."""

from dataclasses import dataclass
from random import Random

from gemkiln.chat.prompt.questions import LETTERS
from gemkiln_export.starter import stories
from gemkiln_export.starter.phrases import NO, QUESTIONS, YES

USUAL_ORDER_SHARE = 0.85


@dataclass(frozen=True)
class Quiz:
    text: str
    questions: dict[str, list[str]]
    answers: list[str]

    def sheet(self) -> str:
        """The canvas of `read`, with its gaps filled."""
        right = zip(self.questions.values(), self.answers, strict=True)
        letters = (LETTERS[labels.index(answer)] for labels, answer in right)
        return "\n".join(f"{number}. {letter}" for number, letter in enumerate(letters, 1))


def draw_quiz(random: Random) -> Quiz:
    choices = stories.draw_choices(random)
    told = random.choice([slice(1), slice(1, 3), slice(2), slice(3), slice(None)])
    text = stories.tell(random, choices, told)
    fitting = [asked for asked, (slot, _) in QUESTIONS.items() if f" {choices[slot]}" in text]
    questions, answers = {}, []
    for question in random.sample(fitting, min(len(fitting), random.randint(1, 2))):
        slot, true_of = QUESTIONS[question]
        # With both orders alike, knowing the answer would earn nothing until the order is read too.
        questions[question] = [YES, NO] if random.random() < USUAL_ORDER_SHARE else [NO, YES]
        answers.append(YES if choices[slot] in true_of else NO)
    return Quiz(text, questions, answers)
