"""The Models tab, and the one for fill and read."""

import gc
import re
import shutil
import weakref

import pytest
from playwright.sync_api import expect

from gemkiln import Appliance, GemkilnError
from gemkiln.api.holder import ModelHolder, NoModelError
from gemkiln.store.last_used import default_model
from tests.support.small_models import picture
from tests.support.tools import in_process


@pytest.mark.slow
def test_fill_and_read_give_their_results_or_the_cause(page, chatting, tmp_path):
    chat = chatting(Appliance("starter"))
    page.get_by_role("tab", name="Fill and read").click()
    chat.button("Fill").click()
    expect(page.locator("#fill mark")).to_have_text(["4 5", "7"])
    page.get_by_label("Text with gaps").fill("No gap")
    chat.button("Fill").click()
    expect(page.locator("#fill .error")).to_contain_text("The text has no gap")
    page.get_by_text("Files and seed").click()
    picture(100, 9000).save(tmp_path / "long.png")
    page.locator(".sheet input[type=file]").first.set_input_files(tmp_path / "long.png")
    expect(page.locator("#attached")).to_contain_text("158 soft tokens So long a picture")
    page.get_by_label("Questions").fill("<b>${1}{{a}}? | yes | no")
    chat.button("Read").click()
    expect(page.locator("#read h3")).to_have_text("<b>${1}{{a}}?")
    shares = re.findall(r"([\d.]+)%", page.locator("#read .odds").inner_text())
    assert (len(shares), sum(map(float, shares))) == (2, pytest.approx(100, abs=0.11))


@pytest.mark.slow
def test_the_starter_offers_the_real_model_and_another_is_imported_and_loaded(
    page, chatting, bundles
):
    chat = chatting(Appliance("starter"))
    chat.button("Spell kiln").click()
    expect(chat.reply.locator(".answer")).to_have_text("Letters: K I L N")
    chat.button("Get DiffusionGemma").click()
    models, status = page.locator("#models"), page.locator("#pull")
    expect(models).to_contain_text(re.compile(r"CPU.*[\d.]+ GB available", re.DOTALL))
    page.get_by_label("Download").fill("--no such; model")
    chat.button("Pull").click()
    expect(status).to_contain_text("There is no model '--no such; model' to pull")
    page.get_by_label("From a disk").fill(str(bundles("gemma4-text")))
    page.locator("#import").get_by_label("Name in the store").fill("other")
    chat.button("Import").click()
    expect(status).to_contain_text("Ready to load")
    for box in page.get_by_label("Name in the store").all():
        expect(box).to_have_value("")
    page.once("dialog", lambda dialog: dialog.accept())
    chat.button("Remove other").click()
    expect(models).to_contain_text("Removed other")
    expect(status).not_to_contain_text("Ready to load")
    page.locator("#import").get_by_label("Name in the store").fill("other")
    chat.button("Import").click()
    chat.button("Load other").click()
    expect(models).to_contain_text("other is loaded")
    listed = page.request.get(f"{page.url.partition('#')[0]}v1/models").json()
    assert [model["id"] for model in listed["data"]] == ["other"]
    page.get_by_role("tab", name="Chat").click()
    expect(page.locator("#model")).to_have_text("other")
    expect(page.locator("#banner")).not_to_contain_text("starter")
    panel = chat.open_settings()
    expect(panel.get_by_label("Think first")).to_be_visible()
    expect(panel.get_by_label("Diffusion")).to_be_hidden()
    panel.get_by_text("Raw settings").click()
    panel.get_by_label("Most tokens").fill("3")
    expect(chat.meter).to_contain_text("Raw settings")
    chat.ask("Go on")
    expect(chat.reply).to_have_attribute("aria-label", "other")
    expect(chat.button("Attach files")).to_have_attribute("title", re.compile("^Attach text files"))
    page.get_by_role("tab", name="Fill and read").click()
    expect(chat.button("Fill")).to_be_disabled()


def test_a_switch_frees_the_old_model_first_and_a_failed_one_brings_it_back(
    bundles, own_home, monkeypatch
):
    for name in ("first", "second", "large", "damaged"):
        shutil.copytree(bundles(), own_home / "models" / name)
    (own_home / "models/damaged/backbone.weights").write_bytes(b"")
    host, alive = ModelHolder(Appliance("first"), context=10**6), []
    old = weakref.ref(host.appliance._scheduler._runner._cache)

    def opening(model, *arguments, **settings):
        gc.collect()
        alive.append(old() is not None)
        with pytest.raises(NoModelError):
            _ = host.appliance
        return Appliance(model, *arguments, **settings, memory_gb=1e-6 if model == "large" else 4)

    monkeypatch.setattr("gemkiln.api.holder.Appliance", opening)
    for name, cause in (("damaged", "backbone.weights"), ("../first", "no model")):
        with pytest.raises(GemkilnError, match=cause):
            host.switch(name)
    assert not alive
    host.switch("second")
    assert (alive, default_model().name) == ([False], "second")
    with pytest.raises(GemkilnError, match="memory"):
        host.switch("large")
    assert host.appliance.chat("Hi", max_tokens=1, max_steps=1).token_ids
    assert [model["name"] for model in host.models() if model["loaded"]] == ["second"]
    with pytest.raises(GemkilnError, match="is loaded"):
        host.remove("second")
    host.close()


def test_import_reports_progress_and_stores_no_damaged_bundle(
    bundles, checkpoints, own_home, tmp_path
):
    shutil.copytree(bundles(), copy := tmp_path / "copy")
    assert "Copying: 100%" in in_process("import", copy).stderr
    in_process("import", checkpoints(), "--name", "exported")
    (copy / "model.json").write_text((copy / "model.json").read_text()[::-1])
    assert "checksum" in in_process("import", copy, "--name", "bad", expect=1).stderr
    assert "not a folder" in in_process("import", tmp_path / "none", expect=1).stderr
    assert sorted(path.name for path in (own_home / "models").iterdir()) == ["copy", "exported"]
