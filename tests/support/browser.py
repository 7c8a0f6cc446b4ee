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
        self.box = page.locator("#message")
        self.log = page.locator("#messages")
        self.reply = page.locator("#messages .reply").last
        self.tray = page.locator("#tray")
        self.meter = page.locator("#meter")
        self.faults = page.locator("#faults")
        self.listed = page.locator("#conversations .name")
        self.visit(address)

    def visit(self, address):
        self.page.goto("about:blank")  # or an address that differs in its # would not load
        self.page.goto(address)
        expect(self.page.locator("#talk[data-ready]")).to_be_visible(timeout=60_000)

    def button(self, name, within=None):
        return (within or self.page).get_by_role("button", name=name, exact=True)

    def attach(self, *paths):
        staged = self.tray.locator(".staged")
        before = staged.count()
        self.page.locator("#chooser").set_input_files(list(paths))
        expect(staged).to_have_count(before + len(paths))

    def choose_budget(self, budget):
        self.tray.get_by_role("radio", name=str(budget), exact=True).check()

    def open_settings(self):
        if not self.page.locator("#settings").is_visible():
            self.button("Settings").click()
        return self.page.locator("#settings")

    def send(self, text):
        self.box.fill(text)
        self.button("Send").click()
        expect(self.box).to_have_value("")

    def ask(self, text, seconds=60):
        self.send(text)
        self.wait_for_reply(seconds)

    def wait_for_reply(self, seconds=60):
        expect(self.reply.locator(".facts")).to_contain_text("tokens/s", timeout=1000 * seconds)
