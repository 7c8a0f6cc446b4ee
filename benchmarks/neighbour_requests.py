"""The requests that neighbours.py sends."""

import base64
import io
import json
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random
from typing import Any

import docx
import openpyxl
import pillow_heif
from PIL import Image

Json = dict[str, Any]
WORDS = (
    "the",
    "night",
    "tram",
    "leaves",
    "at",
    "12",
    "from",
    "Zürich,",
    "<b>",
    "unless",
    "snow.\n",
)


@dataclass(frozen=True)
class Sent:
    body: bytes
    path: str = "/v1/chat/completions"
    clients: int = 1


def conversation(messages: list[Json], **fields: Any) -> Sent:
    # One token, left to right, so that the model's own memory stays out of the figures.
    brief = {"stream": True, "max_tokens": 1, "mode": "autoregressive"}
    body = {"messages": messages, **brief, **fields}
    return Sent(json.dumps(body, ensure_ascii=False).encode())


def chat(content: object, **fields: Any) -> Sent:
    return conversation([{"role": "user", "content": content}], **fields)


def posted(path: str, **fields: Any) -> Sent:
    return Sent(json.dumps(fields, ensure_ascii=False).encode(), path)


def prose(characters: int, seed: int = 0) -> str:
    return " ".join(Random(seed).choices(WORDS, k=characters // 4))[:characters]


def history(messages: int, characters: int, **fields: Any) -> Sent:
    roles = ("user", "assistant")
    turns = [{"role": roles[n % 2], "content": prose(characters, n)} for n in range(messages - 1)]
    return conversation(turns, **fields)


def files(*contents: bytes, clients: int = 1, **fields: Any) -> Sent:
    encoded = (base64.b64encode(content).decode() for content in contents)
    parts = [{"type": "file", "file": {"file_data": data, "filename": "a"}} for data in encoded]
    return replace(chat(parts, **fields), clients=clients)


def picture(form: str, megapixels: float, mode: str = "RGB", **options: Any) -> bytes:
    pillow_heif.register_heif_opener()
    side = int(1000 * megapixels**0.5)
    Image.new(mode, (side, side), "#36c8").save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def noise(megapixels: float) -> bytes:
    side = int(1000 * megapixels**0.5)
    image = Image.frombytes("RGB", (side, side), Random(0).randbytes(3 * side * side))
    image.save(file := io.BytesIO(), "BMP")
    return file.getvalue()


def pdf(pages: int) -> bytes:
    page, file = Image.new("RGB", (210, 297), "teal"), io.BytesIO()
    page.save(file, "PDF", save_all=True, append_images=[page] * (pages - 1))
    return file.getvalue()


def workbook(rows: int) -> bytes:
    (book := openpyxl.Workbook()).worksheets[0].title = "Sales"
    for row in range(rows):
        book.worksheets[0].append([row, f"item {row % 99}", row / 7, "sold"])
    book.save(file := io.BytesIO())
    return file.getvalue()


def dense_document(size: int) -> bytes:
    """XML of the most nodes that so many bytes can hold."""
    docx.Document().save(plain := io.BytesIO())
    with (
        zipfile.ZipFile(plain) as source,
        zipfile.ZipFile(dense := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as target,
    ):
        body = b"<w:body><w:p><w:t>a</w:t></w:p>" + b"<a/> " * (size // 5)
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"<w:body>", body))
    return dense.getvalue()


COSTLIEST: dict[str, Callable[[], Sent]] = {
    "3.9 million characters": lambda: chat(prose(3_900_000)),
    "2.5 million, to `/tokenize`": lambda: posted("/tokenize", prompt=prose(2_500_000)),
    "990,000 ids, to `/detokenize`": lambda: posted("/detokenize", tokens=[9259] * 990_000),
    "3.9 million of one emoji": lambda: chat("🚋" * 3_900_000),
    "10,000 messages, truncated": lambda: history(10_000, 380, truncate=True),
    "59,000 parts of text": lambda: chat([{"type": "text", "text": "a"}] * 59_000),
    "A `content` of 990,000 zeros": lambda: chat([0] * 990_000),
    "8 clients, a 31 MB body each": lambda: files(noise(7.7), clients=8),
    "4 clients, a 25-megapixel transparent PNG each": lambda: files(
        picture("PNG", 25, "RGBA"), clients=4
    ),
    "A 250-megapixel transparent PNG": lambda: files(picture("PNG", 250, "RGBA")),
    "A 250-megapixel JPEG": lambda: files(picture("JPEG", 250)),
    "A 50-megapixel progressive JPEG": lambda: files(picture("JPEG", 50, progressive=True)),
    "A 24-megapixel WebP": lambda: files(picture("WEBP", 24, method=0)),
    "A 24-megapixel HEIC": lambda: files(picture("HEIF", 24, enc_params={"preset": "ultrafast"})),
    "A 24-megapixel AVIF": lambda: files(picture("AVIF", 24, speed=10)),
    "A 100-page PDF": lambda: files(pdf(100)),
    "Three of them, beyond the context": lambda: files(*[pdf(100)] * 3, image_tokens=1120),
    "A .docx of 7 MB of the densest XML": lambda: files(dense_document(7_000_000)),
    "64 clients, a 2-megapixel JPEG each": lambda: files(picture("JPEG", 2), clients=64),
}
SCALED: dict[str, Callable[[int], Sent]] = {
    "Text of 60,000 characters": lambda times: chat(prose(60_000 * times)),
    "200 messages": lambda times: history(200 * times, 200),
    "6 JPEGs of 2 megapixels": lambda times: files(*[picture("JPEG", 2)] * 6 * times),
    "A PNG of 4 megapixels": lambda times: files(picture("PNG", 4 * times)),
    "A PDF of 3 pages": lambda times: files(pdf(3 * times)),
    "A workbook of 500 rows": lambda times: files(workbook(500 * times)),
}
