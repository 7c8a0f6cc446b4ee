import functools
import json
import re
import shutil
from pathlib import Path

import pytest

from gemkiln import ExportError
from gemkiln.bundle.manifest import Source
from gemkiln_export.checkpoint.decoding import Decoded
from gemkiln_export.checkpoint.folder import Checkpoint
from gemkiln_export.checkpoint.tensors import Place, Stored
from gemkiln_export.drafters.assistant.config import describe_assistant
from gemkiln_export.drafters.checkpoint import DrafterCheckpoint
from gemkiln_export.families.gemma.config import describe
from gemkiln_export.generated.geometry import FULL_SIZE, FULL_SIZE_DRAFTER
from gemkiln_export.plan import plan_bundle, plan_drafter
from gemkiln_export.reading import read_checkpoint
from tests.support.published import copy_published_files, published, shared
from tests.support.real_width import config_of, tensor_shapes


class Listed:
    """A model's tensors, which record what they are asked for and have no weights to read."""

    def __init__(self, model):
        self.stored = {name: Stored("BF16", shape) for name, shape in shapes_of(model).items()}
        self.asked = {}

    def names(self):
        return self.stored.keys()

    def find(self, name, due):
        self.asked[name] = due
        return self.stored.get(name)


@functools.cache
def shapes_of(model):
    return tensor_shapes(config_of(model))


def published_tensors(release):
    lines = shared(f"checkpoints/{release}/tensors.tsv").read_text().splitlines()[1:]
    rows = [line.split("\t") for line in lines]
    return {name: Stored(dtype, tuple(json.loads(shape))) for name, dtype, shape in rows}


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    """A model's name -> a folder with its config.json."""

    def saved(model):
        config_of(model).save_pretrained(folder := tmp_path_factory.mktemp(model))
        return folder

    return saved


@pytest.fixture(scope="module")
def model(configs):
    return describe(configs("diffusiongemma"), {}, {})


@pytest.mark.parametrize("name", ["diffusiongemma", "gemma4", "assistant"])
def test_the_tensors_that_these_tests_list_are_the_published_ones(name):
    assert Listed(name).stored == published_tensors(name)


@pytest.mark.parametrize("name", ["gemma4", "gemma4-31b"])
def test_the_gemma4_settings_of_these_tests_are_the_published_ones(name, configs):
    ours, theirs = describe(configs(name), {}, {}), describe(shared(f"checkpoints/{name}"), {}, {})
    assert (ours.text, ours.vision) == (theirs.text, theirs.vision)


@pytest.mark.parametrize(
    "precision, gigabytes", [("q4", 17.2), ("q4-small", 16.3), ("q8", 28.6), ("full", 51.7)]
)
def test_the_exporter_asks_for_exactly_the_published_tensors(model, precision, gigabytes):
    tensors = Listed("diffusiongemma")
    plan = plan_bundle(Checkpoint(Source(name=""), model, b"", "", tensors), precision)
    assert tensors.asked == {name: stored.shape for name, stored in tensors.stored.items()}
    assert plan.size / 1e9 == pytest.approx(gigabytes, abs=0.06)


@pytest.mark.parametrize("release", ["nvfp4-nvidia", "nvfp4-redhat", "fp8-redhat"])
def test_a_quantised_release_decodes_to_the_published_tensors_and_none_is_unread(model, release):
    listed = published_tensors(f"diffusiongemma-{release}")
    places = {
        name.replace("{0..127}", str(expert)): Place(stored, Path(), 0, 0)
        for name, stored in listed.items()
        for expert in range(128 if "{" in name else 1)
    }
    tensors, plain = Decoded(places), Listed("diffusiongemma")
    assert {name: tensors.find(name, ()) for name in tensors.names()} == plain.stored
    plan = plan_bundle(Checkpoint(Source(name=""), model, b"", "", tensors), "q4")
    read = {p for region in plan.regions for s in region.sources for p in tensors.parts(s.name)}
    assert read == {name for name in places if not re.search(r"\.input_(global_)?scale$", name)}


def test_nvidias_own_settings_are_accepted(tmp_path):
    (tmp_path / "config.json").write_bytes(published("config.json"))
    shutil.copy(shared("checkpoints/diffusiongemma-nvfp4-nvidia/hf_quant_config.json"), tmp_path)
    with pytest.raises(ExportError, match=r"neither model\.safetensors nor"):
        read_checkpoint(tmp_path, Source(name=""))


def test_the_published_settings_are_read(tmp_path):
    model = describe(copy_published_files(tmp_path), {}, {})
    assert FULL_SIZE.model_copy(update={"tokens": model.tokens}) == model
    assert model.tokens.end == (1, 106, 50)
    assert (model.tokens.image_start, model.tokens.image, model.tokens.image_end) == (
        255999,
        258880,
        258882,
    )


def test_the_synthetic_benchmark_has_the_published_geometry(model):
    assert FULL_SIZE.model_copy(update={"tokens": model.tokens}) == model


def test_gemma4_and_its_assistant_are_read_whole(model, configs):
    target = describe(configs("gemma4"), {}, {})
    assert target.text == model.text.model_copy(update={"windowed_images": True})
    tensors = Listed("gemma4")
    plan = plan_bundle(Checkpoint(Source(name=""), target, b"", "", tensors), "q4")
    assert tensors.asked == {name: stored.shape for name, stored in tensors.stored.items()}
    assistant = describe_assistant(configs("assistant"))
    assert assistant == FULL_SIZE_DRAFTER
    tensors = Listed("assistant")
    drafter = DrafterCheckpoint(Source(name=""), assistant, tensors)
    for text in (target.text, model.text):
        assert plan_drafter(drafter, text, "q4", plan.embedding).size / 1e6 == pytest.approx(
            236, abs=1
        )
    assert tensors.asked == {name: stored.shape for name, stored in tensors.stored.items()}
