"""Denoises the gaps of one canvas together, around its pinned tokens."""

from gemkiln.bundle.vocabulary import Vocabulary
from gemkiln.cache.sequence import SequenceState
from gemkiln.chat.prompt.gaps import GappedCanvas
from gemkiln.decoding.canvas import Canvas
from gemkiln.decoding.task import Request, Task
from gemkiln.events import Filling, Step
from gemkiln.runner.segments import CanvasPass, Outcome, Samples


class Fill(Task):
    def __init__(self, request: Request, text: GappedCanvas, vocabulary: Vocabulary) -> None:
        super().__init__(request)
        self._text = text
        self._vocabulary = vocabulary
        self._canvas = Canvas(0, len(self._ids), self._model, self._options, given=text.tokens)
        self._steps: list[Step] = []

    def next_pass(self, sequence: SequenceState) -> CanvasPass:
        return self._canvas.next_pass(sequence)

    def finish_pass(self, outcome: Outcome) -> list[Filling]:
        assert isinstance(outcome, Samples)
        self._steps.append(self._canvas.advance(outcome))
        if self._canvas.outcome is None:
            return []
        self._canvases.append(self._canvas.outcome)
        self.finished = True
        written = [self._canvas.draft[span] for span in self._text.gaps]
        text, gaps = self._text.completed(
            [self._vocabulary.decode(tokens, self._model.tokens.end) for tokens in written]
        )
        stats = self._stats(sum(map(len, written)), self._seconds())
        return [
            Filling(
                text=text, gaps=gaps, prompt_ids=self._prompt.ids, steps=self._steps, stats=stats
            )
        ]
