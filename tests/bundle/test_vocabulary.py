from random import Random

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from gemkiln.bundle import vocabulary
from gemkiln.bundle.vocabulary import Vocabulary
from tests.support.published import published

WORDS = ["the", "theory", " ", " " * 37, "\n\n", "a" * 301, "123456", "東京都", "😀𝔘", "é", "<bos>"]  # noqa: RUF001
TEXTS = ["".join(Random(n).choices(WORDS, k=600)) for n in range(3)] + ["a" * 9001, " " * 9001]


def trained(kind):
    tokenizer = Tokenizer(models.BPE())
    if kind == "prefixed":
        tokenizer.normalizer = normalizers.Prepend("▁")
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.train_from_iterator(
        TEXTS[:1], trainers.BpeTrainer(vocab_size=60, show_progress=False)
    )
    return tokenizer.to_str().encode()


@pytest.mark.parametrize("kind", ["published", "byte level", "prefixed"])
def test_pieces_give_the_tokens_of_the_whole_text(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(vocabulary, "PIECE_CHARACTERS", 1501)
    path = tmp_path / "tokenizer.json"
    path.write_bytes(published("tokenizer.json") if kind == "published" else trained(kind))
    ours = Vocabulary(path)
    for text in TEXTS:
        assert ours.encode_text(text) == ours._tokenizer.encode(text, add_special_tokens=False).ids
    assert kind == "prefixed" or len(list(ours.encode_pieces(TEXTS[0]))) > 3
