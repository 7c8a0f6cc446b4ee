"""The pull of a model of the published size, planned from its list of tensors."""

import json
import math
import random
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import pytest

from gemkiln.bundle.manifest import Source
from gemkiln_export.checkpoint.decoding import Decoded
from gemkiln_export.checkpoint.folder import Checkpoint
from gemkiln_export.checkpoint.tensors import ELEMENTS, Place, Stored
from gemkiln_export.families.gemma.config import describe
from gemkiln_export.plan import plan_bundle
from gemkiln_export.pull.schedule import plan_steps, size_of
from tests.support.published import shared
from tests.support.real_width import config_of, tensor_shapes


def listed(release):
    if release in ("diffusiongemma", "gemma4-31b"):
        return {name: Stored("BF16", s) for name, s in tensor_shapes(config_of(release)).items()}
    lines = shared(f"checkpoints/{release}/tensors.tsv").read_text().splitlines()[1:]
    return {
        name.replace("{0..127}", str(expert)): Stored(dtype, tuple(json.loads(shape)))
        for name, dtype, shape in (line.split("\t") for line in lines)
        for expert in range(128 if "{" in name else 1)
    }


def laid_out(tensors, order, shard_size):
    """As safetensors saves them, unless shuffled: the widest types first, and then by name."""
    width = {name: np.dtype(ELEMENTS[stored.dtype]).itemsize for name, stored in tensors.items()}
    names = sorted(tensors, key=lambda name: (-width[name], tensors[name].dtype, name))
    if order == "shuffled":
        random.Random(0).shuffle(names)
    sizes, places = [0], {}
    for name in names:
        size = width[name] * math.prod(tensors[name].shape)
        if sizes[-1] + size > shard_size:
            sizes.append(0)
        places[name] = Place(tensors[name], Path(str(len(sizes))), sizes[-1], size)
        sizes[-1] += size
    return places


@pytest.mark.parametrize(
    "release, order, shard_size, precision",
    [
        ("diffusiongemma", "saved", 50e9, "q4"),
        ("gemma4-31b", "saved", 100e9, "q4"),
        ("diffusiongemma", "shuffled", 100e9, "q4"),
        ("diffusiongemma-nvfp4-nvidia", "saved", 50e9, "q8"),
        ("diffusiongemma-fp8-redhat", "shuffled", 5e9, "q4"),
    ],
)
def test_a_pull_needs_its_bundle_and_under_10_gb(release, order, shard_size, precision, tmp_path):
    config_of(release if release == "gemma4-31b" else "diffusiongemma").save_pretrained(tmp_path)
    model = describe(tmp_path, {}, {})
    places = laid_out(listed(release), order, shard_size)
    tensors, paths = Decoded(places), list(dict.fromkeys(p.path for p in places.values()))
    plan = plan_bundle(Checkpoint(Source(name=""), model, b"", "", tensors), precision)
    steps = plan_steps(paths, places, tensors, plan.regions)
    assert sum(len(step.regions) for step in steps) == len(plan.regions)
    written = accumulate(step.written for step in steps)
    peak = max(size + size_of(step.held) for size, step in zip(written, steps, strict=True))
    assert peak - plan.size < 9.5e9
    requests = [*steps[0].held, *(p for a, b in pairwise(steps) for p in b.held - a.held)]
    whole = sum(place.size for place in places.values())
    assert size_of(set(requests)) == whole
    assert max(part.size for part in requests) <= 60e6
    if order == "saved":
        assert size_of(requests) == whole
        assert len(requests) < 1500  # the hub limits the rate of requests
