"""Anthropic's content blocks as messages."""

from itertools import groupby
from typing import Any

from gemkiln.server.protocols.parts import (
    USERS_CONTENT,
    file_part,
    function_call,
    image_part,
    result_content,
    text_part,
)
from gemkiln.server.protocols.protocol import Json, unreadable

# Claude Code's first system block is for Anthropic's billing. It differs from one request to the
# next, so no prompt that began with it would be found in the prefix cache.
BILLING = "x-anthropic-billing-header:"
NEVER_IGNORED = (*USERS_CONTENT, "search_result", "thinking", "tool_use", "tool_result")


class Conversation:
    def __init__(self, system: str | list[Json] | None, turns: list[Json]) -> None:
        self.messages: list[Json] = []
        self.ignored: list[str] = []
        if system:
            self._add_system(system, "system")
        for number, turn in enumerate(turns):
            where = f"messages[{number}].content"
            if turn["role"] == "system":
                self._add_system(turn["content"], where)
            elif isinstance(turn["content"], str):
                self.messages.append(turn)
            else:
                self._add_turn(turn["role"], turn["content"], where)

    @property
    def ends_in_a_prefill(self) -> bool:
        """A last message of the assistant's is the beginning of its reply."""
        last = self.messages[-1] if self.messages else {}
        if last.get("role") != "assistant" or last.get("tool_calls"):
            return False
        return any(part.get("text", "").strip() for part in _listed(last["content"]))

    def _add_system(self, content: str | list[Json], where: str) -> None:
        parts = self._parts(content, where)
        if not all("text" in part for part in parts):
            raise unreadable(where, "text blocks alone")
        texts = [part["text"] for part in parts if not part["text"].startswith(BILLING)]
        if len(texts) < len(parts):
            self.ignored.append("system.x-anthropic-billing-header")
        if texts:
            self.messages.append({"role": "system", "content": "\n\n".join(texts)})

    def _add_turn(self, role: str, blocks: list[Json], where: str) -> None:
        """Each tool result becomes a message of its own, before the rest of the turn."""
        parts, calls, thoughts, before = [], [], [], len(self.messages)
        for number, block in enumerate(blocks):
            match role, block:
                case "assistant", {"type": "thinking", "thinking": str(thought)}:
                    thoughts.append(thought)
                case "assistant", {"type": "tool_use", "name": str(name)}:
                    calls.append(function_call(block.get("id"), name, block.get("input")))
                case "user", {"type": "tool_result"}:
                    self.messages.append(self._result(block, f"{where}[{number}].content"))
                case _:
                    parts += self._block(block, f"{where}[{number}]")
        message: Json = {"role": role, "content": _set_apart(parts)}
        if role == "assistant":
            message |= {"tool_calls": calls, "reasoning_content": "\n\n".join(thoughts) or None}
        if parts or len(self.messages) == before:
            self.messages.append(message)

    def _result(self, block: Json, where: str) -> Json:
        content = block.get("content")
        if not isinstance(content, list):  # a list is of blocks, which may be of any type
            content = result_content(content, ())
        return {
            "role": "tool",
            "tool_call_id": block.get("tool_use_id"),
            "content": _set_apart(self._parts(content, where)),
            "is_error": block.get("is_error") is True,
        }

    def _parts(self, content: Any, where: str) -> list[Json]:
        if isinstance(content, str):
            return [text_part(content)]
        if not isinstance(content, list):
            raise unreadable(where, "a text, or a list of blocks")
        return [p for n, block in enumerate(content) for p in self._block(block, f"{where}[{n}]")]

    def _block(self, block: Any, where: str) -> list[Json]:
        match block:
            case {"type": "text", "text": str(text)}:
                return [text_part(text)]
            case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
                return [image_part(f"data:;base64,{data}")]
            case {"type": "document", "source": source}:
                return self._document(block, source, where)
            case {"type": "search_result", "content": content}:
                return [*_labels(block, "title", "source"), *self._parts(content, where)]
            case {"type": "tool_reference", "tool_name": str(name)}:
                return [text_part(name)]
            case {"type": str(kind)} if kind not in NEVER_IGNORED:  # such as a hosted tool's work
                self.ignored.append(f"messages.{kind}")
                return []
        raise unreadable(
            where,
            "a block of a type that its role may have, with all its fields. Pictures must be in "
            "base64: gemkiln stores no files and fetches nothing",
        )

    def _document(self, block: Json, source: Any, where: str) -> list[Json]:
        if block.get("citations") not in (None, {}, {"enabled": False}):
            self.ignored.append("messages.document.citations")
        match source:
            case {"type": "base64", "data": str(data)}:
                return [*_labels(block, "context"), file_part(data, block.get("title"))]
            case {"type": "text", "data": content} | {"type": "content", "content": content}:
                return [*_labels(block, "title", "context"), *self._parts(content, where)]
        raise unreadable(where, "a source in base64 or as text: gemkiln fetches nothing")


def _listed(content: str | list[Json]) -> list[Json]:
    return [text_part(content)] if isinstance(content, str) else content


def _labels(block: Json, *names: str) -> list[Json]:
    return [text_part(block[name]) for name in names if isinstance(block.get(name), str)]


def _set_apart(parts: list[Json]) -> list[Json]:
    """A template would run neighbouring texts together, word upon word."""
    runs = groupby(parts, lambda part: part["type"] == "text")
    return [
        part
        for is_text, run in runs
        for part in ([text_part("\n\n".join(p["text"] for p in run))] if is_text else run)
    ]
