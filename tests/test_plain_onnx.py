"""A bundle in plain ONNX Runtime: the example, and the bundle's own README."""

import json
import re
import sys

import pytest

import gemkiln
from gemkiln.store.starter import starter_bundle
from gemkiln_export.export import export
from tests.support.adapters import save_adapter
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


@pytest.mark.slow
def test_the_example_answers_with_the_starter():
    *_, text = both_ways(starter_bundle("cpu"), "Spell kiln")
    assert "Letters: K I L N" in text


def test_the_example_is_short():
    assert len(EXAMPLE.read_text().splitlines()) < 80


def test_the_example_runs_a_bundles_adapter(checkpoints, bundles, tmp_path):
    adapter = save_adapter(checkpoints(), tmp_path / "adapter", "both")
    export(str(checkpoints()), tmp_path / "tuned", "full", adapter=str(adapter))
    plain, ours, _ = both_ways(tmp_path / "tuned", "Hello")
    assert plain[0] == ours[0] != both_ways(bundles(), "Hello")[1][0]


def test_the_code_in_a_bundles_readme_and_in_the_docs_opens_its_backbone(bundles, monkeypatch):
    monkeypatch.chdir(bundles("wide", "q4"))
    readme = (bundles("wide", "q4") / "README.md").read_text()
    assert "`diffusion_gemma` model" in readme and "precision `q4`" in readme
    for page in (readme, (ROOT / "docs/bundle.md").read_text()):
        [code] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
        exec(code, names := {})
        assert names["backbone"].get_outputs()[0].name == "hidden"
