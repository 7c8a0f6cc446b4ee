"""Records docs/page.gif: the starter on the real page, with a pause before each step.

python scripts/record_page.py
"""

import io
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from PIL import Image, ImageDraw
from playwright.sync_api import Page, sync_playwright

from gemkiln import Appliance
from gemkiln.api.holder import ModelHolder
from gemkiln.bundle.folder import Bundle
from gemkiln.runner.runner import Runner
from gemkiln.runner.segments import Outcome, Segment
from gemkiln.scheduler.memory.plan import MemoryPlan
from gemkiln.server import listener as server
from gemkiln.server.access import Access
from gemkiln.server.site import build_site
from gemkiln_ui.site import page_site

STEP_SECONDS = 0.3


class SlowRunner(Runner):
    def run(self, segments: Sequence[Segment]) -> list[Outcome]:
        time.sleep(STEP_SECONDS)
        return super().run(segments)


class SlowAppliance(Appliance):
    def _open_runner(self, bundle: Bundle, plan: MemoryPlan, threads: int) -> Runner:
        return SlowRunner(bundle, plan, threads)


class Film:
    def __init__(self, page: Page) -> None:
        self._page = page
        self._frames: list[Image.Image] = []
        self._milliseconds: list[int] = []

    def hold(self, seconds: float) -> None:
        self._page.wait_for_timeout(500)
        self._shoot(seconds)

    def follow_reply(self) -> None:
        self._page.wait_for_selector(".live")
        while self._page.locator(".live").count():
            self._shoot(0.15)

    def save(self, path: Path) -> None:
        first, *rest = (frame.quantize(96, dither=Image.Dither.NONE) for frame in self._frames)
        first.save(path, save_all=True, append_images=rest, duration=self._milliseconds, loop=0)

    def _shoot(self, seconds: float) -> None:
        self._frames.append(Image.open(io.BytesIO(self._page.screenshot())).convert("RGB"))
        self._milliseconds.append(round(1000 * seconds))


def receipt(path: Path) -> Path:
    paper = Image.new("RGB", (600, 4000), "white")
    for line in range(95):
        words = f"Item {line + 1:02} {'.' * 36} {line * 7.37 % 20:5.2f}"
        ImageDraw.Draw(paper).text((30, 30 + 41 * line), words, "black", font_size=30)
    paper.save(path)
    return path


def perform(page: Page, folder: Path) -> Film:
    film = Film(page)

    def press(name: str) -> None:
        page.get_by_role("button", name=name, exact=True).last.click()

    page.wait_for_selector("#talk[data-ready]")
    film.hold(2)
    press("Tell me a story")
    film.follow_reply()
    film.hold(2.5)
    press("Inspect the steps")
    for _ in range(6):
        film.hold(0.7)
        page.keyboard.press("ArrowRight")
    press("Close")
    page.set_input_files("#chooser", receipt(folder / "receipt.png"))
    page.wait_for_selector(".staged")
    film.hold(2)
    press("Cut it into strips")
    page.wait_for_selector(".seen + .seen")
    film.hold(3)
    return film


def record(folder: Path) -> Film:
    with (
        closing(ModelHolder(SlowAppliance("starter", context=8192))) as host,
        page_site(host, folder, None) as site,
        server.listen("127.0.0.1", 0, None) as listener,
        sync_playwright() as playwright,
    ):
        serving = server.Server(build_site(host, Access(), site), drain_seconds=0)
        threading.Thread(target=serving.run, args=[[listener]], daemon=True).start()
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1024, "height": 620})
        page.goto(server.address(listener))
        return perform(page, folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["GEMKILN_HOME"] = home
        record(Path(home)).save(Path(__file__).parents[1] / "docs/page.gif")
