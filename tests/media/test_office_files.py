import datetime
import io
import struct
import tracemalloc
import zipfile

import docx
import openpyxl
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls

from gemkiln import RequestError
from gemkiln.media.text_files import Text, read_text


def saved(document):
    document.save(file := io.BytesIO())
    return file.getvalue()


def zipped(parts):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return file.getvalue()


def test_a_document_gives_its_text_tables_and_changes_in_order():
    document = docx.Document()
    document.sections[0].footer.paragraphs[0].text = "Draft"
    document.add_heading("Café\tprices")
    for cell, text in zip(
        document.add_table(1, 3).rows[0].cells, ["Tea", "", "£2\nhot"], strict=True
    ):
        cell.text = text
    document.element.body.append(
        parse_xml(
            f"<w:sdt {nsdecls('w')}><w:sdtContent><w:p><w:pPr><w:numPr/><w:tabs><w:tab/></w:tabs>"
            "</w:pPr><w:del><w:r><w:delText>old</w:delText></w:r></w:del>"
            "<w:ins><w:r><w:t>new</w:t></w:r></w:ins></w:p></w:sdtContent></w:sdt>"
        )
    )
    due = "Café\tprices\nTea\t\t£2 hot\n- new\n\nFooter: Draft"
    assert read_text(saved(document), "it") == Text(due)


def test_a_workbook_gives_each_sheet_as_csv_with_values_as_they_are_shown():
    book = openpyxl.Workbook()
    sheet = book.active
    sheet.append(["Smith, J", datetime.date(2024, 3, 1), 0.1 + 0.2, None, True, "=C1*2"])
    sheet["B9"], sheet["C9"] = 0.075, 501
    sheet["B9"].number_format, sheet["C9"].number_format = "0.0%", "00000"
    book.create_sheet("Αθήνα").append(['a "b"'])
    assert read_text(saved(book), "it").content == (
        'Sheet: Sheet\n"Smith, J",2024-03-01,0.3,,TRUE,=C1*2\n,7.5%,00501\n\n'
        'Sheet: Αθήνα\n"a ""b"""'
    )


def test_a_formula_shows_its_saved_value_and_a_wrong_size_loses_no_cell():
    book = openpyxl.Workbook()
    book.active.append([2, "=A1*2"])
    with zipfile.ZipFile(io.BytesIO(saved(book))) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    name = "xl/worksheets/sheet1.xml"
    parts[name] = parts[name].replace(b"</f>", b"</f><v>4</v>").replace(b"A1:B1", b"A1")
    assert read_text(zipped(parts), "it").content == "Sheet: Sheet\n2,4"


def test_an_archive_is_not_expanded_beyond_the_limit_or_beyond_what_it_declares():
    honest = zipped({"word/document.xml": bytes(40_000_000)})
    lying = honest.replace(struct.pack("<I", 40_000_000), struct.pack("<I", 400))
    tracemalloc.start()
    for content, cause in ((honest, "16,000,000 bytes when it is expanded"), (lying, "damaged")):
        with pytest.raises(RequestError, match=cause):
            read_text(content, "it")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000_000


def test_a_shared_string_cannot_multiply_without_bound():
    book = openpyxl.Workbook()
    book.active.append(["a" * 30_000] * 200)
    with pytest.raises(RequestError, match="more than 4,000,000 characters"):
        read_text(saved(book), "it")


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(99), "older Office format, or locked"),
        (zipped({"ppt/presentation.xml": "<a/>"}), "neither .docx nor .xlsx"),
        (saved(docx.Document())[:9000], "truncated or damaged"),
        (saved(docx.Document()), "holds no text"),
    ],
    ids=range(4),
)
def test_what_cannot_be_read_is_named(content, cause):
    with pytest.raises(RequestError, match=f"the file: .*{cause}"):
        read_text(content, "the file")
