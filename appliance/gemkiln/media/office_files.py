"""The text of a Word document or an Excel workbook."""

import csv
import datetime
import io
import zipfile
from collections.abc import Iterator
from contextlib import closing
from typing import Any, BinaryIO

from gemkiln.media.sources import UnusableError
from gemkiln.media.work import Work

ZIP, ZIP_ENTRY, OLD_OFFICE = b"PK\3\4", b"PK\1\2", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
# Of XML. A workbook's text is about an eighth of that, which is still more than any context holds.
MOST_EXPANDED_BYTES = 16_000_000
MOST_PARTS = 5000
# Measured on the densest XML. openpyxl makes an object of each style, and of each cell in a row.
MEMORY_PER_BYTE, MEMORY_PER_ELEMENT = 50, 850
# Empty ones included, since a single cell can stand a million rows down.
MOST_CELLS = 4_000_000

WORD_SIGNS = {"tab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-", "numPr": "- "}
# Tab stops, what tracked changes removed, and the copy of a text box for older readers.
WORD_LEFT_OUT = ("tabs", "del", "moveFrom", "pPrChange", "Fallback")
WORD_SIDE_PARTS = ("header", "footer", "footnotes", "endnotes")


def is_office(head: bytes) -> bool:
    return head.startswith((ZIP, OLD_OFFICE))


def office_memory(file: BinaryIO) -> int:
    """The bytes that reading it takes."""
    memory = 0
    with _archive(file) as archive:
        is_word = _is_word(archive)
        for _, markup in _markup(archive):
            elements = 0 if is_word else markup.count(b"<") - markup.count(b"</")
            memory += max(MEMORY_PER_BYTE * len(markup), MEMORY_PER_ELEMENT * elements)
    return memory


def office_text(file: BinaryIO, most_characters: int, work: Work) -> str:
    with _archive(file) as archive, zipfile.ZipFile(markup := io.BytesIO(), "w") as copy:
        is_word = _is_word(archive)
        for name, content in _markup(archive):
            copy.writestr(name, content)
    text = io.StringIO()
    for piece in _document_lines(markup) if is_word else _workbook_lines(markup):
        work.pause()
        text.write(piece)
        if text.tell() > most_characters:
            raise _too_long(f"{most_characters:,} characters")
    if not (whole := text.getvalue().strip("\n")).strip():
        raise UnusableError("it holds no text. If it holds pictures, save it as a PDF")
    return whole


def _archive(file: BinaryIO) -> zipfile.ZipFile:
    """Checked from the zip's directory, before anything is expanded."""
    if file.read(len(OLD_OFFICE)) == OLD_OFFICE:
        raise UnusableError(
            "it is in an older Office format, or locked with a password. "
            "Save it as .docx or .xlsx without one"
        )
    # Counted first, since opening makes an object of each entry in the directory.
    if sum(part.count(ZIP_ENTRY) for part in iter(lambda: file.read(1 << 20), b"")) > MOST_PARTS:
        raise _too_long(f"{MOST_PARTS:,} parts")
    archive = zipfile.ZipFile(file)
    if not any(name.startswith(("word/", "xl/workbook.xml")) for name in archive.namelist()):
        raise UnusableError(
            "it is a zip archive, and neither .docx nor .xlsx. Unpack it, or save it as a PDF"
        )
    if sum(map(_markup_bytes, archive.infolist())) > MOST_EXPANDED_BYTES:
        raise _too_long(f"{MOST_EXPANDED_BYTES:,} bytes when it is expanded")
    return archive


def _is_word(archive: zipfile.ZipFile) -> bool:
    return any(name.startswith("word/") for name in archive.namelist())


def _markup_bytes(part: zipfile.ZipInfo) -> int:
    return part.file_size if part.filename.endswith((".xml", ".rels")) else 0


def _markup(archive: zipfile.ZipFile) -> Iterator[tuple[str, bytes]]:
    """Each part, with pictures emptied. None is expanded beyond the size that it declares."""
    for part in map(archive.getinfo, dict.fromkeys(archive.namelist())):
        if part.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("Office does not compress so")
        with archive.open(part) as content:
            yield part.filename, content.read(_markup_bytes(part))


def _document_lines(markup: BinaryIO) -> Iterator[str]:
    import docx
    from docx.oxml import parse_xml

    document = docx.Document(markup)
    yield from map(_word_text, document.element.body)
    related = {
        link.target_part: link.reltype.rpartition("/")[2]
        for link in document.part.rels.values()
        if link.reltype.endswith(WORD_SIDE_PARTS) and not link.is_external
    }
    for part, kind in related.items():
        if text := _word_text(parse_xml(part.blob)).strip():
            yield f"\n{kind.title()}: {text}\n"


def _word_text(element: Any) -> str:
    """python-docx's own `text` leaves out tracked insertions, form fields and text boxes."""
    tag = str(element.tag).rpartition("}")[2]
    if tag == "t":
        return element.text or ""
    if tag in WORD_SIGNS or tag in WORD_LEFT_OUT:
        return WORD_SIGNS.get(tag, "")
    text = "".join(_word_text(child) for child in element)
    if tag == "tc":
        return text.strip().replace("\n", " ").replace("\t", " ") + "\t"
    return text.removesuffix("\t") + "\n" if tag in ("p", "tr") else text


def _workbook_lines(markup: BinaryIO) -> Iterator[str]:
    """Each sheet as CSV. A formula shows its saved value, or itself if none was saved."""
    import openpyxl

    def book(*, values: bool) -> Any:
        return closing(openpyxl.load_workbook(markup, True, data_only=values, keep_links=False))

    cells = 0
    with book(values=True) as saved, book(values=False) as typed:
        for sheet, formulas in zip(saved.worksheets, typed.worksheets, strict=True):
            yield f"\nSheet: {sheet.title}{'' if sheet.sheet_state == 'visible' else ' (hidden)'}\n"
            sheet.reset_dimensions()  # some writers declare a wrong size
            formulas.reset_dimensions()
            for row, entered in zip(sheet.rows, formulas.values, strict=True):
                if (cells := cells + len(row) + 1) > MOST_CELLS:
                    raise _too_long(f"{MOST_CELLS:,} cells")
                yield from _csv_fields([*map(_cell_text, row, entered)])
                yield ""  # a chance to pause, even among empty rows


def _csv_fields(texts: list[str]) -> Iterator[str]:
    """One at a time, since a row can repeat one long shared string thousands of times."""
    while texts and not texts[-1]:
        texts.pop()
    for column, text in enumerate(texts, 1):
        if text:
            csv.writer(field := io.StringIO()).writerow([text])
            yield field.getvalue().removesuffix("\r\n")
        yield "," if column < len(texts) else "\n"


def _cell_text(cell: Any, entered: Any) -> str:
    value = cell.value
    if value is None:  # a formula whose result is the empty text has a type of its own
        return entered if isinstance(entered, str) and cell.data_type == "n" else ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if cell.number_format.endswith("%"):
            return f"{100 * value:.15g}%"
        # Excel keeps 15 digits. A format of zeros pads postcodes and account numbers.
        width = 0 if cell.number_format.strip("0") else min(len(cell.number_format), 32)
        return (f"{value:.15g}" if isinstance(value, float) else str(value)).zfill(width)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)


def _too_long(limit: str) -> UnusableError:
    return UnusableError(f"it has more than {limit}. Save the part that matters by itself")
