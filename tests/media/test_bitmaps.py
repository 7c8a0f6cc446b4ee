import numpy as np
import psutil
import pytest
from PIL import ExifTags, Image, ImageOps

from gemkiln import RequestError
from gemkiln.media import bitmaps, file_contents, pdf_pages
from gemkiln.media.attachments import GivenFile
from gemkiln.media.bitmaps import Bitmap
from gemkiln.media.file_contents import Sizing, contents_of
from gemkiln.media.work import UNLIMITED
from gemkiln_export.generated.geometry import FULL_SIZE
from tests.support.preparing import pdf, saved, watch_decoding
from tests.support.small_models import picture


def measured(content, total=None):
    return contents_of(GivenFile(content), 1, Sizing(FULL_SIZE.vision, 70, total), UNLIMITED)


def views(content, total=None):
    contents = measured(content, total)
    return contents.drawn(range(len(contents.views)), UNLIMITED)


def turned(orientation):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_bands_give_the_pixels_of_one_resize_of_the_upright_picture(monkeypatch, orientation):
    monkeypatch.setattr(bitmaps, "BAND_PIXELS", 500)
    (image := picture(131, 97)).info["exif"] = turned(orientation)
    upright, box = ImageOps.exif_transpose(image), (3, 10, 90, 71)
    due = upright.crop(box).resize((48, 96), Image.Resampling.BICUBIC)
    assert Bitmap(image).size == upright.size
    assert Bitmap(image).resized(box, (48, 96)).tobytes() == due.tobytes()


def test_every_band_of_a_deep_grey_has_the_same_white(monkeypatch):
    monkeypatch.setattr(bitmaps, "BAND_PIXELS", 1)
    image = Image.fromarray(np.array([[200], [65535]], np.int32))
    assert Bitmap(image).resized((0, 0, 1, 2), (1, 2)).tobytes() == bytes([1] * 3 + [255] * 3)


def test_the_strips_of_a_turned_picture_are_those_of_the_upright_one():
    upright = picture(90, 3000)
    stored = saved(upright.transpose(Image.Transpose.ROTATE_90), exif=turned(6))
    found, due = views(stored, 700), views(upright, 700)
    assert len(due) > 1
    assert [view.image.tobytes() for view in found] == [view.image.tobytes() for view in due]


def test_a_large_jpeg_is_decoded_at_a_fraction_and_looks_the_same(monkeypatch):
    photo = saved(picture(90, 70).resize((4501, 3603)), "JPEG", exif=turned(6))
    decoding = watch_decoding(monkeypatch)
    [reduced] = views(photo)
    monkeypatch.setattr(file_contents, "EXACT_PIXELS", 10**9)
    [exact] = views(photo)
    assert decoding.sizes == [(1126, 901), (4501, 3603)]
    assert (reduced.source_size, reduced.size) == ((3603, 4501), exact.size)
    assert np.abs(np.asarray(reduced.image, int) - np.asarray(exact.image, int)).mean() < 2


def test_a_progressive_jpeg_is_charged_for_its_coefficients():
    image = Image.new("RGB", (1000, 1000))
    plain, progressive = (measured(saved(image, "JPEG", progressive=p)) for p in (False, True))
    assert progressive.memory - plain.memory == pytest.approx(6_000_000, rel=0.01)


@pytest.mark.parametrize("limit, cause", [("DRAWING_BYTES", "of memory"), ("MOST_SECONDS", "0 s")])
def test_a_pdf_that_takes_too_much_to_draw_is_ended(monkeypatch, limit, cause):
    monkeypatch.setattr(pdf_pages, limit, 0)
    with pytest.raises(RequestError, match=f"a page takes more than .*{cause} to draw"):
        views(pdf(1))
    assert not [c for c in psutil.Process().children() if "pdf_worker" in "".join(c.cmdline())]
