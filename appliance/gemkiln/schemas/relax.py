"""Takes out of a schema what no grammar can enforce. No valid value becomes invalid, so a value
that was guided by the rest must be checked against the whole.
"""

import json

from llguidance import LLMatcher

from gemkiln.schemas.lark import UnsupportedError, searching
from gemkiln.schemas.subschemas import with_each
from gemkiln.schemas.values import Json

UNENFORCED = (
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
)
MAY_ADD_PROPERTIES = {"then", "else", "dependencies", "dependentRequired", "dependentSchemas"}


def relaxed(schema: Json) -> Json:
    loose = {word: value for word, value in schema.items() if word not in UNENFORCED}
    if "oneOf" in loose:
        loose.setdefault("anyOf", loose.pop("oneOf"))
    if isinstance(reference := loose.get("$ref"), str):
        loose["$ref"] = reference.replace("/oneOf/", "/anyOf/")
    if isinstance(by_pattern := schema.get("patternProperties"), dict) and by_pattern:
        others = schema.get("additionalProperties", True)
        loose["additionalProperties"] = {"anyOf": [*by_pattern.values(), others]}
    if schema.keys() & MAY_ADD_PROPERTIES:  # a call has no unlisted property unless it is told so
        loose.setdefault("additionalProperties", True)
    if "pattern" in loose and not _is_regular(loose["pattern"]):
        del loose["pattern"]
    return with_each(loose, relaxed)


def without_unknown_formats(schema: Json) -> Json:
    """A format is only a hint unless llguidance knows it."""
    plain = dict(schema)
    if "format" in schema:
        alone = json.dumps({"type": "string", "format": schema["format"]})
        if LLMatcher.validate_grammar(f"start: %json {alone}"):
            del plain["format"]
    return with_each(plain, without_unknown_formats)


def _is_regular(pattern: object) -> bool:
    """Look-around and back-references are not."""
    try:
        return isinstance(pattern, str) and not LLMatcher.validate_grammar(
            f"start: /{searching(pattern)}/"
        )
    except UnsupportedError:
        return False
