"""The tray of files, in Chromium and over the starter."""

import base64
import hashlib
import io

import docx
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.scripted import Watched
from tests.support.small_models import picture

GIVE_FILES = """([type, files]) => {
  const data = new DataTransfer();
  for (const [name, content] of files) {
    data.items.add(new File([Uint8Array.from(atob(content), (c) => c.charCodeAt(0))], name));
  }
  const how = {bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data};
  const event = type === "paste" ? new ClipboardEvent(type, how) : new DragEvent(type, how);
  document.querySelector("#message").dispatchEvent(event);
}"""


def test_the_tray_shows_what_the_model_then_gets(page, chatting, tmp_path):
    picture(16, 16000).save(tmp_path / "thin.png")
    picture(640, 480).save(tmp_path / "a <b> & 图?.jpg", "PNG")
    chat = chatting(appliance := Watched("starter"))
    chat.attach(*sorted(tmp_path.iterdir()))
    expect(chat.tray.locator("strong")).to_have_text(["a <b> & 图?.jpg", "thin.png"])
    expect(chat.tray.locator(".sizes").last).to_have_text("16 × 16000, seen as 48 × 13440")
    expect(chat.tray.locator(".cost")).to_have_text(["266 soft tokens", "280 soft tokens"])
    expect(chat.meter).to_contain_text("559 of")
    chat.choose_budget(70)
    expect(chat.tray.locator(".cost")).to_have_text(["63 soft tokens", "70 soft tokens"])
    expect(chat.tray).to_contain_text("would shrink past reading")
    chat.button("Cut it into strips").click()
    expect(chat.tray.locator(".sizes").last).to_contain_text("5 strips")
    chat.tray.get_by_label("Strips").select_option("none")
    expect(chat.tray.locator("img")).to_have_count(2)
    chat.tray.locator(".seen").first.click()
    expect(page.locator("#viewer img")).to_have_js_property("naturalWidth", 432)
    shown = page.request.get(page.locator("#viewer img").evaluate("e => e.src")).body()
    page.keyboard.press("Escape")
    chat.ask("What is this?")
    expect(chat.tray).to_be_hidden()
    expect(chat.log.locator("img").last).to_have_js_property("naturalHeight", 480)
    assert [read.grid.tokens for read in appliance.pictures] == [63, 70]
    np.testing.assert_array_equal(Image.open(io.BytesIO(shown)), appliance.pictures[0].pixels)

    chat.attach(tmp_path / "thin.png")
    chat.choose_budget(280)
    chat.ask("And this?")
    assert [read.grid.tokens for read in appliance.pictures] == [63, 70, 280]


@pytest.mark.slow
def test_files_are_pasted_and_dropped_and_a_bad_one_costs_nothing(page, chatting):
    def give(how, files):
        encoded = [(name, base64.b64encode(content).decode()) for name, content in files.items()]
        page.evaluate(GIVE_FILES, [how, encoded])

    def saved(form, **options):
        Image.new("RGB", (90, 120), "blue").save(file := io.BytesIO(), form, **options)
        return file.getvalue()

    chat = chatting(Watched("starter"))
    chat.box.fill("What colour is this?")
    give("paste", {"image.png": saved("PNG")})
    two_pages = saved("PDF", save_all=True, append_images=[picture(9, 9)])
    bad = {"cut.jpg": saved("JPEG")[:700], "song.wav": b"RIFF\0\0\0\0WAVEfmt " + bytes(99)}
    give("drop", bad | {"scan.pdf": two_pages, "notes.txt": "Grüße <b>".encode("utf-16")})
    expect(chat.tray.locator("strong")).to_have_text(["image.png", "scan.pdf", "notes.txt"])
    expect(chat.faults.locator("p")).to_contain_text(
        ["'cut.jpg': it is truncated", "'song.wav': it is audio"]
    )
    expect(chat.tray).to_contain_text("2 pages")
    expect(chat.tray.locator(".excerpt")).to_have_text("Grüße <b>")
    expect(chat.box).to_have_value("What colour is this?")
    give("drop", {"prices.csv": "caf\xe9;cr\xe8me br\xfbl\xe9e;d\xe9j\xe0 vu".encode("cp1252")})
    expect(chat.tray.get_by_label("Guessed encoding")).to_have_value("cp1252")
    chat.tray.get_by_label("Guessed encoding").select_option("utf-8")
    expect(chat.tray).to_contain_text("not text in this encoding")
    chat.tray.get_by_label("Encoding").last.select_option("cp1253")
    expect(chat.tray.locator(".excerpt").last).to_contain_text("caf\u03b9;cr\u03b8me")
    (document := docx.Document()).add_paragraph("A memo")
    document.save(memo := io.BytesIO())
    give("drop", {"memo.docx": memo.getvalue()})
    expect(chat.tray.locator(".excerpt").last).to_have_text("A memo")
    for name in ("scan.pdf", "notes.txt", "prices.csv", "memo.docx"):
        chat.button(f"Remove {name}").click()
    chat.box.press("Enter")
    expect(chat.reply.locator(".answer")).to_have_text("The main colour is blue.")


@pytest.mark.slow
def test_a_message_that_waits_for_its_file_goes_to_no_other_chat(page, chatting):
    chat, held = chatting(Watched("starter")), []
    chat.ask("Hello")
    page.route("**/page/files?*", lambda route: held.append(route), times=1)
    with page.expect_request("**/page/files?*"):
        page.evaluate(GIVE_FILES, ["drop", [("a.txt", "YQ==")]])
    chat.box.fill("For the first")
    chat.box.press("Enter")
    chat.button("New chat").click()
    expect(chat.log.locator(".welcome")).to_be_visible()
    held[0].continue_()
    expect(page.locator("#uploading")).to_be_hidden()
    expect(chat.box).to_have_value("")
    expect(chat.tray).to_be_hidden()
    chat.listed.click()
    expect(chat.tray).to_contain_text("a.txt")
    expect(chat.box).to_have_value("For the first")
    # As another tab would, on removing the same file.
    page.request.post(
        f"{page.url.partition('#')[0]}page/files/{hashlib.sha256(b'a').hexdigest()}/discard"
    )
    chat.ask("For the first")
    expect(chat.log.locator(".typed")).to_have_text(["Hello", "For the first"])
    expect(chat.listed).to_have_text(["Hello"])
