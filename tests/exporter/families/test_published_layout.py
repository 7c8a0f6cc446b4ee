import functools
import json
import math
import re
import shutil
from pathlib import Path

import pytest

from gemkiln import ExportError
from gemkiln.bundle.manifest import Source
from gemkiln_export.checkpoint.decoding import Decoded
from gemkiln_export.checkpoint.folder import Checkpoint
from gemkiln_export.checkpoint.tensors import Place, Stored
from gemkiln_export.drafters.assistant.checkpoint import DrafterCheckpoint
from gemkiln_export.drafters.assistant.config import describe_assistant
from gemkiln_export.families.gemma.config import describe
from gemkiln_export.generated.geometry import FULL_SIZE, FULL_SIZE_DRAFTER
from gemkiln_export.plan import plan_bundle, plan_drafter
from gemkiln_export.pull.stages import plan_stages
from gemkiln_export.reading import read_checkpoint
from tests.support.tools import shared


class Listed:
    """The published tensor list, which records what it is asked for and has no weights to read."""

    def __init__(self, path):
        rows = [line.split("\t") for line in path.read_text().splitlines()[1:]]
        self.stored = {name: Stored(dtype, tuple(json.loads(shape))) for name, dtype, shape in rows}
        self.asked = {}

    def names(self):
        return self.stored.keys()

    def find(self, name, due):
        self.asked[name] = due
        return self.stored.get(name)


@pytest.fixture(scope="module")
def model():
    return describe(shared("checkpoints/diffusiongemma"), {}, {})


@pytest.mark.parametrize("precision, gigabytes", [("q4", 16.7), ("q8", 28.2), ("full", 51.7)])
def test_the_exporter_asks_for_exactly_the_published_tensors(model, precision, gigabytes):
    tensors = Listed(shared("checkpoints/diffusiongemma/tensors.tsv"))
    plan = plan_bundle(Checkpoint(Source(name=""), model, b"", "", tensors), precision)
    assert tensors.asked == {name: stored.shape for name, stored in tensors.stored.items()}
    assert plan.size / 1e9 == pytest.approx(gigabytes, abs=0.06)


@pytest.mark.parametrize("release", ["nvfp4-nvidia", "nvfp4-redhat", "fp8-redhat"])
def test_a_quantised_release_decodes_to_the_published_tensors_and_none_is_unread(model, release):
    listed = Listed(shared(f"checkpoints/diffusiongemma-{release}/tensors.tsv")).stored
    places = {
        name.replace("{0..127}", str(expert)): Place(stored, Path(), 0, 0)
        for name, stored in listed.items()
        for expert in range(128 if "{" in name else 1)
    }
    tensors, published = Decoded(places), Listed(shared("checkpoints/diffusiongemma/tensors.tsv"))
    assert {name: tensors.find(name, ()) for name in tensors.names()} == published.stored
    plan = plan_bundle(Checkpoint(Source(name=""), model, b"", "", tensors), "q4")
    read = {p for region in plan.regions for s in region.sources for p in tensors.parts(s.name)}
    assert read == {name for name in places if not re.search(r"\.input_(global_)?scale$", name)}


def test_nvidias_own_settings_are_accepted(tmp_path):
    shutil.copy(shared("checkpoints/diffusiongemma/config.json"), tmp_path)
    shutil.copy(shared("checkpoints/diffusiongemma-nvfp4-nvidia/hf_quant_config.json"), tmp_path)
    with pytest.raises(ExportError, match=r"neither model\.safetensors nor"):
        read_checkpoint(tmp_path, Source(name=""))


@pytest.mark.parametrize("order", ["by name", "by layer"])
def test_pulling_the_26b_in_shards_of_5_gb_keeps_little_beside_one(model, order):
    listed = Listed(shared("checkpoints/diffusiongemma/tensors.tsv")).stored
    padded = functools.partial(re.sub, r"\d+", lambda number: number[0].zfill(2))
    shards, places = [], {}
    for name in sorted(listed, key=padded if order == "by layer" else None):
        size = 2 * math.prod(listed[name].shape)
        if not shards or shards[-1] + size > 5e9:
            shards.append(0)
        places[name] = Place(listed[name], Path(str(len(shards))), shards[-1], size)
        shards[-1] += size
    tensors, paths = Decoded(places), list(dict.fromkeys(p.path for p in places.values()))
    plan = plan_bundle(Checkpoint(Source(name=""), model, b"", "", tensors), "q4")
    stages = plan_stages(paths, places, tensors, plan.regions)
    assert sum(len(stage.regions) for stage in stages) == len(plan.regions)
    assert sum(places[name].size for stage in stages for name in stage.kept) < 5e9


def test_the_published_settings_are_read(model):
    assert model.tokens.end == (1, 106, 50)
    assert (model.tokens.image_start, model.tokens.image, model.tokens.image_end) == (
        255999,
        258880,
        258882,
    )


def test_the_synthetic_benchmark_has_the_published_geometry(model):
    assert FULL_SIZE.model_copy(update={"tokens": model.tokens}) == model


def test_gemma4_and_its_assistant_are_read_whole(model):
    target = describe(shared("checkpoints/gemma4"), {}, {})
    assert target.text == model.text.model_copy(update={"windowed_images": True})
    tensors = Listed(shared("checkpoints/gemma4/tensors.tsv"))
    plan = plan_bundle(Checkpoint(Source(name=""), target, b"", "", tensors), "q4")
    assert tensors.asked == {name: stored.shape for name, stored in tensors.stored.items()}
    assistant = describe_assistant(shared("checkpoints/assistant"))
    assert assistant == FULL_SIZE_DRAFTER
    tensors = Listed(shared("checkpoints/assistant/tensors.tsv"))
    drafter = DrafterCheckpoint(Source(name=""), assistant, tensors)
    for text in (target.text, model.text):
        assert plan_drafter(drafter, text, "q4", plan.embedding).size / 1e6 == pytest.approx(
            236, abs=1
        )
    assert tensors.asked == {name: stored.shape for name, stored in tensors.stored.items()}
