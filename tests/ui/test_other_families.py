"""The page with a model that writes only left to right, in ChatML."""

import pytest
from playwright.sync_api import expect

from gemkiln import Appliance
from gemkiln.families.chatml.format import QwenFormat
from gemkiln_export.export import export
from tests.support import small_llamas


@pytest.mark.parametrize("is_able", [True, False])
def test_settings_offer_only_what_the_model_can_do(chatting, tmp_path, monkeypatch, is_able):
    monkeypatch.setattr(QwenFormat, "can_think", is_able)
    monkeypatch.setattr(QwenFormat, "can_call", is_able)
    export(str(small_llamas.save("ragged", tmp_path / "in")), tmp_path / "hybrid", "q8")
    chat = chatting(Appliance(tmp_path / "hybrid", context=128))
    panel = chat.open_settings()
    expect(panel.get_by_label("Draft ahead")).to_be_visible()
    for name in ("Diffusion", "Careful"):
        expect(panel.get_by_role("radio", name=name)).to_be_hidden()
    expect(panel.get_by_label("Think first")).to_be_enabled(enabled=is_able)
    panel.get_by_role("button", name="Tools").click()
    expect(panel.get_by_label("Tools, as a JSON list")).to_be_enabled(enabled=is_able)
    expect(chat.button("Fill in an example")).to_have_count(int(is_able))
    panel.get_by_text("Raw settings").click()
    expect(panel.get_by_label("Most tokens")).to_be_visible()
    expect(panel.get_by_label("Most steps")).to_be_hidden()
    expect(panel.get_by_text("This model cannot")).to_have_count(0 if is_able else 2)
    panel.get_by_label("Seed").fill("7")
    chat.ask("Hello")
    expect(chat.reply.locator(".facts")).to_contain_text("seed 7")
    expect(chat.reply.locator(".facts")).not_to_contain_text("steps")
