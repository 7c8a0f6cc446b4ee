"""A running `gemkiln serve`, and Chromium on its page."""

import re
import signal
import subprocess
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.tools import GEMKILN, program

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@contextmanager
def serving(*arguments, command=GEMKILN, env=None):
    server = subprocess.Popen(
        [*command, "serve", *map(str, arguments), "--port", "0"],
        stderr=subprocess.PIPE,
        text=True,
        env=env,
    )
    try:
        log = ""
        while not (address := re.search(r"Serving .* at (http://\S+)", log)):
            line = server.stderr.readline()
            assert line, log
            log += line
        yield address[1]
    finally:
        server.send_signal(signal.SIGINT)
        try:
            log = server.communicate(timeout=60)[1]
        finally:
            server.kill()
    assert "Traceback" not in log, log


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)


class Chat:
    def __init__(self, page, address):
        self.page = page
        self.box = page.locator("#message textarea")
        self.status = page.locator("#status")
        self.log = page.locator("#chat")
        page.goto(address)
        expect(self.box).to_be_visible(timeout=60_000)

    def attach(self, *paths):
        self.page.locator("#message input[type=file]").set_input_files(paths)
        expect(self.page.locator("#message .thumbnail-item")).to_have_count(len(paths))

    def send(self, text):
        self.box.fill(text)
        self.box.press("Enter")

    def wait_for_status(self, pattern, seconds=60):
        expect(self.status).to_contain_text(re.compile(pattern), timeout=1000 * seconds)
