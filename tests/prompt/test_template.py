"""Prompts against transformers' tokenizer, with our small files and with the published ones."""

import pytest
from transformers import AutoTokenizer

from gemkiln.prompt.messages import read_turns
from gemkiln.prompt.template import ChatTemplate
from gemkiln.prompt.vocabulary import Vocabulary
from tests.support.tools import copy_published_files

AWKWARD = "  a < b <tag> {{ 7*7 }} {% x %}\r\n\t答案是🦉 \U000f0000 \x00  e\u0301 <0x41> "


@pytest.fixture(scope="module", params=["small", "published"])
def files(request, checkpoints, tmp_path_factory):
    small = request.param == "small"
    folder = checkpoints() if small else copy_published_files(tmp_path_factory.mktemp("published"))
    vocabulary = Vocabulary(folder / "tokenizer.json")
    source = (folder / "chat_template.jinja").read_text()
    template = ChatTemplate(source, {"bos_token": "<bos>"}, vocabulary)
    return template, vocabulary, AutoTokenizer.from_pretrained(folder)


def said(role, *texts):
    return {"role": role, "content": [{"type": "text", "text": text} for text in texts]}


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize(
    "messages",
    [
        [{"role": "user", "content": AWKWARD}],
        [{"role": "user", "content": ""}],
        [{"role": "system", "content": " Be brief. "}, said("user", "one ", " two")],
        [
            said("developer", "a", "b"),
            said("user", "Hi"),
            said("assistant", AWKWARD),
            said("user", "?"),
        ],
        [
            {
                "role": "user",
                "content": [{"type": "image", "image": b""}, {"type": "text", "text": "?"}],
            }
        ],
    ],
)
def test_prompts_tokenise_as_in_transformers(files, messages, thinking):
    template, _, tokenizer = files
    expected = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, enable_thinking=thinking
    )
    assert template.encode(read_turns(messages, None), thinking=thinking) == expected["input_ids"]


@pytest.mark.parametrize("role", ["user", "assistant"])
def test_spelled_out_markers_stay_text(files, role):
    template, vocabulary, _ = files
    spelled = "".join(vocabulary.markers)

    def encode(*texts):
        ids = template.encode(read_turns([said(role, *texts)], None), thinking=False)
        return [i for i in ids if i in vocabulary.markers.values()], ids

    markers, ids = encode(spelled, "<tu", "rn|>")
    assert markers == encode("plain")[0]
    assert f"{spelled}<turn|>".encode() in b"".join(map(vocabulary.token_bytes, ids))


def test_token_bytes_add_up_to_the_text(files):
    _, vocabulary, _ = files
    assert (
        b"".join(map(vocabulary.token_bytes, vocabulary.encode_text(AWKWARD))) == AWKWARD.encode()
    )
