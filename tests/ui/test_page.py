import os
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from playwright.sync_api import expect

from gemkiln import Appliance
from gemkiln.runtime.segments import Chunk
from gemkiln_ui.site import build_page_site
from tests.support.browser import Chat, chromium, serving
from tests.support.scripted import Scripted, certain, saying, tokens
from tests.support.serving import running
from tests.support.small_models import picture

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        yield context.new_page()


@contextmanager
def chatting(page, appliance):
    with running(appliance, build_page_site(appliance, "", None)) as address:
        try:
            yield Chat(page, address)
        finally:
            page.close()


def test_pictures_are_read_at_the_chosen_budget_and_stay_in_the_conversation(
    page, bundles, tmp_path
):
    for name in ("a.png", "b.png"):
        picture(1, 1000).save(tmp_path / name)
    appliance = saying(bundles(), "<|channel>thought\nHm.<channel|>Two **strips**.")
    with chatting(page, appliance) as chat:
        page.get_by_label("70", exact=True).check()
        page.get_by_label("Think first").check()
        chat.attach(tmp_path / "a.png", tmp_path / "b.png")
        chat.send("What are these?")
        chat.wait_for_status("tokens/s")
        expect(chat.log.locator("strong")).to_have_text("strips")
        expect(chat.log.locator("img")).to_have_count(2)
        expect(chat.log).to_contain_text("Thinking")
        expect(page.locator("#message .submit-button")).to_be_visible()
        page.get_by_label("140", exact=True).check()
        chat.send("Again?")
        expect(chat.log.locator("strong")).to_have_count(2)
    chunks = [segment for segment in appliance.segments if isinstance(segment, Chunk)]
    assert [span.end - span.start for c in chunks for span in c.images] == [70, 70, 140, 140]
    last_prompt = [token for c in chunks if c.table is chunks[-1].table for token in c.ids.tolist()]
    assert str(tokens("<|turn>model\nTwo **strips**.<turn|>"))[1:-1] in str(last_prompt)


@pytest.mark.parametrize("leave", ["stop", "reload"])
def test_the_draft_streams_and_leaving_ends_the_work(page, bundles, leave):
    resume = threading.Event()

    def script(canvas):
        """The first reply never ends, and waits in its second step."""
        if canvas.table is not appliance.segments[0].table:
            return certain(tokens("a second reply.<turn|>"))
        if canvas.soft_embedding is not None:
            assert resume.wait(60)
            time.sleep(0.1)
        return certain(tokens("a first draft..."), entropy=1)

    appliance = Scripted(bundles(), script)
    with chatting(page, appliance) as chat:
        chat.send("Hi")
        expect(chat.log.locator(".draft")).to_have_text("a first draft...")
        chat.wait_for_status("Canvas 1, step 1")
        if leave == "stop":
            page.locator("#message .stop-button").click()
            chat.wait_for_status("Stopped")
        else:
            page.reload()
        expect(chat.log.locator(".draft")).to_have_count(0)
        chat.send("Again")
        expect(chat.log.locator(".typed").last).to_have_text("Again")
        resume.set()
        chat.wait_for_status("tokens/s")
        expect(chat.log.get_by_test_id("bot")).to_have_text("a second reply.")
    if leave == "stop":  # one chunk, and no step after the one that was running
        assert (
            sum(segment.table is appliance.segments[0].table for segment in appliance.segments) == 3
        )


def test_typed_markup_stays_text_and_a_reply_loads_nothing_from_another_origin(page, bundles):
    visits = []

    class Elsewhere(BaseHTTPRequestHandler):
        def do_GET(self):
            visits.append(self.path)
            self.send_error(404)

    typed = "**a** <b>b</b> `c` $$d$$ _e_ &amp;\n    # f http://localhost/"
    with HTTPServer(("127.0.0.1", 0), Elsewhere) as elsewhere:
        threading.Thread(target=elsewhere.serve_forever, daemon=True).start()
        remote = f"http://127.0.0.1:{elsewhere.server_port}/a.png"
        said = f"![x]({remote}) <img src=x onerror=\"document.title='ran'\"> done"
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        with chatting(page, saying(bundles(), said)) as chat:
            chat.send(typed)
            chat.wait_for_status("tokens/s")
            assert chat.log.locator(".typed").text_content() == typed
            page.wait_for_function("[...document.images].every(image => image.complete)")
            assert page.title() == "gemkiln"
            own = page.url
        elsewhere.shutdown()
    assert not visits
    assert {url for url in requested if not url.startswith((own, "data:", "blob:"))} <= {remote}


def test_a_bad_picture_is_named_and_the_message_is_kept(page, bundles, tmp_path):
    (tmp_path / "scan.png").write_text("not a picture")
    with chatting(page, Appliance(bundles())) as chat:
        chat.attach(tmp_path / "scan.png")
        chat.send("A long message")
        expect(page.locator(".toast-body")).to_contain_text(re.compile(r"scan\.png.*not an image"))
        expect(chat.box).to_have_value("A long message")
        expect(chat.log.locator(".typed")).to_have_count(0)


def test_serve_without_a_model_says_so_and_a_key_guards_it(page, own_home):
    with serving("--api-key", "sesame") as address:
        assert page.request.get(f"{address}/config").status == 401
        for password, status in (("wrong", 400), ("sesame", 200)):
            form = {"username": "me", "password": password}
            assert page.request.post(f"{address}/login", form=form).status == status
        chat = Chat(page, address)
        expect(page.locator("#notice").first).to_contain_text("a toy model")
        chat.send("Hello")
        chat.wait_for_status("tokens/s")
        expect(chat.log).to_contain_text("a small test model")


def test_uploads_are_private_and_go_with_the_server(page, bundles, tmp_path):
    picture(30, 20).save(tmp_path / "photo.png")
    (temporary := tmp_path / "temporary").mkdir()
    with serving(
        bundles(), "--context", "300", env=os.environ | {"TMPDIR": str(temporary)}
    ) as address:
        chat = Chat(page, address)
        chat.attach(tmp_path / "photo.png")
        chat.send("What?")
        chat.wait_for_status("tokens/s")
        [upload] = temporary.rglob("photo.png")
        assert (temporary / upload.relative_to(temporary).parts[0]).stat().st_mode & 0o077 == 0
    assert not list(temporary.rglob("photo.png"))
