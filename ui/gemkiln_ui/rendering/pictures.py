"""Pictures as a browser takes them."""

import base64
import io
from urllib.parse import urlencode

from PIL import Image

from gemkiln_ui.history.records import StoredFile

THUMBNAIL = (480, 480)


def address(file: StoredFile, index: int) -> str:
    how = file.model_dump(
        include={"name", "image_tokens", "strip_tokens", "encoding"}, exclude_none=True
    )
    return f"page/files/{file.digest}/{index}?{urlencode(how)}"


def encoded(image: Image.Image, form: str) -> bytes:
    image.save(file := io.BytesIO(), form, compress_level=1, quality=90)
    return file.getvalue()


def thumbnail(image: Image.Image) -> Image.Image:
    image.thumbnail(THUMBNAIL)
    return image


def inline_thumbnail(image: Image.Image) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(encoded(thumbnail(image), 'JPEG')).decode()}"
