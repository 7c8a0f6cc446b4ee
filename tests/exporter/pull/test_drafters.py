"""The drafters that a pull brings along."""

import re

import pytest

from gemkiln.store.names import stored_models, unfinished_pulls
from gemkiln.store.opening import open_bundle
from gemkiln_export.hub.names import PUBLISHED_DRAFTER
from tests.support import block_drafters
from tests.support.hub import COMMIT, files_of
from tests.support.pulls import is_body, pull


@pytest.fixture
def offer_drafter(hub, drafters):
    return lambda geometry="wide": hub.repos.update(
        {PUBLISHED_DRAFTER: files_of(drafters(geometry))}
    )


def test_gemma4_comes_with_its_drafter(
    hub, offer_drafter, checkpoints, bundles, own_home, tmp_path
):
    hub.repos["google/gemma-4-26B-A4B-it"] = files_of(checkpoints("gemma4-plain"))
    offer_drafter("gemma4-plain")
    assert re.search(
        f"Drafter +{PUBLISHED_DRAFTER}: .* kB to download", pull("gemma4", "--dry-run")
    )
    assert hub.weights_fetched() < 50_000
    assert "with a drafter" in pull("gemma4")
    manifest = open_bundle("gemma4").manifest
    assert manifest.files == open_bundle(bundles("gemma4-plain", "q4", "plain")).manifest.files
    assert manifest.drafter.source.revision == COMMIT
    assert not [*(own_home / "models").glob(".*"), *tmp_path.glob("hub/**/*.safetensors")]


def test_gemma4_lists_its_drafters_and_takes_a_block_drafter_from_the_hub(
    hub, offer_drafter, checkpoints, tmp_path
):
    hub.repos["google/gemma-4-26B-A4B-it"] = files_of(checkpoints("gemma4-plain"))
    hub.repos["someone/dspark"] = files_of(block_drafters.save("speculators", tmp_path / "d"))
    offer_drafter("gemma4-plain")
    said = pull("gemma4", "--dry-run")
    assert "z-lab/gemma-4-26B-A4B-it-DFlash" in said
    assert "gemkiln bench gemma4 --drafter" in said
    assert "z-lab" not in pull("gemma4", "--drafter", "someone/dspark")
    assert open_bundle("gemma4").manifest.drafter.architecture == "dspark"
    assert open_bundle("gemma4").blocks.head_tokens == 288


def test_a_later_pull_adds_a_missing_drafter_and_resumes_it(hub, offer_drafter, assert_stored):
    assert "Going on without the drafter" in pull()
    offer_drafter()
    assert "Drafter" not in pull("diffusiongemma", "--no-drafter")
    assert_stored()
    hub.fetched.clear()

    def cut_short(handler, name, content):
        if is_body(handler, name, content):
            return handler.answer(b"", 403)
        return content[:20_000] if name.endswith(".safetensors") else content

    hub.meddle = cut_short
    assert "runs without the drafter" in pull()
    hub.meddle = lambda _handler, _name, content: content
    assert "with a drafter" in pull()
    assert hub.fetched["model.safetensors"] == hub.weights_fetched()
    assert hub.weights_fetched() == len(hub.repos[PUBLISHED_DRAFTER]["model.safetensors"])
    assert not unfinished_pulls()
    assert "with a drafter" not in pull()
    (open_bundle("diffusiongemma").folder / "drafter.weights").write_bytes(b"")
    assert "with a drafter" in pull()


def test_a_named_drafter_that_does_not_fit_is_refused_before_the_weights(hub, drafters, own_home):
    assert "width is 64, and this model's is 128" in pull(
        "diffusiongemma", "--drafter", drafters(), expect=1
    )
    assert hub.weights_fetched() < hub.size / 10
    assert not stored_models()
