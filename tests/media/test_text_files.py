import pytest

from gemkiln import RequestError
from gemkiln.cli.inputs import json_file
from gemkiln.media.text_files import Text, read_text
from tests.support.tools import in_process

FRENCH = "Le café était très chaud, et la crème brûlée coûtait 5 €.\nÀ bientôt !"
STATEMENT = "Date,Description,Amount\n" + "".join(
    f"{n % 28 + 1:02}/03/2024,Card payment {n},£{7 * n}.{n % 100:02}\n" for n in range(300)
)
GREEK = "name,city\nΓιώργος Παπαδόπουλος,Αθήνα\nΜαρία Νικολάου,Θεσσαλονίκη\n"  # noqa: RUF001
TURKISH = "name,city\nAyşe Yılmaz,İstanbul\nMehmet Öztürk,İzmir\nÇağla Şahin,Muğla\n"  # noqa: RUF001


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "text, encoding",
    [
        *((FRENCH, e) for e in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")),
        (STATEMENT, "cp1252"),
        (GREEK, "cp1253"),
        (TURKISH, "cp1254"),
        ("Привет, как дела? Это обычный текст.", "cp1251"),
        ("これは日本語のテキストです。", "shift_jis"),
        ("这是一个普通的中文文本文件。", "gb18030"),
        ("BMW and GIF89a are words.", "ascii"),
        ("\x1b[31mred\x1b[0m \x1b[1mbold\x1b[0m", "ascii"),
        ("ID3 tags name a song.", "ascii"),
        ("x ~{ab~} y +AGE-", "ascii"),
        ("", "ascii"),
    ],
    ids=lambda value: value[:9],
)
def test_a_text_is_read_in_its_own_encoding(text, encoding, line_end):
    read = read_text(text.replace("\n", line_end).encode(encoding), "it")
    assert read.content == text
    assert read.guessed == (not encoding.startswith(("utf", "ascii")))
    if read.guessed:  # several code pages may spell a text alike
        assert text.encode(read.encoding) == text.encode(encoding)


def test_one_accent_at_the_end_of_a_long_file_is_seen():
    text = "a line\n" * 50_000 + "café"
    assert read_text(text.encode(), "it") == Text(text, "utf-8")


def test_a_named_encoding_is_obeyed_or_the_byte_that_breaks_it_is_named():
    content = "Привет".encode() + b"\xe9 a"
    with pytest.raises(RequestError, match=r"the log: byte 13 is not utf-8.*utf-8:replace") as e:
        read_text(content, "the log", "UTF8")
    assert e.value.param == "encoding"
    assert read_text(content, "the log", "utf-8:replace") == Text("Привет\ufffd a", "utf-8")
    assert read_text(b"\xef\xbb\xbfa", "it", "utf-8").content == "a"


@pytest.mark.parametrize("name", ["greek-ish", "base64", "punycode", "a\0", 5])
def test_an_unknown_encoding_is_refused(name):
    with pytest.raises(RequestError, match="There is no encoding"):
        read_text(b"a", "it", name)


def test_the_command_line_tells_a_guess_and_takes_another_encoding(bundles, tmp_path):
    (path := tmp_path / "a.csv").write_bytes(GREEK.encode("cp1253"))
    command = ["chat", bundles(), "--file", path, "-p", "?", "--context", 20, "--local"]
    assert "as cp1253, by a guess" in in_process(*command, expect=1).stderr
    assert "guess" not in in_process(*command, "--encoding", "cp1253", expect=1).stderr
    assert "is not utf-8" in in_process(*command, "--encoding", "utf-8", expect=1).stderr


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-16", "cp1253"])
def test_a_json_file_in_unicode_is_not_read_in_the_encoding_of_other_files(tmp_path, saved_as):
    (path := tmp_path / "schema.json").write_bytes('{"const": "Αθήνα"}'.encode(saved_as))
    assert json_file(path, "cp1253") == {"const": "Αθήνα"}
