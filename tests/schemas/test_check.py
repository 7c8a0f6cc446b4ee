import urllib.request

import pytest

from gemkiln.schemas import check

BACKTRACKING, TRAP = "^(a|aa)+$", "a" * 200 + "!"
BRANCHING = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "$ref": "#/$defs/0",
    "$defs": {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    | {"40": False},
}


@pytest.mark.parametrize(
    "value, schema",
    [
        (TRAP, {"pattern": BACKTRACKING}),
        ({TRAP: 1}, {"additionalProperties": False, "patternProperties": {BACKTRACKING: {}}}),
        (
            {TRAP: 1},
            {"unevaluatedProperties": False, "allOf": [{"patternProperties": {BACKTRACKING: {}}}]},
        ),
        (TRAP, {"not": {"$schema": BRANCHING["$schema"], "pattern": BACKTRACKING}}),
        (1, BRANCHING),
    ],
)
def test_no_schema_keeps_the_check_going(monkeypatch, value, schema):
    monkeypatch.setattr(check, "MOST_SECONDS", 0.05)
    assert "too long" in check.misfit(value, schema)


def test_a_reference_to_an_address_is_not_fetched(monkeypatch):
    asked = []
    monkeypatch.setattr(urllib.request, "urlopen", asked.append)
    assert "cannot be checked" in check.misfit(1, {"$ref": "file:///schema.json"})
    assert not asked


@pytest.mark.parametrize(
    "schema, fitting, misfit",
    [
        ({"type": "string", "nullable": True}, None, 1),
        ({"items": [{"const": 1}], "additionalItems": False}, [1], [1, 2]),
        ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        ({"patternProperties": {"a": {"minimum": 1}, "b": {"maximum": 1}}}, {"ab": 1}, {"ab": 0}),
        ({"properties": {"$schema": {"type": "string"}}}, {"$schema": ""}, {"$schema": 1}),
    ],
)
def test_older_drafts_and_openapi_are_understood(schema, fitting, misfit):
    assert check.misfit(fitting, schema) is None
    assert check.misfit(misfit, schema).startswith("at $")
