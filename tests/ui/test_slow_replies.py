"""Replies of a slow model with canvases of 256, through stops, reloads and lost servers."""

import json
import re
import sys
import time

import psutil
import pytest
from playwright.sync_api import expect

from gemkiln import WaitEstimator
from tests.support.browser import Chat, serving
from tests.support.serving import plain_client, running, wait_until
from tests.support.slow_model import SETTLED_AT, STORY, Slow, draft_at

# `gemkiln serve` with a model that takes five steps and then waits.
STALLING = """
import gemkiln.cli.main, gemkiln.cli.serve
from tests.support.slow_model import Slow
gemkiln.cli.serve.open_model = lambda bundle, *_, **__: Slow(bundle, steps=5)
gemkiln.cli.main.main()
"""


def at_step_five(chat, model):
    chat.send("Tell me a story")
    model.allow(5)
    expect(chat.reply).to_contain_text("Canvas 1, step 5")
    expect(chat.reply.locator(".draft")).to_have_text(draft_at(5))
    wait_until(lambda: model.passes == 6)


def expect_unfinished(chat, ending):
    expect(chat.reply.locator(".facts")).to_have_text(ending)
    expect(chat.reply.locator(".unfinished .draft")).to_have_text(draft_at(5))
    expect(chat.reply).to_contain_text("Unfinished draft")


def test_stop_keeps_the_draft_and_continue_covers_the_whole_reply(page, chatting, bundles):
    chat = chatting(model := Slow(bundles()))
    at_step_five(chat, model)
    chat.button("Stop").click()
    expect_unfinished(chat, "Stopped")
    expect(chat.box).to_be_focused()
    model.allow(1)
    wait_until(lambda: not model.load.running)
    assert model.passes == 6

    chat.button("Continue").click()
    expect(chat.reply.locator(".activity")).to_contain_text("Reading the prompt")
    expect(chat.reply.locator(".draft")).to_have_text(draft_at(5))
    expect(chat.box).to_be_focused()
    model.allow(SETTLED_AT + 2)
    expect(chat.reply).to_contain_text("Canvas 2, step 2")
    page.keyboard.press("Escape")
    expect(chat.reply.locator(".facts")).to_have_text("Stopped")
    model.skip = 256
    model.allow()
    chat.button("Continue").click()
    chat.wait_for_reply()
    expect(chat.reply.locator(".answer")).to_have_text(STORY)
    expect(chat.reply.locator(".draft")).to_have_count(0)
    steps = 5 + SETTLED_AT + 2 + SETTLED_AT
    whole = re.compile(rf"\s({len(STORY)}|{len(STORY) + 1}) tokens\s+{steps} steps")
    expect(chat.reply.locator(".facts")).to_contain_text(whole)
    chat.button("Inspect the steps").click()
    expect(page.locator("#step .entropy .runs span")).to_have_text([*"1122"])
    page.keyboard.press("End")
    expect(page.locator("#step")).to_contain_text(f"Canvas 2 again, step {SETTLED_AT} of")


def test_a_reply_goes_on_through_a_reload_and_a_loss_of_connection(page, chatting, bundles):
    chat = chatting(model := Slow(bundles()))
    at_step_five(chat, model)
    page.reload()
    expect(chat.reply.locator(".draft")).to_have_text(draft_at(5))
    expect(page).to_have_title("Tell me a story · gemkiln")
    model.allow(1)
    expect(chat.reply).to_contain_text("Canvas 1, step 6")
    page.context.set_offline(True)
    expect(chat.faults).to_contain_text("does not answer")
    expect(chat.reply.locator(".draft")).to_have_text(draft_at(6))
    expect(chat.reply.get_by_text("Unfinished")).to_be_visible()
    model.allow(SETTLED_AT - 6 + 1)
    page.context.set_offline(False)
    expect(chat.reply).to_contain_text("Canvas 2, step 1")
    expect(chat.faults).to_be_empty()
    model.allow()
    chat.wait_for_reply()
    expect(chat.reply.locator(".answer")).to_have_text(STORY)
    assert model.passes == 2 * SETTLED_AT


def test_a_reply_ends_once_no_tab_has_been_open_for_a_while(page, chatting, bundles, monkeypatch):
    chat = chatting(model := Slow(bundles()))
    at_step_five(chat, model)
    address, other = page.url, page.context.new_page()
    page.close()
    with plain_client(address.partition("#")[0]) as client:
        view = f"page/view?conversation={address.partition('#')[2]}"
        assert client.get(view).json()["running"]
        with monkeypatch.context() as patch:
            client.get("page/pulse")
            patch.setattr("gemkiln_ui.chat.presence.ABSENT_SECONDS", 1.5)
            for _ in range(25):  # as an open tab does
                client.get("page/pulse")
                time.sleep(0.1)
            assert client.get(view).json()["running"]
            wait_until(lambda: not client.get(view).json()["running"])
    expect_unfinished(Chat(other, address), "Stopped")
    assert model.passes == 6


def test_a_slow_reply_gives_its_wait_and_goes_on_at_the_fast_pace(chatting, bundles, monkeypatch):
    monkeypatch.setattr(sys.modules[WaitEstimator.__module__], "SLOW_SECONDS", 0)
    chat = chatting(model := Slow(bundles()))
    at_step_five(chat, model)
    expect(chat.reply).to_contain_text(re.compile(r"About \d+ \w+ until this canvas is done"))
    chat.button("Go on at the Fast pace").click()
    expect(chat.meter.locator(".chip")).to_have_text("Fast")
    expect(chat.reply.locator(".activity")).to_have_text(re.compile("Writing|Waiting"))
    model.allow(2)
    expect(chat.reply).to_contain_text("Canvas 1, step 1")
    assert (model.options["canvas_length"], model.options["max_steps"]) == ("auto", 32)
    expect(chat.log.locator(".reply")).to_have_count(1)


def test_the_steps_of_a_fast_reply_are_played_in_order_after_it_has_ended(bundles, own_home):
    with running(Slow(bundles(), steps=99), with_page=True) as at, plain_client(at) as client:
        sent = client.post("page/send", json={"text": "Tell me a story"})
    lines = [json.loads(line) for line in sent.text.splitlines()]
    played = [line["parts"].get("activity", "") for line in lines if line.get("isPlayback")]
    steps = re.findall(r"Canvas (\d), step (\d)", "".join(played))
    assert len(steps) > 1 and steps == sorted(set(steps)) and lines[-1]["ended"]


def test_two_servers_on_one_home_have_one_writer(page, chatting, bundles):
    chat = chatting(model := Slow(bundles()))
    at_step_five(chat, model)
    conversation = page.url.partition("#")[2]
    with running(idle := Slow(bundles()), with_page=True) as at, plain_client(at) as client:
        second = Chat(page.context.new_page(), f"{at}/#{conversation}")
        expect(second.reply).to_contain_text("Another gemkiln server is writing")
        expect(second.button("Continue")).to_have_count(0)
        for route, body in (
            ("messages/2/continue", {}),
            ("messages/2/retry", {}),
            ("messages/2/revise", {"text": "Mine"}),
            (f"conversations/{conversation}/delete", {}),
        ):
            assert "Another gemkiln server" in client.post(f"page/{route}", json=body).text
        assert idle.passes == 0
        chat.button("Stop").click()
        expect_unfinished(second, "Stopped")
        idle.allow()
        second.button("Continue").click()
        expect(chat.reply.locator(".answer")).to_have_text(STORY)
        second.page.close()


@pytest.mark.slow
def test_a_kill_keeps_the_draft_and_the_tab_notices_the_return(page, bundles, own_home):
    with serving(bundles(), command=[sys.executable, "-c", STALLING]) as address:
        chat = Chat(page, address)
        chat.send("Tell me a story")
        expect(chat.reply).to_contain_text("Canvas 1, step 5")
        [server] = [p for p in psutil.Process().children() if "serve" in p.cmdline()]
        server.kill()
        expect(chat.faults).to_contain_text("does not answer")
        expect(chat.reply.locator(".draft")).to_have_text(draft_at(5))
        expect(chat.reply.get_by_text("Unfinished")).to_be_visible()
    with running(Slow(bundles()), with_page=True, port=int(address.rpartition(":")[2])):
        expect_unfinished(chat, "Interrupted")
        expect(chat.faults).to_be_empty()
        page.close()
