"""The page while its scripts are on their way, and when they never come."""

from playwright.sync_api import expect

from tests.support.scripted import saying
from tests.support.serving import wait_until

SCRIPT = "**/page/static/replies.js"


def test_text_sent_before_the_scripts_have_come_stays_in_the_box(page, chatting, bundles):
    chat, held = chatting(saying(bundles(), "Ok")), []
    page.route(SCRIPT, lambda route: held.append(route))
    page.reload()
    wait_until(lambda: page.evaluate("true") and held)  # Playwright hands it over during a call
    chat.box.fill("Early")
    chat.button("Send").click()
    held[0].continue_()
    expect(page.locator("#talk[data-ready]")).to_be_visible()
    expect(chat.box).to_have_value("Early")
    expect(page.locator("#unloaded")).to_be_hidden()


def test_a_script_that_does_not_come_is_reported_and_a_reload_mends_it(page, chatting, bundles):
    chat = chatting(saying(bundles(), "Ok"))
    page.route(SCRIPT, lambda route: route.abort(), times=1)
    page.reload()
    expect(page.get_by_role("alert").filter(has_text="did not finish loading")).to_be_visible()
    chat.visit(page.url)
    chat.ask("Hi")
    expect(chat.reply.locator(".answer")).to_have_text("Ok")
