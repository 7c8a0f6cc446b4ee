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
SMALL_CONTROLS = """
[...document.querySelectorAll("#tabs :is(button, summary, select, input, textarea)")]
  .map((one) => one.matches("[type=radio], [type=checkbox]") ? one.closest("label") : one)
  .filter((one) => one.checkVisibility() && !one.closest("[aria-hidden=true]"))
  .filter((one) => Math.min(one.offsetWidth, one.offsetHeight) < 44)
  .map((one) => one.outerHTML.slice(0, 150))"""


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
    expect(step).to_contain_text("Canvas 6, step 3 of 3 step 18 of 18 in the reply")
    expect(step.locator(".entropy .runs span")).to_have_text([*"123456"])
    expect(step.locator(".entropy .runs .current")).to_have_text("6")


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
    expect(answer).to_have_text("Reply 1")  # as it was chosen, though Reply 2 is newer
    page.reload()
    expect(answer).to_have_text("Reply 1")
    expect(chat.box).to_have_value("Unsent")


def test_settings_reach_the_model_and_come_back_with_their_conversation(page, chatting, bundles):
    said = '<|channel>thought\nHm.<channel|><|tool_call>call:look{city:<|"|><b><|"|>}<tool_call|>'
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
    panel.get_by_role("button", name="Tools").click()
    tools = panel.get_by_label("Tools, as a JSON list")
    tools.fill("[")
    expect(chat.meter).to_contain_text("See Tools in Settings")
    tools.fill("")
    chat.button("Fill in an example").first.click()
    expect(tools).to_have_value(re.compile("get_weather"))
    tools.fill(tools.input_value().replace("get_weather", "look"))
    expect(chat.meter.locator(".chip")).to_have_count(5)
    chat.ask("Look")
    expect(chat.reply.locator(".facts")).to_contain_text("seed 7")
    expect(chat.reply).to_contain_text("did not settle")
    expect(chat.reply.locator(".thought")).to_be_hidden()
    chat.reply.get_by_text("Thinking").click()
    expect(chat.reply.locator(".thought")).to_have_text("Hm.", use_inner_text=True)
    expect(chat.reply.locator(".call")).to_contain_text(
        re.compile(r'look.*"city": "<b>"', re.DOTALL)
    )
    chat.reply.get_by_label("Its result").fill("a cat")
    chat.button("New chat").click()
    expect(chat.log.locator(".welcome")).to_be_visible()
    chat.listed.click()
    expect(chat.reply.get_by_label("Its result")).to_have_value("a cat")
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
    address, other = page.url, page.context.new_page()
    page.close()
    expect(Chat(other, address).open_settings().get_by_label("Seed")).to_have_value("8")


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
    expect(page.locator("#search")).to_be_focused()
    page.locator("#search").fill("")
    expect(chat.listed).to_have_text(["Something else"])


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_at_phone_width_nothing_overflows(page, chatting, bundles, scheme):
    page.set_viewport_size({"width": 360, "height": 640})
    page.emulate_media(color_scheme=scheme)
    said = f"```\n{'code ' * 30}\n```\n\n|{'wide|' * 15}\n|{'-|' * 15}\n\n{'w' * 90}"
    said += f"\n\nSo ${'a+' * 40}b$.\n\n$${'c+' * 40}d$$"
    chat = chatting(saying(bundles(), said))
    chat.ask("x" * 90)
    for part in ("html", "#scroller", "#composer"):
        assert page.locator(part).evaluate("e => e.scrollWidth <= e.clientWidth"), part
    for part in (".inline-formula", ".formula", ".wide"):
        assert page.locator(part).evaluate("e => (e.scrollLeft = 50, e.scrollLeft)") == 50, part
    chat.attach(*[{"name": f"{n}.txt", "mimeType": "", "buffer": b"a"} for n in range(4)])
    expect(chat.tray.get_by_text("4 files")).to_be_in_viewport()
    assert not page.evaluate(SMALL_CONTROLS)
    refused = [
        {"name": f"{n}.png", "mimeType": "", "buffer": b"\x89PNG\r\n\x1a\n"} for n in range(8)
    ]
    page.locator("#chooser").set_input_files(refused)
    expect(page.get_by_text("8 problems")).to_be_in_viewport()
    chat.box.fill("a line\n" * 20)
    for part in (chat.button("Send"), chat.meter):
        expect(part).to_be_in_viewport(ratio=1)
    paper = {"light": "rgb(255, 255, 255)", "dark": "rgb(17, 17, 19)"}[scheme]
    expect(page.locator("body")).to_have_css("background-color", paper)
    expect(chat.listed).to_be_hidden()
    chat.button("Conversations").click()
    expect(chat.listed).to_be_in_viewport()
    assert not page.evaluate(SMALL_CONTROLS)
    chat.button("Close the list").click()
    chat.open_settings()
    assert not page.evaluate(SMALL_CONTROLS)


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
        assert page.title().startswith("**a** <b>b</b>") and not page.locator("#chat img").count()
        elsewhere.shutdown()
    assert not visits
    assert "default-src 'self'" in page.request.get(page.url).headers["content-security-policy"]
