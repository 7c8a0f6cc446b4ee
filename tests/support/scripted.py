"""An Appliance whose model says what a test tells it to, for all that follows the model."""

from types import SimpleNamespace

import numpy as np

from gemkiln import Appliance
from gemkiln.runtime.segments import CanvasPass, Samples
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

    def _open_runner(self, bundle, pages, threads):
        return SimpleNamespace(
            run=self.run, **dict.fromkeys(["interrupt", "resume", "close"], lambda: None)
        )

    def run(self, segments):
        self.segments += segments
        return [self.script(segment) for segment in segments if isinstance(segment, CanvasPass)]


def saying(bundle, text, **options):
    """Gives `text` and ends its turn, whatever the prompt."""
    reply = np.array([*tokens(text), MARKER_IDS["<turn|>"], *[MARKER_IDS["<pad>"]] * 1024])

    def script(canvas):
        first = next(
            s
            for s in appliance.segments
            if getattr(s, "sampling", None) and s.table is canvas.table
        )
        return certain(reply[canvas.start - first.start :][: len(canvas.ids)])

    appliance = Scripted(bundle, script, **options)
    return appliance
