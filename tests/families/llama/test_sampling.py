"""A checkpoint's own sampling settings are the defaults of its requests."""

import json
import shutil

import pytest

from gemkiln import Appliance
from gemkiln.errors import ExportError
from gemkiln_export.export import export

GEMMAS = {"temperature": 1, "top_k": 64, "top_p": 0.95}


@pytest.fixture
def bundle_with(llama_checkpoint, tmp_path):
    def exported(settings):
        checkpoint = shutil.copytree(llama_checkpoint("ragged"), tmp_path / "checkpoint")
        (checkpoint / "generation_config.json").write_text(json.dumps(settings))
        export(str(checkpoint), tmp_path / "bundle", "full")
        return tmp_path / "bundle"

    return exported


def drawn(bundle, **options):
    with Appliance(bundle, context=256) as model:
        return model.chat("Hello", seed=1, max_tokens=40, **options).token_ids


@pytest.mark.parametrize(
    "stored, meant",
    [
        ({"temperature": 3.0, "top_k": 20, "top_p": 0.8}, {}),
        ({"temperature": 3.0, "top_k": -1, "top_p": None}, {"top_k": 0, "top_p": 0.95}),
    ],
)
def test_they_hold_unless_a_request_names_its_own(llama_bundle, bundle_with, stored, meant):
    plain, tuned = llama_bundle("ragged"), bundle_with(stored)
    assert drawn(tuned) == drawn(plain, **stored | meant) != drawn(plain)
    assert drawn(tuned, **GEMMAS) == drawn(plain)


def test_an_impossible_one_is_refused_at_export(bundle_with):
    with pytest.raises(ExportError, match=r"top_p.*generation_config\.json"):
        bundle_with({"top_p": 7})
