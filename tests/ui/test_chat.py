"""The Chat tab in Chromium, over a model that says what it is told to."""

import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from playwright.sync_api import expect

from tests.support.browser import Chat
from tests.support.scripted import Scripted, Stepped, certain, saying, tokens
from tests.support.serving import wait_until

LONG = "**Bold** and then " + "more words " * 6


def test_a_reply_sharpens_in_place_becomes_markdown_and_can_be_replayed(page, chatting, bundles):
    chat = chatting(appliance := Stepped(bundles(), LONG))
    chat.send("Hi")
    expect(chat.reply).to_contain_text(re.compile(r"Reading the prompt: \d+ of \d+ tokens"))
    appliance.allow(1)
    expect(chat.reply.locator(".draft")).to_have_text("**Bold**????????")
    expect(chat.reply).to_contain_text("Canvas 1, step 1: 9 of 16 positions accepted")
    unsettled = chat.reply.locator(".unsettled")
    expect(unsettled).to_have_count(7)
    expect(unsettled.first).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    appliance.allow(1)
    expect(chat.reply.locator(".draft")).to_have_text(LONG[:16])
    expect(unsettled).to_have_count(0)
    appliance.allow(2)
    expect(chat.reply.locator(".answer strong")).to_have_text("Bold")
    expect(chat.reply).to_contain_text("Canvas 2, step 1")
    appliance.allow()
    chat.wait_for_reply()
    expect(chat.reply.locator(".facts")).to_contain_text(re.compile(r"18 steps\s+0 of \d+ cached"))
    expect(chat.reply.locator(".draft")).to_have_count(0)
    chat.button("Copy the reply").click()
    assert page.evaluate("navigator.clipboard.readText()") == LONG

    chat.button("Inspect the steps").click()
    step = page.locator("#step")
    expect(step.locator(".canvas")).to_have_text("**Bold**????????")
    expect(step.locator(".entropy")).to_contain_text("1.0000 nats")
    expect(step.locator(".accepted polyline")).to_have_count(6)
    page.keyboard.press("ArrowRight")
    expect(step).to_contain_text("Canvas 1, step 2")
    expect(step.locator(".accepted")).to_contain_text("16 of 16")
    page.keyboard.press("End")
    expect(step).to_contain_text("Canvas 6, step 3")


@pytest.mark.parametrize("leave", ["stop", "close"])
def test_stop_or_closing_the_tab_ends_the_work_within_a_step(page, chatting, bundles, leave):
    chat = chatting(appliance := Stepped(bundles(), LONG))
    chat.send("Hi")
    appliance.allow(4)
    expect(chat.reply).to_contain_text("Canvas 2, step 1")
    wait_until(lambda: appliance.passes == 5)
    if leave == "stop":
        chat.button("Stop").click()
    else:
        address, other = page.url, page.context.new_page()
        page.close()
        wait_until(lambda: not appliance.load.running)
        chat = Chat(other, address)
    expect(chat.reply.locator(".facts")).to_have_text("Stopped")
    expect(chat.reply.locator(".answer")).to_have_text("Bold and the")
    appliance.allow()
    chat.button("Continue").click()
    chat.wait_for_reply()
    expect(chat.reply.locator(".answer")).to_contain_text("Bold and theBold and then")
    assert appliance.passes == 5 + 18
    assert f"<channel|>{LONG[:16]}" in appliance.prompts()[1]
    chat.ask("Next")


def test_retry_and_edit_keep_every_version(page, chatting, bundles):
    replies = {}

    def script(canvas):
        number = replies.setdefault(canvas.sequence, len(replies) + 1)
        return certain(tokens(f"Reply {number}<turn|>" + "<pad>" * 8))

    chat = chatting(Scripted(bundles(), script))
    answer, typed = chat.reply.locator(".answer"), chat.log.locator(".typed")
    chat.ask("First")
    chat.button("Retry").click()
    expect(answer).to_have_text("Reply 2")
    chat.button("Earlier version", chat.reply).click()
    expect(answer).to_have_text("Reply 1")
    chat.box.fill("Unsent")
    chat.button("Edit the message").click()
    expect(chat.box).to_have_value("First")
    chat.box.fill("Mended")
    chat.visit(page.url)
    page.locator("#search").press("Escape")
    expect(chat.box).to_have_value("Mended")
    chat.box.press("Enter")
    expect(answer).to_have_text("Reply 3")
    expect(typed).to_have_text(["Mended"])
    expect(chat.box).to_have_value("Unsent")
    chat.button("Edit the reply").click()
    chat.box.fill("My own")
    chat.box.press("Enter")
    expect(answer).to_have_text("My own")
    chat.button("Earlier version", chat.log.locator(".user")).click()
    expect(typed).to_have_text(["First"])
    expect(answer).to_have_text("Reply 2")
    page.reload()
    expect(answer).to_have_text("Reply 2")
    expect(chat.box).to_have_value("Unsent")


def test_settings_reach_the_model_and_come_back_with_their_conversation(page, chatting, bundles):
    said = '<|channel>thought\nHm.<channel|><|tool_call>call:look{at:<|"|><b><|"|>}<tool_call|>'
    chat = chatting(appliance := Stepped(bundles(), said))
    appliance.allow()
    panel = chat.open_settings()
    panel.get_by_label("System prompt").fill("Be brief.")
    panel.get_by_label("Think first").check()
    panel.get_by_label("Seed").fill("seven")
    expect(chat.meter).to_contain_text("Seed is 'seven'. Type a whole number, or")
    panel.get_by_label("Seed").fill("7")
    panel.get_by_text("Raw settings").click()
    panel.get_by_label("Most steps").fill("2")
    panel.get_by_label("Tools").fill('[{"type": "function", "function": {"name": "look"}}]')
    expect(chat.meter.locator(".chip")).to_have_count(5)
    chat.ask("Look")
    expect(chat.reply.locator(".facts")).to_contain_text("seed 7")
    expect(chat.reply).to_contain_text("did not settle")
    expect(chat.reply.locator(".thought")).to_be_hidden()
    chat.reply.get_by_text("Thinking").click()
    expect(chat.reply.locator(".thought")).to_have_text("Hm.", use_inner_text=True)
    expect(chat.reply.locator(".call")).to_contain_text(re.compile(r'look.*"at": "<b>"', re.DOTALL))
    chat.reply.get_by_label("Its result").fill("a cat")
    chat.button("Send the result").click()
    expect(chat.log.locator(".reply .facts")).to_have_count(2)
    assert "Be brief." in appliance.prompts()[0] and "a cat" in appliance.prompts()[1]

    chat.button("New chat").click()
    expect(chat.log.locator(".reply")).to_have_count(0)  # until then, a change is the old chat's
    panel.get_by_label("System prompt").fill("")
    expect(chat.meter.locator(".chip")).to_have_count(4)
    chat.listed.click()
    expect(panel.get_by_label("System prompt")).to_have_value("Be brief.")
    expect(chat.meter.locator(".chip")).to_have_count(5)
    panel.get_by_label("Seed").fill("8")
    expect(chat.meter).to_contain_text("Seed 8")
    page.reload()
    expect(panel.get_by_label("Seed")).to_have_value("8")


def test_the_meter_warns_before_the_limit_and_a_refused_message_is_kept(chatting, bundles):
    chat = chatting(saying(bundles(), "Ok", context=400))
    chat.box.fill("a" * 250)
    expect(chat.meter).to_contain_text("filling up")
    shown = re.search(r"(\d+) of 400", chat.meter.inner_text())[1]
    chat.ask("a" * 250)
    expect(chat.reply).to_contain_text(f"0 of {shown} cached")
    chat.box.fill("b" * 400)
    expect(chat.meter).to_contain_text("Too long")
    chat.box.press("Enter")
    expect(chat.faults).to_contain_text("leaves no room for a reply")
    expect(chat.box).to_have_value("b" * 400)
    chat.box.fill("b" * 100)
    expect(chat.meter).to_contain_text("oldest turns will be left out")
    chat.ask("b" * 100)
    expect(chat.reply).to_contain_text("The oldest 2 messages were left out")


def test_two_tabs_write_at_once_and_one_can_watch_and_stop_the_other(page, chatting, bundles):
    first = chatting(appliance := Stepped(bundles(), LONG))
    second = Chat(page.context.new_page(), page.url)
    first.send("One")
    second.send("Two")
    wait_until(lambda: appliance.load.running == 2)
    expect(first.listed).to_have_text(["Two", "One"])
    second.listed.last.click()
    expect(second.log.locator(".typed")).to_have_text(["One"])
    appliance.allow(2)
    expect(second.reply.locator(".draft")).to_be_visible()
    second.box.press("Escape")
    for chat in (first, second):
        expect(chat.reply.locator(".facts")).to_have_text("Stopped")
    appliance.allow()
    second.listed.first.click()
    second.wait_for_reply()
    expect(second.log.locator(".typed")).to_have_text(["Two"])
    expect(first.log.locator(".typed")).to_have_text(["One"])


def test_conversations_are_searched_renamed_exported_and_deleted_by_keyboard(
    page, chatting, bundles
):
    chat, keys = chatting(saying(bundles(), "Ok")), page.keyboard
    for text in ("Straße in Köln", "Something else"):
        keys.press("Control+Shift+O")
        expect(chat.log.locator(".welcome")).to_be_visible()
        keys.type(text)
        keys.press("Enter")
        chat.wait_for_reply()
    keys.press("Control+k")
    keys.type("KÖLN strasse")
    expect(chat.listed).to_have_text(["Straße in Köln"])

    def choose(item):
        page.locator("#search").focus()
        for key in ("Tab", "Tab", "Enter", *["Tab"] * item, "Enter"):
            keys.press(key)

    choose(1)
    keys.type("<b>Trip")
    keys.press("Enter")
    expect(chat.listed).to_have_text(["<b>Trip"])
    with page.expect_download() as download:
        choose(2)
    assert download.value.suggested_filename == "bTrip.md"
    assert "Straße in Köln" in download.value.path().read_text()
    page.once("dialog", lambda dialog: dialog.accept())
    choose(4)
    expect(chat.listed).to_have_count(0)
    page.locator("#search").fill("")
    expect(chat.listed).to_have_text(["Something else"])


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_at_phone_width_nothing_overflows(page, chatting, bundles, scheme):
    page.set_viewport_size({"width": 360, "height": 640})
    page.emulate_media(color_scheme=scheme)
    said = f"```\n{'code ' * 30}\n```\n\n|{'wide|' * 15}\n|{'-|' * 15}\n\n{'w' * 90}"
    chat = chatting(saying(bundles(), said))
    chat.ask("x" * 90)
    for part in ("html", "#scroller", "#composer"):
        assert page.locator(part).evaluate("e => e.scrollWidth <= e.clientWidth"), part
    chat.attach(*[{"name": f"{n}.txt", "mimeType": "", "buffer": b"a"} for n in range(4)])
    chat.box.fill("a line\n" * 20)
    for part in (chat.button("Send"), chat.meter):
        expect(part).to_be_in_viewport(ratio=1)
    paper = {"light": "rgb(255, 255, 255)", "dark": "rgb(17, 17, 19)"}[scheme]
    expect(page.locator("body")).to_have_css("background-color", paper)
    expect(chat.listed).to_be_hidden()
    chat.button("Conversations").click()
    expect(chat.listed).to_be_in_viewport()


def test_typed_markup_stays_text_and_a_reply_loads_and_runs_nothing(page, chatting, bundles):
    visits = []

    class Elsewhere(BaseHTTPRequestHandler):
        def do_GET(self):
            visits.append(self.path)
            self.send_error(404)

    typed = "**a** <b>b</b> `c` $$d$$ ${1} {{e}} &amp;\n    # f http://localhost/"
    with HTTPServer(("127.0.0.1", 0), Elsewhere) as elsewhere:
        threading.Thread(target=elsewhere.serve_forever, daemon=True).start()
        remote = f"http://127.0.0.1:{elsewhere.server_port}/a.png"
        tag = f"<img src={remote} onerror=\"document.title='ran'\">"
        chat = chatting(saying(bundles(), f"![x]({remote}) {tag}"))
        chat.ask(typed)
        chat.button("Inspect the steps").click()
        expect(page.locator("#step")).to_contain_text("![x](http")
        assert chat.log.locator(".typed").text_content() == typed
        expect(chat.reply).to_contain_text("[picture: x] <img src=")
        assert (page.title(), page.locator("#chat img").count()) == ("gemkiln", 0)
        elsewhere.shutdown()
    assert not visits
    assert "default-src 'self'" in page.request.get(page.url).headers["content-security-policy"]
