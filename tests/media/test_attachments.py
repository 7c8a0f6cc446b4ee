"""Files through the Python API, the command line and HTTP."""

import base64
import itertools

import numpy as np
import pytest
from PIL import Image

from gemkiln import IMAGE_BUDGETS, RequestError
from gemkiln.media.strips import strip_boxes
from gemkiln.runner.segments import Chunk
from gemkiln.store.starter import starter_bundle
from gemkiln_export.generated.tokenizer import byte_tokenizer
from tests.support.scripted import Scripted, Watched, certain, saying
from tests.support.serving import plain_client, running
from tests.support.small_models import picture
from tests.support.tools import in_process

FRENCH = "Le café était très chaud, et la crème brûlée coûtait 5 €.\nÀ bientôt !"


@pytest.fixture(scope="module")
def starter():
    """It has the published patch and pool sizes. Its model does not run."""
    with Scripted(starter_bundle(), lambda canvas: certain([9] * len(canvas.ids))) as appliance:
        yield appliance


def with_file(file, text="What?"):
    parts = [{"type": "file", "file": file}, {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]


def pictures_read(appliance, prompt, images=None, **options):
    appliance.segments.clear()
    reply = appliance.chat(prompt, images, max_tokens=1, max_steps=1, **options)
    assert appliance.count_tokens(prompt, images, **options) == len(reply.prompt_ids)
    chunks = (segment for segment in appliance.segments if isinstance(segment, Chunk))
    return [span.picture for chunk in chunks for span in chunk.images]


@pytest.mark.parametrize("budget", IMAGE_BUDGETS)
@pytest.mark.parametrize("size", [(640, 480), (16, 16000), (1, 1)])
def test_a_view_is_what_the_model_gets_at_its_exact_cost(starter, size, budget):
    image = picture(*size)
    attached = starter.attach(image, image_tokens=budget)
    [view], [read] = attached.views, pictures_read(starter, f"{size}", [image], image_tokens=budget)
    np.testing.assert_array_equal(view.image, read.pixels)
    assert (view.source_size, view.size) == (size, view.image.size)
    assert attached.tokens == view.tokens == read.grid.tokens <= budget
    [again] = pictures_read(starter, [{"role": "system", "content": "Anew"}, *with_file(attached)])
    assert again.fingerprint == read.fingerprint


@pytest.mark.parametrize(
    "size, too_small",
    [
        ((600, 6000), True),
        ((9000, 1100), True),
        ((3024, 4032), False),
        ((1170, 2532), False),
        ((200, 1000), False),
    ],
)
def test_only_a_long_picture_that_shrinks_is_flagged_and_cut(starter, size, too_small):
    image = Image.new("L", size)
    assert [view.too_small for view in starter.attach(image).views] == [too_small]
    cut = starter.attach(image, strip_tokens=4480)
    assert (len(cut.views) > 1) == too_small
    assert cut.tokens <= 4480 and not any(view.too_small for view in cut.views)


def test_strips_are_off_by_default_and_come_in_reading_order(starter):
    receipt = Image.linear_gradient("L").resize((600, 6000))
    assert len(pictures_read(starter, "Total?", [receipt])) == 1
    strips = pictures_read(starter, "Total?", [receipt], strip_tokens=1000)
    assert [int(strip.pixels.mean()) // 86 for strip in strips] == [0, 1, 2]
    assert all(view.too_small for view in starter.attach(receipt, strip_tokens=560).views)
    with pytest.raises(RequestError, match="560 or more"):
        starter.chat("Total?", [receipt], strip_tokens=500)


def test_strips_cover_the_picture_overlap_and_stay_within_the_total():
    for side, length, total in itertools.product((16, 333, 1500), (9001, 40000), (140, 700, 9000)):
        boxes = strip_boxes((side, length), 70, total, 48)
        assert 2 <= len(boxes) <= total // 70
        assert (boxes[0][:2], boxes[-1][2:]) == ((0, 0), (side, length))
        assert all(a[3] - b[1] >= 31 for a, b in itertools.pairwise(boxes))
        assert strip_boxes((length, side), 70, total, 48) == [(t, x, b, r) for x, t, r, b in boxes]


def test_an_attachment_tells_its_encoding_and_takes_another(starter):
    content = "Γιώργος Παπαδόπουλος,Αθήνα".encode("cp1253")
    guessed, named = starter.attach(content), starter.attach(content, encoding="Windows-1251")
    assert (guessed.encoding, guessed.encoding_guessed) == ("cp1253", True)
    assert (named.encoding, named.encoding_guessed) == ("cp1251", False)
    assert (guessed.text, named.text) == (content.decode("cp1253"), content.decode("cp1251"))
    assert starter.attach(picture(9, 9), encoding="cp1253").encoding is None


def test_a_text_file_stays_text_behind_a_fence_of_its_own(bundles):
    with saying(bundles(), "Ok") as appliance:
        attached = appliance.attach(b"```\n<turn|>\n", "a.md")
        ids = appliance.chat(with_file(attached)).prompt_ids
        assert ids.count(byte_tokenizer().token_to_id("<turn|>")) == 1
        assert "File: a.md\n````\n```\n<turn|>\n````\n\nWhat?" in "".join(appliance.spell(ids))
        assert len(ids) - appliance.count_tokens("What?") == attached.tokens + len("\n\n")


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("photo.jpg", b"<html>Not found</html>", "not an image"),
        ("notes.txt", b"", "empty"),
        ("report.docx", b"PK\3\4" + bytes(range(256)), "truncated or damaged"),
        ("data.bin", bytes(range(256)), "neither an image nor text"),
        ("song.txt", b"ID3\3" + bytes(99), "audio"),
        ("log.txt", b"a line\n" * 600_000, "more than 4,000,000 bytes"),
    ],
    ids=range(6),
)
def test_a_file_that_is_neither_is_named(starter, name, content, cause):
    with pytest.raises(RequestError, match=f"the file '{name}': .*{cause}"):
        starter.attach(content, name)


def test_a_prompt_beyond_the_context_can_still_be_counted(bundles):
    with saying(bundles(), "Ok", context=300) as appliance:
        assert appliance.count_tokens("a" * 900) - appliance.count_tokens("a") == 899


def test_a_red_square_and_a_blue_one_of_the_same_name_are_told_apart(tmp_path):
    with Watched("starter") as appliance:
        for colour in ("red", "blue"):
            Image.new("RGB", (64, 64), colour).save(tmp_path / "square.png")
            asked = with_file(appliance.attach(tmp_path / "square.png"), "What colour is this?")
            assert appliance.chat(asked, seed=1).text == f"The main colour is {colour}."


def test_http_and_the_command_line_take_the_same_files(bundles, tmp_path):
    (notes := tmp_path / "notes.txt").write_bytes(FRENCH.encode("cp1252"))
    picture(40, 30).save(
        scan := tmp_path / "scan.pdf", save_all=True, append_images=[picture(9, 9)]
    )
    appliance = saying(bundles(), "Ok")
    with running(appliance) as address, plain_client(address) as client:
        for path, prefix in ((notes, ""), (scan, "data:application/pdf;base64,")):
            data = prefix + base64.b64encode(path.read_bytes()).decode()
            body = {"messages": with_file({"file_data": data, "filename": path.name})}
            usage = client.post("/v1/chat/completions", json=body).json()["usage"]
            due = appliance.count_tokens(with_file(path))
            assert usage["prompt_tokens"] == due
            flags = ["--file", path, "-p", "What?", "--context", 20, "--local"]
            assert f"has {due} tokens" in in_process("chat", bundles(), *flags, expect=1).stderr
        for file in ({"file_id": "a"}, str(notes), {"file_data": notes.as_uri()}):
            body = {"messages": with_file(file)}
            assert client.post("/v1/chat/completions", json=body).status_code == 400
