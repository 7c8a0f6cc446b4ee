import json
import shutil

import pytest

from gemkiln import RequestError, Step
from gemkiln.bundle.model import Denoising
from gemkiln.decoding.canvas import canvas_length
from gemkiln.options import CHAT_OPTIONS, typed_options
from gemkiln_export.export import export
from tests.support.scripted import saying


@pytest.mark.parametrize(
    "longest, max_tokens, lengths",
    [
        (256, None, [64, 128, 256, 256]),
        (100, None, [64, 100, 100]),
        (32, None, [32, 32]),
        (256, 8, [16]),
        (256, 64, [64]),
        (256, 230, [64, 128, 48]),
    ],
)
def test_auto_doubles_up_to_the_models_length_and_what_is_left(longest, max_tokens, lengths):
    options = typed_options({"canvas_length": "auto", "max_tokens": max_tokens}, CHAT_OPTIONS)
    settings = Denoising(canvas_length=longest)
    assert [canvas_length(n, settings, options) for n in range(len(lengths))] == lengths


def test_a_reply_is_whole_across_canvases_of_several_lengths(checkpoints, tmp_path):
    source = shutil.copytree(checkpoints(), tmp_path / "source")
    config = json.loads((source / "config.json").read_text()) | {"canvas_length": 256}
    (source / "config.json").write_text(json.dumps(config))
    export(str(source), tmp_path / "bundle", "full")
    text = "0123456789" * 25
    with saying(tmp_path / "bundle", text) as app:
        *events, reply = app.stream("Hi", canvas_length="auto", max_tokens=230)
    assert reply.text == text[:230]
    assert [len(e.canvas) for e in events if isinstance(e, Step) and e.step == 1] == [64, 128, 48]


@pytest.mark.parametrize("length", ["wide", 0, 1025, 1.5])
def test_a_bad_length_is_told_of_auto(length):
    with pytest.raises(RequestError, match="should be auto, or from 1 to 1024"):
        typed_options({"canvas_length": length}, CHAT_OPTIONS)
    assert typed_options({"canvas_length": "48"}, CHAT_OPTIONS).canvas_length == 48
