"""A reply that was begun, as the tokens from which the model goes on."""

from collections.abc import Sequence

from gemkiln.chat.prompt.encoder import Encoder
from gemkiln.chat.request.history import Turn
from gemkiln.errors import RequestError
from gemkiln.families.chat_format import ChatFormat


def split_begun_reply(turns: Sequence[Turn]) -> tuple[Sequence[Turn], Turn]:
    *before, last = turns
    if last.role != "assistant" or not before:
        raise RequestError(
            "continue_final_message needs a last message from the assistant, after another. "
            "Add the reply so far, or leave the option out."
        )
    return before, last


def begun_tokens(
    reply: Turn, prompt: Sequence[int], chat_format: ChatFormat, encoder: Encoder
) -> list[int]:
    """As the model wrote them: a thought, which may be empty, and then any text.

    The template would trim the text, drop the thought and end the turn.
    """
    text, thought = "".join(map(str, reply.parts)), reply.details.get("reasoning_content", "")
    encode, opening = encoder.plain, chat_format.thought_opening()
    if not opening or chat_format.ends_after_thought(prompt) or not (text or thought):
        return list(encode(text))
    tokens = [*([] if chat_format.ends_in_thought(prompt) else opening), *encode(thought)]
    return [*tokens, *chat_format.thought_closing(), *encode(text)] if text else tokens
