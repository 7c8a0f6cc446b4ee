import json

import pytest

from gemkiln.bundle.manifest import Source
from gemkiln_export.checkpoint.config import describe
from gemkiln_export.checkpoint.folder import Checkpoint
from gemkiln_export.checkpoint.tensors import Stored
from gemkiln_export.export import plan_bundle
from gemkiln_export.generated.geometry import FULL_SIZE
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


def test_the_published_settings_are_read(model):
    assert model.tokens.end == (1, 106, 50)
    assert (model.tokens.image_start, model.tokens.image, model.tokens.image_end) == (
        255999,
        258880,
        258882,
    )


def test_the_synthetic_benchmark_has_the_published_geometry(model):
    assert FULL_SIZE.model_copy(update={"tokens": model.tokens}) == model
