import pytest

from gemkiln import RequestError
from gemkiln.bundle.vocabulary import Vocabulary
from gemkiln.chat.prompt.template import ChatTemplate
from gemkiln.chat.request.history import Turn
from gemkiln.chat.request.messages import read_turns
from gemkiln.families.gemma.format import GemmaFormat
from gemkiln.media.attachments import GivenFile

CALL = {"id": "c1", "function": {"name": "f", "arguments": "{}"}}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def test_images_go_before_the_last_user_text_and_the_messages_are_left_alone():
    last = user({"type": "text", "text": "a"}, {"type": "text", "text": "b"})
    messages = [{"role": "user", "content": "Hi"}, last, {"role": "assistant", "content": None}]
    assert read_turns(messages, ["x.png", b"y"]) == [
        Turn("user", "Hi"),
        Turn("user", ["a", GivenFile("x.png"), GivenFile(b"y"), "b"]),
        Turn("assistant", ""),
    ]
    assert len(last["content"]) == 2


def test_one_image_needs_no_list():
    assert read_turns("Hi", "x.png") == [Turn("user", [GivenFile("x.png"), "Hi"])]


@pytest.mark.parametrize(
    "url",
    [
        "data:image/png;base64,+/+/AQ==",
        "data:image/png;base64,+/+/AQ",
        "data:image/png;base64,-_-_AQ",
        "data:image/png;base64,%2B%2F%2B%2FAQ%3D%3D",
        " DATA:image/png;charset=utf-8;BASE64,+/+/\r\nAQ=\n",
    ],
)
def test_data_urls_are_decoded_however_they_are_spelled(url):
    parts = [{"type": "image_url", "image_url": value} for value in (url, {"url": url})]
    assert read_turns([user(*parts)], None) == [Turn("user", [GivenFile(b"\xfb\xff\xbf\x01")] * 2)]


@pytest.mark.parametrize(
    "prompt, message",
    [
        ([], "at least one message"),
        (None, "must be a string"),
        (["Hi"], "Message 1 must be a dict"),
        ([{"role": "robot", "content": "Hi"}], "role 'robot'"),
        ([{"role": "user"}], "needs a 'content'"),
        ([{"role": "user", "content": "", "tool_calls": [CALL]}], "Move them to an assistant"),
        ([{"role": "assistant", "tool_calls": [{"id": "c1"}]}], "call that cannot be read"),
        ("bad \udcff byte", "not valid Unicode at character 5"),
        ([user({"type": "input_audio"})], "part that cannot be read"),
        ([user({"type": "image", "image": 3})], "int for a picture"),
        ([user({"type": "image_url", "image_url": "http://127.0.0.1/a.png"})], "fetches nothing"),
        ([user({"type": "image_url", "image_url": "data:image/png;base64,?"})], "broken base64"),
        ([{"role": "system", "content": [{"type": "image", "image": b""}]}], "Move it to a user"),
    ],
)
def test_a_bad_message_is_named_with_its_cause(prompt, message):
    with pytest.raises(RequestError, match=message):
        read_turns(prompt, None)


@pytest.mark.parametrize(
    "source", ["{{ raise_exception('no') }}", "{{ messages.__class__.__mro__ }}"]
)
def test_a_template_that_refuses_or_leaves_its_sandbox_fails_the_request(bundles, source):
    template = ChatTemplate(source, {}, GemmaFormat(Vocabulary(bundles() / "tokenizer.json")))
    with pytest.raises(RequestError, match="template refused"):
        template.encode([Turn("user", "Hi")], thinking=False)
