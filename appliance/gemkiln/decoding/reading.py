"""Answers multiple-choice questions with one pass over a canvas that is never committed."""

from dataclasses import replace

import numpy as np

from gemkiln.cache.sequence import SequenceState
from gemkiln.chat.prompt.questions import AnswerSheet, Questions
from gemkiln.decoding.canvas import Canvas, require_numbers
from gemkiln.decoding.task import Request, Task
from gemkiln.events import Answer, CanvasStats, Reading
from gemkiln.runner.segments import CanvasPass, Labels, Outcome


class Read(Task):
    def __init__(self, request: Request, questions: Questions, sheet: AnswerSheet) -> None:
        super().__init__(request)
        self._questions = questions
        self._sheet = sheet

    def next_pass(self, sequence: SequenceState) -> CanvasPass:
        canvas = Canvas(0, len(self._ids), self._model, self._options, given=self._sheet.tokens)
        return replace(canvas.next_pass(sequence), wanted=Labels(self._sheet.letters))

    def finish_pass(self, outcome: Outcome) -> list[Reading]:
        assert isinstance(outcome, np.ndarray)
        require_numbers(np.isfinite(outcome).all())
        answers = []
        for (question, labels), row in zip(self._questions.items(), outcome, strict=True):
            logits = row[: len(labels)]
            weights = np.exp(logits - logits.max())
            probabilities = dict(zip(labels, (weights / weights.sum()).tolist(), strict=True))
            label = labels[int(logits.argmax())]
            answers.append(Answer(question=question, label=label, probabilities=probabilities))
        self.finished = True
        entropy = np.mean(
            [-sum(p * np.log(p) for p in a.probabilities.values() if p) for a in answers]
        )
        self._canvases.append(CanvasStats(steps=1, entropy=float(entropy), settled=True))
        return [Reading(answers=answers, stats=self._stats(0))]
