"""A prompt that the model reads as it is, with no chat template."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral

from gemkiln.bundle.model import Model
from gemkiln.bundle.vocabulary import Vocabulary
from gemkiln.errors import RequestError
from gemkiln.schemas.values import valid_text


@dataclass(frozen=True)
class RawPrompt:
    """Text or token ids for the model to continue, left to right.

    The caller is the template here, so a marker that the text spells out is that marker. With
    `add_start`, text gets the start token unless it has one. With `scored`, the reply has
    `prompt_logprobs`.
    """

    content: str | Sequence[int]
    _: KW_ONLY
    add_start: bool = True
    scored: bool = False


def raw_ids(prompt: RawPrompt, vocabulary: Vocabulary, model: Model) -> list[int]:
    content, size = prompt.content, model.text.vocabulary
    if isinstance(content, str):
        ids = _with_markers(valid_text(content, "The prompt"), vocabulary)
        start = vocabulary.markers.get(model.tokens.template_names.get("bos_token", ""))
        return (
            [start, *ids] if prompt.add_start and start is not None and ids[:1] != [start] else ids
        )
    if isinstance(content, list | tuple) and all(
        isinstance(token, Integral) and 0 <= int(token) < size for token in content
    ):
        return list(map(int, content))
    raise RequestError(
        f"A raw prompt is a text, or a list of token ids from 0 to {size - 1:,}. Give one.",
        param="prompt",
    )


def _with_markers(text: str, vocabulary: Vocabulary) -> list[int]:
    longest_first = sorted(vocabulary.markers, key=len, reverse=True)
    ids: list[int] = []
    for index, piece in enumerate(re.split(f"({'|'.join(map(re.escape, longest_first))})", text)):
        ids += [vocabulary.markers[piece]] if index % 2 else vocabulary.encode_text(piece)
    return ids
