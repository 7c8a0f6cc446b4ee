"""Puts a conversation into the one shape that chat templates render whole.

Each assistant message with calls is followed by one result for each, in the order of the calls.
Agents send other shapes after an interrupt, a crash or a trimmed history, and must get to go on.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, groupby

from gemkiln.media.attachments import GivenFile
from gemkiln.schemas.values import Json

NO_RESULT = "The call returned no result."
# What Gemma's template calls a tool whose name it cannot find.
UNKNOWN_TOOL = "unknown"


@dataclass
class Turn:
    role: str
    # A template may render a plain string and a list of parts differently.
    content: str | list[str | GivenFile]
    # What else the template reads, by OpenAI's names: calls, the call answered, and thinking.
    details: Json = field(default_factory=dict)
    # How many of the caller's messages it stands for. Mending joins some turns, and adds others.
    given_messages: int = field(default=1, compare=False)

    @property
    def parts(self) -> list[str | GivenFile]:
        return [self.content] if isinstance(self.content, str) else self.content

    @property
    def is_blank(self) -> bool:
        return all(isinstance(part, str) and not part.strip() for part in self.parts)


def mended_history(turns: Iterable[Turn]) -> list[Turn]:
    ids = map(str, count(1))  # clients may leave theirs out or repeat them
    mended: list[Turn] = []
    for exchange in _exchanges(_joined(turns)):
        mended += _answered(exchange, ids)
    last_user = max((n for n, turn in enumerate(mended) if turn.role == "user"), default=0)
    for turn in mended[:last_user]:
        if "tool_calls" not in turn.details:  # no template shows such a thought
            turn.details.pop("reasoning_content", None)
    return mended


def without_empty_ending(turns: Sequence[Turn]) -> Sequence[Turn]:
    """Clients add an empty assistant message to say whose turn it is."""
    end = len(turns)
    while end > 1 and (last := turns[end - 1]).role == "assistant":
        if last.details or not last.is_blank:
            break
        end -= 1
    return turns[:end]


def _joined(turns: Iterable[Turn]) -> Iterator[Turn]:
    """Some protocols send one reply as a message for its thought and one for each call.

    A message of text stays apart, since a template would put it after the calls' results.
    """
    for role, run in groupby(turns, lambda turn: turn.role):
        pieces: list[Turn] = []
        for turn in run:
            pieces.append(turn)
            if role != "assistant" or not (turn.is_blank or any(map(_calls, pieces))):
                yield _one_message(pieces)
                pieces = []
        if pieces:
            yield _one_message(pieces)


def _one_message(pieces: Sequence[Turn]) -> Turn:
    if len(pieces) == 1:
        return pieces[0]
    thoughts = filter(None, (piece.details.get("reasoning_content") for piece in pieces))
    details = {
        "tool_calls": [call for piece in pieces for call in _calls(piece)],
        "reasoning_content": "\n\n".join(thoughts),
    }
    texts = ["".join(map(str, piece.parts)) for piece in pieces if not piece.is_blank]
    details = {name: value for name, value in details.items() if value}
    return Turn("assistant", "\n\n".join(texts), details, given_messages=len(pieces))


def _calls(turn: Turn) -> list[Json]:
    calls: list[Json] = turn.details.get("tool_calls", [])
    return calls


def _exchanges(turns: Iterable[Turn]) -> Iterator[list[Turn]]:
    """Cuts before each assistant message."""
    exchange: list[Turn] = []
    for turn in turns:
        if turn.role == "assistant" and exchange:
            yield exchange
            exchange = []
        exchange.append(turn)
    yield exchange


def _answered(exchange: list[Turn], ids: Iterator[str]) -> Iterator[Turn]:
    """Results move up to their calls. A result that has no call gets one without arguments, so
    that the model reads it as a tool's output and not as the user's words.
    """
    first, *rest = exchange
    answers = _matched(_calls(first), [turn for turn in exchange if turn.role == "tool"])
    if _calls(first):
        yield first
        for index, call in enumerate(_calls(first)):
            result = answers.get(index) or Turn("tool", NO_RESULT, given_messages=0)
            yield _linked(call, result, next(ids))
    placed = set(map(id, answers.values()))
    for turn in rest if _calls(first) else exchange:
        if turn.role != "tool":
            yield turn
        elif id(turn) not in placed:
            function: Json = {"name": turn.details["name"] or UNKNOWN_TOOL, "arguments": {}}
            call = {"type": "function", "function": function}
            yield Turn("assistant", "", {"tool_calls": [call]}, given_messages=0)
            yield _linked(call, turn, next(ids))


def _matched(calls: Sequence[Json], results: Sequence[Turn]) -> dict[int, Turn]:
    """The result of each call, by its index. Ids decide. Where a result or a call has none, the
    tool's name does, and then the order.
    """
    waiting: defaultdict[tuple[str, str], deque[int]] = defaultdict(deque)
    for index, call in enumerate(calls):
        for key in (("id", call["id"]), ("name", call["function"]["name"]), ("any", "")):
            waiting[key].append(index)
    answers: dict[int, Turn] = {}

    def answer(result: Turn, *keys: tuple[str, str]) -> bool:
        for queue in (waiting[key] for key in keys):
            while queue:
                if answers.setdefault(queue.popleft(), result) is result:
                    return True
        return False

    for result in [
        result
        for result in results
        if not ((named := result.details["tool_call_id"]) and answer(result, ("id", named)))
    ]:
        if result.details["tool_call_id"]:
            answer(result, ("id", ""))
        else:
            answer(result, ("name", result.details["name"]), ("any", ""))
    return answers


def _linked(call: Json, result: Turn, call_id: str) -> Turn:
    call["id"] = call_id
    return replace(result, details={"tool_call_id": call_id, "name": call["function"]["name"]})
