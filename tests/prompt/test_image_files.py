import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from gemkiln import RequestError
from gemkiln.prompt.image_files import load_image
from tests.support.small_models import picture

TURNS = Image.Transpose


def encoded(image, form="PNG", **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def test_paths_bytes_and_images_are_the_same_picture(tmp_path):
    image, path = picture(7, 5), tmp_path / "a wrong ending, 图.jpg"
    path.write_bytes(encoded(image))
    for source in (path, str(path), path.read_bytes(), image, encoded(image, "BMP")):
        assert load_image(source, 1).tobytes() == image.tobytes()


@pytest.mark.parametrize(
    "orientation, stored_as",
    enumerate(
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
    ),
)
def test_a_photo_comes_out_upright(orientation, stored_as):
    upright, exif = picture(7, 5), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = upright if stored_as is None else upright.transpose(stored_as)
    np.testing.assert_array_equal(load_image(encoded(stored, exif=exif), 1), upright)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_black_on_transparency_is_black_on_white(mode):
    image = Image.new("RGBA", (2, 1))
    image.putpixel((0, 0), (0, 0, 0, 255))
    assert load_image(encoded(image.convert(mode)), 1).tobytes() == b"\0\0\0\xff\xff\xff"


def test_sixteen_bit_grey_is_scaled():
    image = Image.fromarray(np.array([[0x8000]], np.uint16))
    assert load_image(encoded(image), 1).tobytes() == b"\x80\x80\x80"


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"", "empty or not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "empty or not an image"),
        (encoded(picture(90, 90))[:900], "truncated"),
        (encoded(Image.new("1", (20_000, 10_000))), "more than 178,956,970 pixels"),
        (None, "No such file"),
    ],
    ids=["empty", "postscript", "truncated", "huge", "missing"],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "scan.png").write_bytes(content)
    with pytest.raises(RequestError, match=rf"scan\.png.*{cause}"):
        load_image(tmp_path / "scan.png", 1)
