"""A reply's figures, over all the times that it was continued."""

from gemkiln import Stats
from gemkiln_ui.history.records import Json, Message


def whole_figures(before: Message, stats: Stats, steps: int) -> Json:
    """`before` is the reply as this part of it found it, and `steps` counts those of all parts."""
    figures, earlier = stats.as_json(), before.stats
    tokens, seconds = before.tokens + stats.returned_tokens, before.seconds + stats.seconds
    figures |= {
        "returned_tokens": tokens,
        "seconds": seconds,
        "tokens_per_second": tokens / seconds,
        "steps": steps,
    }
    if earlier:
        drafts = {name: n + earlier["drafts"][name] for name, n in figures["drafts"].items()}
        rounds = drafts["rounds_with_drafts"]
        figures |= {
            "canvases": earlier["canvases"] + figures["canvases"],
            "retries": earlier["retries"] + stats.retries,
            "drafts": drafts,
            "acceptance_length": 1 + drafts["accepted"] / rounds if rounds else None,
        }
    if before.tokens > (earlier["returned_tokens"] if earlier else 0):
        figures["drafts"]["rounds"] = 0  # a part that was stopped has left no count of its rounds
    return figures
