"""Counts and holds the work that preparing a request does."""

import io
import threading
from dataclasses import replace
from types import SimpleNamespace

from PIL import Image

from gemkiln.api import appliance
from gemkiln.media.bitmaps import Bitmap


def saved(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def pdf(pages):
    first, *rest = (Image.new("RGB", (21, 30), (n, 0, 0)) for n in range(pages))
    return saved(first, "PDF", save_all=True, append_images=rest)


def plan_for_preparing(monkeypatch, memory):
    fitted = appliance.fitted_plan
    monkeypatch.setattr(
        appliance, "fitted_plan", lambda *a, **k: replace(fitted(*a, **k), preparation=memory)
    )


def watch_decoding(monkeypatch):
    """`sizes` has each picture or page as it was decoded. Each then waits until `going` is set."""
    watch, decode = SimpleNamespace(sizes=[], going=threading.Event()), Bitmap.__init__

    def watched(bitmap, stored, *rest):
        decode(bitmap, stored, *rest)
        watch.sizes.append(stored.size)
        assert watch.going.wait(60)

    watch.going.set()
    monkeypatch.setattr(Bitmap, "__init__", watched)
    return watch
