import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageCms

from gemkiln import RequestError
from gemkiln.media.image_files import load_pictures
from tests.support.small_models import picture

TURNS = Image.Transpose
pillow_heif.register_heif_opener()
# The options that make a format exact, or as near as it comes, and the error that is left.
FORMS = {
    "PNG": ({}, 0),
    "BMP": ({}, 0),
    "TIFF": ({"compression": "tiff_lzw"}, 0),
    "GIF": ({}, 0),
    "WEBP": ({"lossless": True}, 0),
    "JPEG": ({"quality": 100, "subsampling": 0}, 3),
    "AVIF": ({"quality": 100, "subsampling": "4:4:4"}, 3),
    "HEIF": ({"quality": -1, "chroma": 444}, 3),
}


def load_image(source):
    [image] = load_pictures(source, "the picture")
    return image


def tiles():
    """Six colours, so that no turn or mirror of it is the same."""
    colours = [[(200, 30, 30), (30, 200, 30), (30, 30, 200)], [(0, 0, 0), (255,) * 3, (128,) * 3]]
    return Image.fromarray(np.array(colours, np.uint8)).resize((96, 64), Image.Resampling.NEAREST)


def assert_same(image, expected, error=0):
    assert (image.mode, image.size) == ("RGB", expected.size)
    assert np.abs(np.asarray(image, int) - np.asarray(expected, int)).max() <= error


def encoded(image, form="PNG", **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def test_paths_bytes_and_images_are_the_same_picture(tmp_path):
    image, path = picture(7, 5), tmp_path / "a wrong ending, 图.jpg"
    path.write_bytes(encoded(image))
    for source in (path, str(path), path.read_bytes(), image, encoded(image, "BMP")):
        assert load_image(source).tobytes() == image.tobytes()


@pytest.mark.parametrize(
    "orientation, stored_as",
    [
        *enumerate(
            [
                None,
                TURNS.FLIP_LEFT_RIGHT,
                TURNS.ROTATE_180,
                TURNS.FLIP_TOP_BOTTOM,
                TURNS.TRANSPOSE,
                TURNS.ROTATE_90,
                TURNS.TRANSVERSE,
                TURNS.ROTATE_270,
            ],
            1,
        )
    ],
)
@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_a_photo_comes_out_upright(orientation, stored_as, form):
    upright, exif, (options, error) = tiles(), Image.Exif(), FORMS[form]
    exif[ExifTags.Base.Orientation] = orientation
    stored = upright if stored_as is None else upright.transpose(stored_as)
    assert_same(load_image(encoded(stored, form, exif=exif.tobytes(), **options)), upright, error)


@pytest.mark.parametrize("form", FORMS)
def test_every_format_gives_what_a_clean_png_does_and_a_cut_one_is_refused(form):
    options, error = FORMS[form]
    assert_same(load_image(encoded(tiles(), form, **options)), tiles(), error)
    whole = encoded(picture(96, 64), form, **options)
    for length in (len(whole) * 2 // 3, 100):
        with pytest.raises(RequestError, match="truncated or damaged"):
            load_image(whole[:length])


@pytest.mark.parametrize(
    "mode, form",
    [
        ("CMYK", "JPEG"),
        ("CMYK", "TIFF"),
        ("P", "PNG"),
        ("P", "BMP"),
        ("RGBA", "PNG"),
    ],
)
def test_every_colour_mode_gives_the_same_colours(mode, form):
    options, error = FORMS[form]
    stored = tiles().quantize() if mode == "P" else tiles().convert(mode)
    assert_same(load_image(encoded(stored, form, **options)), tiles(), error)


@pytest.mark.parametrize(
    "mode, form",
    [("LA", "PNG"), ("P", "PNG"), *(("RGBA", f) for f in FORMS if f not in ("BMP", "JPEG"))],
)
def test_black_on_transparency_is_black_on_white(mode, form):
    image, expected = Image.new("RGBA", (64, 64)), Image.new("RGB", (64, 64), "white")
    for each in (image, expected):
        each.paste("black", (0, 0, 32, 64))
    options, error = FORMS[form]
    assert_same(load_image(encoded(image.convert(mode), form, **options)), expected, error)


@pytest.mark.parametrize(
    "levels, form",
    [
        (np.array([[0, 128, 255]], np.uint8), "PNG"),
        (np.array([[0, 0x8000, 0xFFFF]], np.uint16), "PNG"),
        (np.array([[0, 0x8000, 0xFFFF]], ">u2"), "TIFF"),
        (np.array([[0, 0x8080, 0xFFFF]], np.int32), "TIFF"),
        (np.array([[0, 0.5, 1]], np.float32), "TIFF"),
    ],
)
def test_deep_greys_are_scaled(levels, form):
    loaded = load_image(encoded(Image.fromarray(levels), form))
    assert loaded.tobytes() == bytes([0] * 3 + [128] * 3 + [255] * 3)


def swapped_profile():
    """sRGB's own, with its red and blue primaries changing places, and under another name."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    return profile.replace("sRGB".encode("utf-16-be"), "Swap".encode("utf-16-be"))


@pytest.mark.parametrize("form", ["PNG", "JPEG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_a_colour_profile_is_applied_once(form):
    options, error = FORMS[form]
    stored = Image.merge("RGB", tiles().split()[::-1])
    loaded = load_image(encoded(stored, form, icc_profile=swapped_profile(), **options))
    assert_same(loaded, tiles(), error + 1)
    assert_same(load_image(loaded), loaded)


def test_a_broken_profile_or_exif_is_ignored():
    assert_same(load_image(encoded(tiles(), icc_profile=b"none", exif=b"Exif\0\0no")), tiles())


@pytest.mark.parametrize("form", ["PDF", "TIFF"])
def test_each_page_is_a_picture(form):
    first, *rest = (Image.new("RGB", (210, 297), colour) for colour in ("red", "lime", "blue"))
    pages = list(load_pictures(encoded(first, form, save_all=True, append_images=rest), "it"))
    assert [np.argmax(page.getpixel((100, 100))) for page in pages] == [0, 1, 2]
    assert pages[0].width / pages[0].height == pytest.approx(210 / 297, abs=0.01)
    assert form == "TIFF" or pages[0].width * pages[0].height > 1120 * 48**2


def blank_png(width, height):
    """A header alone, since the size is refused before any pixel is read."""
    small = encoded(Image.new("1", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + small[24:29]
    return small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]


def test_a_200_megapixel_photo_is_within_the_limit():
    assert load_image(encoded(Image.new("1", (16320, 12240), 1))).getpixel((9, 9)) == (255,) * 3


def pdf(pages):
    return encoded(tiles(), "PDF", save_all=True, append_images=[tiles()] * (pages - 1))


BAD_FILES = {
    "is empty": b"",
    "not an image": b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n",
    "truncated": encoded(picture(90, 90))[:900],
    "PDF is cut short": pdf(2)[:600],
    "more than 100 pages": pdf(101),
    "more than 250 megapixels": blank_png(20_000, 13_000),
    "250 megapixels": blank_png(90_000, 90_000),
    "audio": b"RIFF\0\0\0\0WAVEfmt " + bytes(99),
    "video": b"\0\0\0\x18ftypmp42" + bytes(99),
    "No such file": None,
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_with_its_cause(tmp_path, cause):
    if BAD_FILES[cause] is not None:
        (tmp_path / "scan.png").write_bytes(BAD_FILES[cause])
    with pytest.raises(RequestError, match=rf"Cannot read scan\.png: .*{cause}"):
        list(load_pictures(tmp_path / "scan.png", "scan.png"))
