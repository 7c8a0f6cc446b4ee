"""Scores the starter's stories against their grammar, and its answers to `read` about them."""

from dataclasses import dataclass
from random import Random

from gemkiln import IMAGE_BUDGETS, Appliance
from gemkiln_export.starter.jobs import Exchange, Message, quiz_exchange
from gemkiln_export.starter.quizzes import draw_quiz
from gemkiln_export.starter.score import Case, Engine
from gemkiln_export.starter.stories import is_story

REQUEST: Message = {"role": "user", "content": "Tell me a story"}


@dataclass(frozen=True)
class Telling:
    """`valid` and `settled` are shares of the stories, and `different` counts the valid ones."""

    valid: float
    different: int
    settled: float
    steps: int
    canvases: int


def tell_stories(engine: Engine, seeds: int, *, after_another: bool = False) -> Telling:
    def case(seed: int, *earlier: Message) -> Case:
        exchange = Exchange([*earlier, REQUEST], None, "")
        return Case(exchange, thinking=False, image_tokens=IMAGE_BUDGETS[0], seed=seed)

    marks = [engine(case(seed)) for seed in range(seeds)]
    if after_another:
        told = [{"role": "assistant", "content": mark.text} for mark in marks]
        marks = [engine(case(seeds + n, REQUEST, story)) for n, story in enumerate(told)]
    valid = [mark.text for mark in marks if is_story(mark.text)]
    return Telling(
        valid=len(valid) / seeds,
        different=len(set(valid)),
        settled=sum(mark.settled for mark in marks) / seeds,
        steps=sum(mark.steps for mark in marks),
        canvases=sum(mark.canvases for mark in marks),
    )


def share_read_rightly(appliance: Appliance, texts: int) -> float:
    """Of the questions about some held-out texts."""
    random, right = Random("held out read"), list[bool]()
    for seed in range(texts):
        while not quiz_exchange(quiz := draw_quiz(random)).held_out:
            pass
        answers = appliance.read(quiz.text, quiz.questions, seed=seed).answers
        right += [answer.label == due for answer, due in zip(answers, quiz.answers, strict=True)]
    return sum(right) / len(right)
