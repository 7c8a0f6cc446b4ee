import io
import sys

from rich.console import Console

from gemkiln import Delta, Step, WaitEstimator
from gemkiln.cli import printer


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_shows_the_canvas_and_for_a_slow_one_the_wait_and_a_faster_flag(monkeypatch):
    screen, times = Terminal(), iter(range(0, 100, 5))
    monkeypatch.setattr(printer, "console", Console(file=screen, force_terminal=True, width=100))
    monkeypatch.setattr(sys, "stdout", Terminal())
    monkeypatch.setattr(printer, "WaitEstimator", lambda o: WaitEstimator(o, lambda: next(times)))
    shown = printer.ReplyPrinter(lambda ids: "thought\na rough draft", {})
    lists = {"canvas": [0] * 256, "draft": [], "entropy": [], "accepted": [True, False] * 128}
    shown.show(Step(canvas_index=0, step=1, temperature=1, **lists))
    assert "a rough draft" in screen.getvalue() and "thought" not in screen.getvalue()
    assert "canvas 1, step 1: 128 of 256 tokens accepted" in screen.getvalue()
    assert "About 65 s until this canvas is done. Faster: --canvas-length auto" in screen.getvalue()
    shown.show(Delta(text="The answer"))
    shown.close()
    assert sys.stdout.getvalue() == "The answer\n"
