"""Sorts a request's fields: options under any of their names, values that ask for nothing, hints
that can be ignored, and guarantees, which are refused if they cannot be kept.
"""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from gemkiln.options import OPTIONS
from gemkiln.server.errors import Refusal
from gemkiln.server.protocols.guarantees import refuse_a_guarantee

# Objects whose members are sorted one by one, as `group.member`.
GROUPS = (
    *("chat_template_kwargs", "mm_processor_kwargs", "structured_outputs", "stream_options"),
    *("reasoning", "thinking", "text", "output_config"),
)
# Objects that only wrap fields. `extra_body` is the SDKs' argument, pasted into a body.
WRAPPERS = ("extra_body", "vllm_xargs")

# Labels for a provider's records, and advice on a prompt cache that is always on here.
LABELS = {
    *("user", "metadata", "client_metadata", "safety_identifier", "request_id", "cache_control"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
}
# The values of other servers' fields that ask for nothing. So do null and any empty value.
NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("n", "best_of", "length_penalty", "typical_p", "tfs_z"), (1,)),
    **dict.fromkeys(("min_tokens", "priority", "mirostat", "top_a"), (0,)),
    **dict.fromkeys(("store", "background", "stream", "echo", "use_beam_search"), (False,)),
    **dict.fromkeys(("include_stop_str_in_output", "stream_options.include_obfuscation"), (False,)),
    **dict.fromkeys(("skip_special_tokens", "add_generation_prompt", "cache_prompt"), (True,)),
    **dict.fromkeys(("verbosity", "text.verbosity"), ("medium",)),
    "add_special_tokens": (False,),
    "structured_outputs.json_object": (False,),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "reasoning.context": ("auto",),
    "reasoning.exclude": (False,),
    "reasoning.mode": ("standard",),
    "service_tier": ("auto", "default", "standard_only"),
    "speed": ("standard",),
    "thinking.display": ("summarized",),
}

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
NAMED_SCHEMA = {"name", "description", "schema", "strict"}
EMPTY: tuple[object, ...] = (None, "", [], {})


def _same(value: Any) -> Any:
    return value


def _effort(effort: Any) -> bool:
    if effort not in EFFORTS:
        raise ValueError(f"It should be one of {', '.join(EFFORTS)}")
    return effort not in ("none", "minimal")


def _schema_of(shape: Any) -> Any:
    """The schema in a response format. The three chat protocols nest it differently.

    The `schema` option reads `strict` and `description` from a wrapper.
    """
    match shape:
        case {"type": "text", **rest} if not any(rest.values()):
            return None
        case {"type": "json_object"} if not (shape.get("json_schema") or "schema" in shape):
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": dict(named)} if named.keys() <= NAMED_SCHEMA:
            pass
        case {"type": "json_schema" | "json_object", "schema": dict()}:
            named = shape
        case _:
            raise ValueError(
                "It should be of type text or json_object, or json_schema with its schema"
            )
    if not isinstance(schema := named.get("schema", {}), dict):
        raise ValueError("Its schema should be an object")
    notes = {name: named[name] for name in ("description", "strict") if named.get(name)}
    return {"schema": schema, **notes} if notes else schema


# Other names for our options, each with the conversion of its value.
SYNONYMS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    **dict.fromkeys(
        ("max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict"),
        ("max_tokens", _same),
    ),
    **dict.fromkeys(
        (
            *("enable_thinking", "think", "reasoning.enabled"),
            *("chat_template_kwargs.enable_thinking", "chat_template_kwargs.thinking"),
        ),
        ("thinking", _same),
    ),
    **dict.fromkeys(("reasoning_effort", "reasoning.effort"), ("thinking", _effort)),
    "thinking.type": ("thinking", lambda kind: kind != "disabled"),
    **dict.fromkeys(
        ("response_format", "text.format", "output_config.format", "output_format"),
        ("schema", _schema_of),
    ),
    **dict.fromkeys(("structured_outputs.json", "guided_json", "json_schema"), ("schema", _same)),
    "structured_outputs.json_object": ("schema", lambda _: {"type": "object"}),
    **dict.fromkeys(
        ("max_soft_tokens", "mm_processor_kwargs.max_soft_tokens"), ("image_tokens", _same)
    ),
    "max_denoising_steps": ("max_steps", _same),
    "repeat_penalty": ("repetition_penalty", _same),
    "stop_sequences": ("stop", _same),
    "truncation": ("truncate", lambda kind: kind == "auto"),
}


def tidied(body: Mapping[str, Any]) -> dict[str, Any]:
    """The body as it is validated, so that a wrapper's fields meet the same types and limits."""
    fields: dict[str, Any] = {}
    for name, given in body.items():
        is_wrapper = name in WRAPPERS and isinstance(given, dict)
        for inner, value in (tidied(given) if is_wrapper else {name: _tidy(name, given)}).items():
            if fields.get(inner) is None:
                fields[inner] = value
            elif value not in (None, fields[inner]):
                message = f"{inner:.64} is given twice, with different values. Give one."
                raise Refusal(400, message, param=inner[:64])
    return fields


def _tidy(name: str, value: Any) -> Any:
    """Some languages write 40 as 40.0, and an option that is not set as "" or []."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return None if name in OPTIONS and name != "schema" and value in EMPTY else value


def sort_fields(
    fields: Mapping[str, Any], allowed: Collection[str]
) -> Iterator[tuple[str, str | None, Any]]:
    """The client's name, our option and its value. The option is None for a hint to ignore."""
    given = [(name, value) for name, value in _flattened(fields) if value is not None]
    for name, value in sorted(given, key=lambda field: field[0] not in allowed):
        if name in LABELS or value in NEUTRAL.get(name, ()):
            continue
        option, convert = SYNONYMS.get(name, (name, _same))
        if convert is not _same and value in EMPTY:
            continue
        try:
            value = _in_our_terms(option, convert(value))
        except ValueError as error:
            raise Refusal(400, f"{name} cannot be used. {error}.", "invalid_value", name) from None
        if option in allowed:
            yield name, option, value
        elif value not in EMPTY:
            refuse_a_guarantee(name, option, value)
            yield name, None, value


def _flattened(fields: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if name in GROUPS and isinstance(value, dict):
            yield from ((f"{name}.{member}", inner) for member, inner in value.items())
        else:
            yield name, value


def _in_our_terms(option: str, value: Any) -> Any:
    """Values that other servers take and the Python API does not, such as -1 for no limit."""
    match option, value:
        case "max_tokens", -1:
            return None
        case "top_k", -1:
            return 0
        case "top_p", 0:  # the likeliest token alone
            return 1e-9
        case "stop", "":
            return None
        case "stop", list() | tuple():
            return [text for text in value if text != ""] or None
        case "schema", str():  # vLLM takes a schema as JSON text too
            return json.loads(value) if value else None
    return value
