"""A prompt that the model reads as it is, with no chat template."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral

from gemkiln.bundle.model import Model
from gemkiln.bundle.vocabulary import Vocabulary
from gemkiln.chat.prompt.encoder import Encoder, text_memory
from gemkiln.errors import RequestError
from gemkiln.media.work import Work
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


def raw_ids(
    prompt: RawPrompt, vocabulary: Vocabulary, model: Model, work: Work, context: int | None
) -> list[int]:
    """With a `context`, a text that is far too long for it is refused."""
    content, size = prompt.content, model.text.vocabulary
    if isinstance(content, str):
        work.reserve(text_memory(len(content), context), "the prompt")
        ids = Encoder(vocabulary, work, context).with_markers(valid_text(content, "The prompt"))
        start = vocabulary.markers.get(model.tokens.template_names.get("bos_token", ""))
        adds = prompt.add_start and model.tokens.starts_text
        return [start, *ids] if adds and start is not None and ids[:1] != [start] else ids
    if isinstance(content, list | tuple) and all(
        isinstance(token, Integral) and 0 <= int(token) < size for token in content
    ):
        return list(map(int, content))
    raise RequestError(
        f"A raw prompt is a text, or a list of token ids from 0 to {size - 1:,}. Give one.",
        param="prompt",
    )
