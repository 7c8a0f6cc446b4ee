"""The page behind a key."""

import pytest
from playwright.sync_api import expect

from gemkiln import Appliance
from tests.support.serving import plain_client, running


@pytest.mark.slow
def test_signing_in_and_out_and_a_tab_that_was_left_open(page, own_home):
    with running(Appliance("starter"), with_page=True, key="sésame") as address:
        page.goto(address)
        for key in ("wrong", "sésame"):
            page.get_by_label("The server's key").fill(key)
            page.keyboard.press("Enter")
            expect(page.get_by_text("That is not the key")).to_have_count(int(key == "wrong"))
        expect(page.locator("#talk[data-ready]")).to_be_visible()
        [cookie] = page.context.cookies()
        page.get_by_role("tab", name="Fill and read").click()
        page.get_by_role("button", name="Fill", exact=True).click()
        expect(page.locator("#fill mark")).to_have_count(2)

        other = page.context.new_page()
        other.goto(address)
        other.locator("#talk[data-ready] #message").fill("Private")
        other.once("dialog", lambda dialog: dialog.accept())
        other.get_by_role("button", name="Sign out").click()
        expect(other.get_by_label("The server's key")).to_be_visible()
        assert "Private" not in other.evaluate("JSON.stringify([localStorage, sessionStorage])")
        with plain_client(address) as client:
            old = {"Cookie": f"{cookie['name']}={cookie['value']}"}
            for route in ("page/conversations", "config", "gradio_api/info"):
                assert client.get(route, headers=old).status_code == 401

        page.get_by_role("button", name="Fill", exact=True).click()
        expect(page.locator("#fill .note")).to_contain_text("You are signed out")
        expect(page.locator("#fill mark")).to_have_count(0)
        page.get_by_role("tab", name="Models").click()
        expect(page.locator("#models")).to_contain_text("You are signed out")
        with page.expect_popup() as popup:
            page.locator("#models").get_by_role("button", name="Sign in").click()
        popup.value.get_by_label("The server's key").fill("sésame")
        popup.value.keyboard.press("Enter")
        expect(page.locator("#faults")).to_be_empty()
        # Or the server would stop while this tab still loads its scripts.
        expect(popup.value.locator("#talk[data-ready]")).to_be_visible()
