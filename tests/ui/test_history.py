"""Stored conversations, through the page's routes and without a browser."""

import base64
import html
import io
import json
import lzma
import re
import sqlite3
from contextlib import closing, contextmanager, suppress
from operator import itemgetter
from pathlib import Path

import pytest

from gemkiln_ui.history.database import FILE_NAME, SCHEMA_VERSION, Database
from gemkiln_ui.history.records import Message
from gemkiln_ui.history.store import ConversationStore
from gemkiln_ui.history.writers import Writers
from gemkiln_ui.rendering.markdown import markdown
from tests.support.scripted import saying
from tests.support.serving import plain_client, running
from tests.support.small_models import picture

picture(30, 20).save(file := io.BytesIO(), "PNG")
PHOTO = file.getvalue()


@contextmanager
def page_client(bundle):
    with running(saying(bundle, "**Ok**"), with_page=True) as at, plain_client(f"{at}/page") as web:
        yield web


@pytest.fixture
def client(bundles, own_home, monkeypatch):
    monkeypatch.setattr("gemkiln_ui.chat.playback.STEP_SECONDS", 0.001)
    with page_client(bundles()) as web:
        yield web


def send(client, text, photo=False, **fields):
    if photo:
        fields["files"] = [client.post("files?name=a.png", content=PHOTO).json()]
    response = client.post("send", json={"text": text, **fields})
    conversation = json.loads(response.text.splitlines()[0])["conversation"]
    return client.get("view", params={"conversation": conversation}).json()


def found(client, search):
    return client.get("conversations", params={"search": search}).json()["html"].count("<li")


def test_exports_hold_the_words_and_the_pictures(client):
    view = send(client, "# 1. <b> *a* $b$ [c](d)", photo=True, settings={"system": "Be brief."})
    client.post(f"messages/{view['leaf']}/retry", json={})
    route = f"conversations/{view['conversation']}/export"
    whole = client.get(f"{route}/json").json()
    assert (whole["version"], [m["parent"] for m in whole["messages"]]) == (1, [None, 1, 1])
    assert [*map(base64.b64decode, whole["files"].values())] == [PHOTO]
    text = client.get(f"{route}/md").text
    assert text.count("**Ok**") == text.count("![a.png](data:image/jpeg;base64,") == 1
    assert "<p># 1. &lt;b&gt; *a* $b$ [c](d)</p>" in markdown(text)


def test_a_text_keeps_the_encoding_that_was_named_for_it(client):
    greek = client.post("files?name=a.csv", content="καφές;3".encode("cp1253")).json()
    view = send(client, "Sum", files=[greek | {"encoding": "cp1251"}])
    wrong = "καφές;3".encode("cp1253").decode("cp1251")
    address = re.search(r'data-address="page/(.*?)"', view["messages"][0]["html"])[1]
    assert client.get(html.unescape(address)).text == wrong
    assert wrong in client.get(f"conversations/{view['conversation']}/export/md").text


def test_the_end_of_another_server_frees_its_reply_and_is_news_to_tabs(tmp_path):
    with closing(Database(tmp_path)) as database, closing(ConversationStore(database)) as store:
        with closing(Writers(database)) as other:
            reply = Message(role="assistant", state="running", writer=other.own)
            store.add([Message(role="user", text="Hi"), reply], {})
            assert store.written_elsewhere(reply.conversation) == reply.id
            before = store.revision()
        assert store.written_elsewhere(reply.conversation) is None and store.revision() != before


def test_a_search_is_text_and_not_a_pattern(client):
    for text in ("100% sure", "it's a_b", "猫が好き"):
        send(client, text)
    counts = {"": 3, "%": 1, "_": 1, "'": 1, "が好": 1, "SURE ok": 1, "' OR 1 --": 0, "(": 0}
    assert {search: found(client, search) for search in counts} == counts


def test_deleting_leaves_no_trace_on_disk_but_a_shared_file_stays(client, own_home):
    def on_disk():
        return b"".join(path.read_bytes() for path in own_home.glob(f"{FILE_NAME}*"))

    secret, other = (send(client, text, photo=True) for text in ("a secret word", "other"))
    assert b"a secret word" in on_disk()
    client.post(f"conversations/{secret['conversation']}/delete")
    assert b"a secret word" not in on_disk() and PHOTO[50:90] in on_disk()
    late = client.post("send", json={"text": "Hi", "conversation": secret["conversation"]})
    assert (late.status_code, "has been deleted" in late.text) == (404, True)
    client.post(f"conversations/{other['conversation']}/delete")
    assert PHOTO[50:90] not in on_disk()


def test_a_refused_request_stores_nothing_and_names_no_file(client, tmp_path):
    picture(9, 9).save(private := tmp_path / "private.png")
    for body in (
        {"text": " "},
        {"text": "a", "settings": {"top_p": "7"}},
        {"text": "a", "settings": {"tools": "["}},
        {"text": "a", "files": [{"digest": str(private), "name": str(private)}]},
        {"text": "\ud83d"},
        {"text": ["a"]},
    ):
        headers = {"Content-Type": "application/json"}
        response = client.post("send", content=json.dumps(body), headers=headers)
        assert response.status_code in (400, 404) and response.json()["detail"].endswith(".")
    assert found(client, "") == 0
    for route in ("static/../site.py", "static/%2e%2e/site.py", f"static/{private}", "files/a/0"):
        assert client.get(route).status_code in (400, 404)
    script = client.post("files?name=a.html", content=b"<script>f()</script>").json()
    served = client.get(f"files/{script['digest']}/0?name=a.html&image_tokens=70")
    assert served.headers["content-type"].startswith("text/plain")


@pytest.mark.parametrize("fault", ["version 99", "not a database"])
def test_a_newer_or_broken_file_is_left_alone_and_the_page_says_so(bundles, own_home, fault):
    path = own_home / FILE_NAME
    path.write_bytes(b"" if fault == "version 99" else b"something else " * 99)
    if fault == "version 99":
        with closing(sqlite3.connect(path)) as newer:
            newer.execute("PRAGMA user_version = 99")
    before = path.read_bytes()
    with page_client(bundles()) as client:
        banner = send(client, "Hi")["banner"]
    assert "not being saved" in banner and fault in banner
    assert path.read_bytes() == before


@pytest.mark.parametrize("version", range(1, SCHEMA_VERSION + 1))
def test_every_released_version_opens_whole(tmp_path, version):
    stored = Path(__file__).with_name(f"conversations-{version}.sqlite.xz").read_bytes()
    (tmp_path / FILE_NAME).write_bytes(lzma.decompress(stored))
    with closing(Database(tmp_path)) as database:
        store = ConversationStore(database)
        [listed] = store.listings("colour", 9)
        conversation = store.conversation(listed.id)
        asked, answer = store.messages(conversation.thread(conversation.leaf))
        assert (conversation.settings["seed"], len(conversation.children(asked.id))) == ("7", 2)
        assert (answer.text, answer.stats["steps"]) == ("The main colour is red.", 2)
        assert store.uploads.content(asked.files[0].digest, "").startswith(b"\x89PNG")
        assert " red" in store.steps.at(answer.id, 1).pieces
        assert (answer.tokens, answer.seconds) == itemgetter("returned_tokens", "seconds")(
            answer.stats
        )
        assert conversation.last_shown_leaf(asked.id) == answer.id
        assert not database.fault


def test_a_conversation_is_read_anew_only_after_a_write_by_any_server(tmp_path):
    with closing(Database(tmp_path)) as one, closing(Database(tmp_path)) as other:
        store, elsewhere = ConversationStore(one), ConversationStore(other)
        first, second = (store.add([Message(role="user", text=t)], {}).conversation for t in "ab")
        assert store.conversation(first) is store.conversation(first)
        assert [store.conversation(each).title for each in (second, first)] == ["b", "a"]
        for writer, title in ((store, "mine"), (elsewhere, "theirs")):
            writer.rename(first, title)
            assert store.conversation(first).title == title
        with suppress(KeyError), one.writing():
            store.rename(first, "undone")
            seen_within = store.conversation(first).title
            raise KeyError
        assert (seen_within, store.conversation(first).title) == ("undone", "theirs")
        store.close()
        elsewhere.close()
