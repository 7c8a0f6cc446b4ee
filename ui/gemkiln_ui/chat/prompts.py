"""A branch of a conversation as the messages that the model reads."""

from collections.abc import Iterator, Sequence

from gemkiln_ui.chat.files import Files
from gemkiln_ui.history.records import Json, Message

NO_RESULT = "The user gave no result for this call."


def prompt_of(thread: Sequence[Message], system: str, files: Files) -> list[Json]:
    opening = [{"role": "system", "content": system}] if system.strip() else []
    return opening + [turn for message in thread for turn in _turns(message, files)]


def begun(reply: Message) -> Json:
    return {"role": "assistant", "content": reply.text, "reasoning_content": reply.thinking}


def _turns(message: Message, files: Files) -> Iterator[Json]:
    if message.role == "user":
        parts: list[Json] = [{"type": "file", "file": files.attached(f)} for f in message.files]
        yield {"role": "user", "content": [*parts, {"type": "text", "text": message.text}]}
    elif message.calls:
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in message.calls
        ]
        yield begun(message) | {"tool_calls": calls}
        for call in message.calls:
            result = NO_RESULT if call.result is None else call.result
            yield {"role": "tool", "tool_call_id": call.id, "content": result}
    elif message.text.strip():  # an empty turn would teach the model to give another
        yield {"role": "assistant", "content": message.text}
