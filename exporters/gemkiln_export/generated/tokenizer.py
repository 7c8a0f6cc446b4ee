"""A small tokenizer and chat template with Gemma 4's markers."""

import string
from collections.abc import Iterable
from importlib.resources import files

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from gemkiln.families.gemma.markers import MARKERS, UNKNOWN

MARKER_IDS = {marker: token_id for token_id, marker in enumerate(MARKERS.all)}
END_IDS = tuple(MARKER_IDS[marker] for marker in MARKERS.ends)
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
WORD = f"{SPACE}?(?:[A-Za-z_]+|[0-9]+)"

TEMPLATE = (
    files("gemkiln_export.families.gemma").joinpath("small_template.jinja").read_text("utf-8")
)


def byte_tokenizer(words: Iterable[str] = ()) -> Tokenizer:
    """Each of `words` is one token where it stands whole. All else is characters or bytes."""
    characters = [SPACE, "\n", *string.ascii_letters, *string.digits, *string.punctuation]
    pieces = [*MARKERS.all, *(f"<0x{byte:02X}>" for byte in range(256)), *characters]
    pieces += [word.replace(" ", SPACE) for word in words]
    vocabulary = {piece: token_id for token_id, piece in enumerate(dict.fromkeys(pieces))}
    model = models.BPE(vocabulary, [], unk_token=UNKNOWN, byte_fallback=True, ignore_merges=True)
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(WORD), "isolated")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.add_special_tokens(list(MARKERS.all))
    return tokenizer
