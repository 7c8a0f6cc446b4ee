"""Prepares a schema for either compiler. No value becomes valid that was not."""

from typing import Any

from gemkiln.errors import RequestError
from gemkiln.schemas.subschemas import with_each
from gemkiln.schemas.values import Json

# llguidance recurses along references and properties, and no Python error can catch an overflow.
MOST_PARTS = 2000
BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
# Wider bounds, such as a whole int64's, are more than llguidance can spell.
WIDEST_INTEGER, WIDEST_NUMBER, LONGEST = 9 * 10**18, 10**15, 10**7
IDLE: tuple[tuple[str, Any], ...] = (
    ("uniqueItems", False),
    ("not", False),
    ("minProperties", 0),
    ("propertyNames", {"type": "string"}),
    *(("format", name) for name in ("path", "file-path", "directory-path", "binary", "password")),
)
# Keywords that can evaluate items or properties for the schema that they stand in.
APPLICATORS = {
    *("allOf", "anyOf", "oneOf", "$ref", "$dynamicRef", "$recursiveRef"),
    *("if", "contains", "dependencies", "dependentSchemas"),
}
UNEVALUATED = {"unevaluatedItems": "items", "unevaluatedProperties": "additionalProperties"}


def simplified(schema: Json, what: str) -> Json:
    if _parts(schema) > MOST_PARTS:
        raise RequestError(
            f"{what} has more than {MOST_PARTS:,} parts, counting each inner schema and each "
            "required name. Split it."
        )
    return _simplified(schema)


def _parts(value: Any) -> int:
    if isinstance(value, list):
        return sum(map(_parts, value))
    if not isinstance(value, dict):
        return 0
    named = (value.get(word) for word in ("required", "properties", "prefixItems"))
    bare = sum(not isinstance(part, dict) for group in named for part in _members(group))
    return 1 + bare + _parts(_members(value))


def _members(group: Any) -> list[Any]:
    return (
        list(group.values())
        if isinstance(group, dict)
        else group
        if isinstance(group, list)
        else []
    )


def _simplified(schema: Json) -> Json:
    plain = {word: value for word, value in schema.items() if (word, value) not in IDLE}
    widest = WIDEST_INTEGER if plain.get("type") == "integer" else WIDEST_NUMBER
    for word, side in BOUNDS.items():
        if type(plain.get(word)) in (int, float) and side * plain[word] > widest:
            plain[word] = side * widest
    for word in ("maxLength", "maxItems"):
        if type(plain.get(word)) in (int, float):
            plain[word] = min(plain[word], LONGEST)
    if not (plain.keys() & APPLICATORS or isinstance(plain.get("items"), list)):
        for word in UNEVALUATED.keys() & plain.keys():
            plain.setdefault(UNEVALUATED[word], plain.pop(word))
    # Only its tag tells a union's members apart, and Pydantic leaves a tag with a default optional.
    match plain:
        case {"oneOf": list(), "discriminator": {"propertyName": str(tag)}}:
            if isinstance(required := plain.get("required", []), list):
                plain |= {"type": "object", "required": [*required, tag]}
    return with_each(plain, _simplified)
