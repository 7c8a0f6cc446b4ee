"""Fits a conversation into the context, by refusing it or by leaving out its oldest turns."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

from gemkiln.chat.prompt.prompt import Prompt
from gemkiln.chat.request.history import Turn
from gemkiln.chat.request.messages import INSTRUCTIONS
from gemkiln.errors import ContextError
from gemkiln.options import Options

# Each change in what is left out costs encoding the rest again, so it changes in strides.
STRIDES_PER_CONTEXT = 8


def tokens_to_drop(prompt_tokens: int, max_tokens: int | None, context: int) -> int:
    """How many tokens of its oldest turns a prompt must lose, to leave room for the reply."""
    excess = prompt_tokens + min(max_tokens or context // 4, context // 2) - context
    stride = max(1, context // STRIDES_PER_CONTEXT)
    return -(-max(excess, 0) // stride) * stride


def fit_prompt(
    turns: Sequence[Turn], build: Callable[[Sequence[Turn]], Prompt], options: Options, context: int
) -> Prompt:
    prompt = build(turns)
    whole = len(prompt.ids)
    # Whole exchanges go, so that no reply or tool result is left without its question.
    cuts = [index for index, turn in enumerate(turns) if turn.role == "user"][1:]
    to_lose = tokens_to_drop(whole, options.max_tokens, context)
    if options.truncate and cuts and to_lose:

        def from_turn(cut: int) -> Prompt:
            return build([t for n, t in enumerate(turns) if n >= cut or t.role in INSTRUCTIONS])

        enough = bisect_left(
            cuts, to_lose, hi=len(cuts) - 1, key=lambda c: whole - len(from_turn(c).ids)
        )
        dropped = sum(t.given_messages for t in turns[: cuts[enough]] if t.role not in INSTRUCTIONS)
        prompt = replace(from_turn(cuts[enough]), dropped_messages=dropped)
    return prompt


def require_room(prompt: Prompt, turns: Sequence[Turn], options: Options, context: int) -> None:
    if len(prompt.ids) >= context:
        droppable = sum(turn.role == "user" for turn in turns) > 1 and not options.truncate
        raise ContextError(
            f"The prompt has {len(prompt.ids):,} tokens, which leaves no room for a reply in a "
            f"context of {context:,}. Shorten it, "
            f"{'let truncate drop its oldest turns, ' if droppable else ''}"
            "or start with a larger context."
        )
