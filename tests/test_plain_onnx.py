"""A bundle in plain ONNX Runtime: the example, and the bundle's own README."""

import json
import sys

import pytest

import gemkiln
from gemkiln.store.starter import starter_bundle
from tests.support.tools import ROOT, run

EXAMPLE = ROOT / "examples/denoise.py"
# A None in sys.modules makes that import fail.
ALONE = f"""
import runpy, sys
sys.modules.update(dict.fromkeys(["gemkiln", "ml_dtypes", "onnx", "torch", "transformers"]))
runpy.run_path({str(EXAMPLE)!r})
"""


def both_ways(bundle, message):
    """Each step's ids from the example and from Appliance, and the example's text."""
    with gemkiln.Appliance(bundle, context=1024) as app:
        events = list(app.stream(message, seed=0, max_tokens=1))
        prompt = "".join(app.spell(events[-1].prompt_ids))
    steps = [event.draft for event in events if isinstance(event, gemkiln.Step) and not event.retry]
    printed = run(sys.executable, "-c", ALONE, bundle, gemkiln.operator_library(), prompt).stdout
    lines = printed.split("\n")
    count = next(number for number, line in enumerate(lines) if not line.startswith("["))
    return list(map(json.loads, lines[:count])), steps, "\n".join(lines[count:])


@pytest.mark.parametrize("geometry, precision", [("plain", "full"), ("wide", "q4")])
def test_the_example_gives_the_ids_of_appliance(bundles, geometry, precision):
    plain, ours, _ = both_ways(bundles(geometry, precision), "Longer than a window. " * 5)
    assert len(set(ours[0])) > 1
    assert plain[0] == ours[0]
    if precision == "full":  # a quantised bundle's soft embedding is sparse in Appliance
        assert plain == ours


def test_the_example_answers_with_the_starter_and_is_short():
    *_, text = both_ways(starter_bundle("cpu"), "Spell kiln")
    assert "Letters: K I L N" in text
    assert len(EXAMPLE.read_text().splitlines()) < 80
