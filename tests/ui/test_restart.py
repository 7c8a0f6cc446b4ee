"""The real `gemkiln serve`, with a key, behind proxy variables, and killed in mid-reply."""

import os
import select
import socket

import psutil
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.browser import Chat, serving


@pytest.mark.slow
def test_history_survives_a_kill_in_mid_reply(page, bundles, own_home, tmp_path):
    Image.new("RGB", (60, 40), "red").save(tmp_path / "photo.png")
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        names = ("http_proxy", "https_proxy", "all_proxy")
        through = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        env |= dict.fromkeys([*names, *map(str.upper, names)], through)

        with serving(bundles(), env=env) as address:
            chat = Chat(page, address)
            chat.attach(tmp_path / "photo.png")
            chat.choose_budget(70)
            panel = chat.open_settings()
            panel.get_by_label("Seed").fill("1")
            panel.get_by_label("Careful").check()
            expect(chat.meter).to_contain_text("Careful")
            chat.send("Never end")
            expect(chat.reply.locator(".answer")).not_to_be_empty()
            [server] = [p for p in psutil.Process().children() if "serve" in p.cmdline()]
            server.kill()
            expect(chat.faults).to_contain_text("does not answer")
            seen = chat.reply.locator(".answer").inner_text()
            chat.box.fill("Typed meanwhile")
            chat.box.press("Enter")
            expect(chat.box).to_have_value("Typed meanwhile")

        with serving(bundles(), "--api-key", "sesame", env=env) as address:
            for route in ("config", "page/conversations", "page/messages/2/steps"):
                assert page.request.get(f"{address}/{route}").status == 401
            for password, status in (("wrong", 400), ("sesame", 200)):
                form = {"username": "me", "password": password}
                assert page.request.post(f"{address}/login", form=form).status == status
            chat.visit(address)
            chat.listed.click()
            expect(chat.log.locator(".typed")).to_have_text("Never end")
            expect(chat.log.locator("img")).not_to_have_js_property("naturalWidth", 0)
            expect(chat.reply.locator(".facts")).to_have_text("Interrupted")
            assert seen.strip()[:8] in chat.reply.locator(".answer").inner_text()
            chat.button("Continue").click()
            expect(chat.reply).to_contain_text("positions accepted")
        assert not select.select([proxy], [], [], 0)[0]
    assert (own_home / "conversations.sqlite").stat().st_mode & 0o077 == 0
