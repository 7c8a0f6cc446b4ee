"""Appliances whose model says what a test tells it to, or whose batches a test can watch."""

import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from gemkiln import Appliance
from gemkiln.runner.runner import Runner
from gemkiln.runner.segments import CanvasPass, Samples
from gemkiln_export.generated.tokenizer import MARKER_IDS, byte_tokenizer


def tokens(text):
    return byte_tokenizer().encode(text).ids


def certain(ids, entropy=0.0):
    ids = np.array(ids, np.int32)
    return Samples(ids, ids, np.full(len(ids), entropy, np.float32), np.zeros((len(ids), 1)))


class Scripted(Appliance):
    """`script(canvas_pass)` returns the Samples of each pass."""

    def __init__(self, bundle, script, **options):
        self.script = script
        self.segments = []
        super().__init__(bundle, **options)

    def _open_runner(self, bundle, plan, threads):
        idle = dict.fromkeys(["interrupt", "resume", "close", "copy_page"], lambda *_: None)
        return SimpleNamespace(run=self.run, **idle)

    def run(self, segments):
        self.segments += segments
        return [self.script(s) if isinstance(s, CanvasPass) else True for s in segments]


def dictation(said):
    ids = tokens(said) if isinstance(said, str) else said
    reply = np.array([*ids, MARKER_IDS["<turn|>"], *[MARKER_IDS["<pad>"]] * 1024])
    starts = {}

    def script(canvas):
        start = starts.setdefault(canvas.sequence, canvas.start)
        return certain(reply[canvas.start - start :][: len(canvas.ids)])

    return script


def saying(bundle, text, **options):
    """Gives `text` and ends its turn, whatever the prompt."""
    return Scripted(bundle, dictation(text), **options)


class Watched(Appliance):
    """The real model. Its batches are kept, and none starts while `running` is cleared."""

    def _open_runner(self, bundle, plan, threads):
        self.runner = runner = WatchedRunner(bundle, plan, threads)
        self.batches, self.pictures, self.running = runner.batches, runner.pictures, runner.running
        return runner


class WatchedRunner(Runner):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.batches, self.pictures, self.running = [], [], threading.Event()
        self.running.set()
        self.has_work = threading.Event()

    def run(self, segments):
        self.has_work.set()
        assert self.running.wait(120)
        self.batches.append(segments)
        return super().run(segments)

    def run_vision(self, picture):
        self.pictures.append(picture)
        return super().run_vision(picture)


class Dictated(Watched):
    """The real model, except that its canvases say a text or some tokens, and end the turn."""

    def __init__(self, bundle, said, **options):
        super().__init__(bundle, **options)
        script, run = dictation(said), self.runner.run

        def dictate(segments):
            return [
                replace(script(s), logits=outcome.logits, soft_embedding=outcome.soft_embedding)
                if isinstance(s, CanvasPass)
                else outcome
                for s, outcome in zip(segments, run(segments), strict=True)
            ]

        self.runner.run = dictate


class Stepped(Scripted):
    """Each step waits for a permit. A first step is unsure of its second half, and says ?."""

    def __init__(self, bundle, text, **options):
        self.permits, self.passes, said = threading.Semaphore(0), 0, dictation(text)

        def script(canvas):
            self.passes += 1
            assert self.permits.acquire(timeout=60)
            samples, half = said(canvas), len(canvas.ids) // 2
            if canvas.soft_embedding is None:
                samples.argmax[half:], samples.entropy[half:] = tokens("?")[0], 2
            return samples

        super().__init__(bundle, script, **options)

    def allow(self, steps=10_000):
        self.permits.release(steps)

    def close(self):
        self.allow()
        super().close()

    def prompts(self):
        """What was encoded for each request, as text."""
        texts = {}
        for chunk in (s for s in self.segments if not isinstance(s, CanvasPass)):
            texts[chunk.sequence] = texts.get(chunk.sequence, "") + "".join(self.spell(chunk.ids))
        return list(texts.values())
