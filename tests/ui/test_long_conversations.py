"""A conversation of 200 turns, and what is typed into several."""

from contextlib import closing

from playwright.sync_api import expect

from gemkiln_ui.history.database import Database
from gemkiln_ui.history.records import Message
from gemkiln_ui.history.store import ConversationStore
from gemkiln_ui.rendering.transcript import FIRST_WINDOW, LARGEST_WINDOW
from tests.support.browser import Chat
from tests.support.scripted import saying


def stored(home, turns, title="Question"):
    """Reply 38 holds a word that no other does, and reply 100 has an earlier version."""
    messages = []
    for n in range(1, turns + 1):
        answer = f"Answer {n}{' on the **Straße**' * (n == 38)}"
        messages += [
            Message(role="user", text=f"{title} {n}"),
            Message(role="assistant", text=answer),
        ]
    with closing(Database(home)) as database, closing(ConversationStore(database)) as store:
        last = store.add(messages, {})
        if turns > 100:
            store.add([messages[199].model_copy(update={"text": "A (zebra)"})], {})
            store.show_branch(last.conversation, last.id)


def test_a_long_conversation_is_a_window_that_scrolls_and_finds(page, chatting, bundles, own_home):
    stored(own_home, 200)
    chat = chatting(saying(bundles(), "Ok", context=2048))
    shown, found = chat.log.locator("article"), chat.log.locator("mark")
    chat.listed.click()
    expect(chat.reply).to_contain_text("Answer 200")
    expect(chat.reply).to_be_in_viewport()
    expect(shown).to_have_count(FIRST_WINDOW)
    for first in (193, 185, 177, 169):
        page.locator("#scroller").evaluate("e => e.scrollTop = 0")
        expect(shown.first).to_contain_text(f"Question {first - 8}")
        expect(chat.log.get_by_text(f"Question {first}")).to_be_in_viewport()
    expect(shown).to_have_count(LARGEST_WINDOW)

    for search, word in (("STRASSE", "Straße"), ("(zebra", "(zebra"), ("strasse", "Straße")):
        page.locator("#search").fill(search)
        expect(page.locator("#conversations mark")).to_have_text(word)
        chat.listed.click()
        expect(found).to_have_text(word)
        expect(found).to_be_in_viewport()
    chat.button("Go to the latest message").click()
    expect(chat.reply).to_contain_text("A (zebra)")
    chat.button("Earlier version").click()
    expect(chat.log.get_by_text("Answer 100")).to_be_in_viewport()
    chat.ask("Question 201")
    expect(chat.log.locator(".reply").nth(-2)).to_contain_text("Answer 200")
    expect(chat.reply).to_contain_text("messages were left out")
    expect(chat.reply).to_be_in_viewport()


def test_nothing_typed_is_lost_and_it_stays_with_its_conversation(
    page, chatting, bundles, own_home
):
    stored(own_home, 2, "Apples")
    stored(own_home, 1, "Pears")
    chat = chatting(saying(bundles(), "Ok"))
    pears, apples, edit = chat.listed.first, chat.listed.last, chat.button("Edit the message")
    chat.box.fill("For a new chat")
    apples.click()
    expect(chat.box).to_have_value("")
    chat.box.fill("For apples")
    edit.first.click()
    chat.box.fill("First edit")
    edit.last.click()
    expect(chat.box).to_have_value("Apples 2")
    chat.box.fill("Second edit")
    chat.box.press("Escape")
    expect(chat.box).to_have_value("For apples")
    expect(chat.button("Resume your edit")).to_have_count(2)
    pears.click()
    expect(chat.box).to_have_value("")

    address, other = page.url, page.context.new_page()
    page.close()
    chat = Chat(other, address)
    chat.listed.last.click()
    expect(chat.box).to_have_value("For apples")
    for typed in ("First edit", "Second edit"):
        chat.button("Resume your edit").first.click()
        expect(chat.box).to_have_value(typed)
        chat.button("Discard").click()
    expect(chat.button("Resume your edit")).to_have_count(0)
    expect(chat.box).to_be_focused()
    other.once("dialog", lambda dialog: dialog.accept())
    other.get_by_label("More for Apples 1").click()
    chat.button("Delete").click()
    expect(chat.box).to_have_value("For a new chat")
    assert "apples" not in other.evaluate("JSON.stringify([localStorage, sessionStorage])").lower()
