"""Numbers typed into the page. Their limits come from the options' declarations."""

from typing import Any

from gemkiln import RequestError
from gemkiln.options import OPTIONS, Options, typed_options

# The label of each option's control.
LABELS = {
    "seed": "Seed",
    "max_tokens": "Most tokens",
    "temperature": "Temperature",
    "top_k": "Top k",
    "top_p": "Top p",
    "max_steps": "Most steps",
    "canvas_length": "Canvas length",
    "entropy_bound": "Entropy bound",
    "confidence_threshold": "Settled below",
    "draft_tokens": "Drafts a round",
}
BOUNDS = {
    "minimum": "at least",
    "exclusiveMinimum": "above",
    "maximum": "at most",
    "exclusiveMaximum": "below",
}


def typed_value(name: str, text: str) -> Any:
    try:
        return getattr(typed_options({name: text.strip()}, OPTIONS), name)
    except RequestError:
        raise RequestError(
            f"{LABELS[name]} is {text.strip()!r:.40}. Type {allowed(name)}, or leave it blank."
        ) from None


def allowed(name: str) -> str:
    """Such as: a number that is above 0 and at most 1."""
    declared = Options.model_json_schema()["properties"][name]
    kinds = [_in_words(declared | kind) for kind in declared.get("anyOf", [declared])]
    return ", or ".join(filter(None, kinds))


def _in_words(kind: dict[str, Any]) -> str:
    if "const" in kind:
        return str(kind["const"])
    if not (noun := {"integer": "a whole number", "number": "a number"}.get(kind["type"], "")):
        return ""
    bounds = [f"{words} {kind[key]:,.10g}" for key, words in BOUNDS.items() if key in kind]
    return f"{noun} that is {' and '.join(bounds)}" if bounds else noun
