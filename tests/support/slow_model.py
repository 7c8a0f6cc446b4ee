"""A scripted model that behaves like the real one on a CPU: wide canvases, and slow steps."""

import threading

from tests.support.scripted import Scripted, certain, tokens

CANVAS, GARBLED_STEPS = 256, 7
# A canvas has settled once a step repeats the one before.
SETTLED_AT = GARBLED_STEPS + 2
STORY = "The potter lit the kiln before dawn, and waited for the glaze to run. " * 5 + "The end."


def sure_at(step, length=CANVAS):
    return min(length, length * step // (GARBLED_STEPS + 1))


def draft_at(step):
    """Of the first canvas."""
    return STORY[: sure_at(step)].ljust(CANVAS, "?")


class Slow(Scripted):
    """Each step waits for a permit, and is sure of more of STORY from its `skip`th letter on."""

    def __init__(self, bundle, steps=0, **options):
        self.permits, self.passes, self.skip = threading.Semaphore(steps), 0, 0
        self._starts, self._step = {}, 0
        super().__init__(bundle, self._denoise, **options)

    def stream(self, prompt, images=None, **options):
        self.options = options
        return super().stream(prompt, images, **{"canvas_length": CANVAS} | options)

    def allow(self, steps=10_000):
        self.permits.release(steps)

    def close(self):
        self.allow()
        super().close()

    def _denoise(self, canvas):
        self.passes += 1
        assert self.permits.acquire(timeout=120)
        self._step = 1 if canvas.soft_embedding is None else self._step + 1
        done = self.skip + canvas.start - self._starts.setdefault(canvas.sequence, canvas.start)
        length = len(canvas.ids)
        samples = certain(tokens(STORY + "<turn|>" + "<pad>" * 2 * CANVAS)[done : done + length])
        unsure = slice(sure_at(self._step, length), None)
        samples.argmax[unsure], samples.entropy[unsure] = tokens("?")[0], 2
        return samples
