"""A program that draws the pages of one PDF for pdf_pages.py. It imports nothing of gemkiln.

It reads the file's length and bytes, and answers with a line of JSON. Then, for each line with a
page's index and scale, it answers with a line of JSON and the page's pixels.
"""

import json
import sys

import pypdfium2


def answer(value: object, pixels: memoryview | bytes = b"") -> None:
    # PYTHONUNBUFFERED would make sys.stdout drop the rest of a write that a signal interrupts.
    with open(sys.stdout.fileno(), "wb", closefd=False) as output:
        output.write(json.dumps(value).encode() + b"\n")
        output.write(pixels)


def main() -> None:
    given = sys.stdin.buffer
    try:
        document = pypdfium2.PdfDocument(given.read(int(given.readline())))
    except pypdfium2.PdfiumError as error:
        return answer({"locked": error.err_code == pypdfium2.raw.FPDF_ERR_PASSWORD})
    document.init_forms()  # or what was typed into a form stays invisible
    pages = range(min(len(document), int(sys.argv[1]) + 1))
    answer({"sizes": [document.get_page_size(index) for index in pages]})
    for index, scale in map(json.loads, given):
        page = document[index]
        bitmap = page.render(scale)
        shape = bitmap.width, bitmap.height, bitmap.mode, bitmap.stride
        answer(shape, memoryview(bitmap.buffer))
        bitmap.close()
        page.close()
    return None


if __name__ == "__main__":
    main()
