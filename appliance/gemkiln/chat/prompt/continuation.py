"""A reply that was begun, as the tokens from which the model goes on."""

from collections.abc import Sequence

from gemkiln.bundle.vocabulary import Vocabulary
from gemkiln.chat.reply.channels import CLOSE, LABEL, OPEN, ends_in_thought
from gemkiln.chat.request.messages import Turn
from gemkiln.errors import RequestError


def split_begun_reply(turns: Sequence[Turn]) -> tuple[Sequence[Turn], Turn]:
    *before, last = turns
    if last.role != "assistant" or not before:
        raise RequestError(
            "continue_final_message needs a last message from the assistant, after another. "
            "Add the reply so far, or leave the option out."
        )
    return before, last


def begun_tokens(reply: Turn, prompt: Sequence[int], vocabulary: Vocabulary) -> list[int]:
    """As the model wrote them: a thought, which may be empty, and then any text.

    The template would trim the text, drop the thought and end the turn.
    """
    text, thought = "".join(map(str, reply.parts)), reply.details.get("reasoning_content", "")
    start, end = map(vocabulary.markers.get, (OPEN, CLOSE))
    if start is None or end is None or prompt[-1] == end or not (text or thought):
        return vocabulary.encode_text(text)
    if ends_in_thought(prompt, vocabulary):
        tokens = vocabulary.encode_text(thought)
    else:
        tokens = [start, *vocabulary.encode_text(LABEL), *vocabulary.encode_text(thought)]
    return [*tokens, end, *vocabulary.encode_text(text)] if text else tokens
