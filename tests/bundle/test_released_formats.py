"""Bundles that released versions wrote must keep running. Never write these files again.

Each archive holds tiny models with generated weights, and what they gave for the requests below:
format 1 a DiffusionGemma at `q4` and `full`, and format 2 a Gemma 4 with a drafter at `full`.
Format 3 is a DiffusionGemma with a drafter at `q4` for CUDA, as the emulated GPU ran it, and
format 4 such a model for each target.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from gemkiln import Appliance, Step


def first_step(bundle):
    with Appliance(bundle) as appliance:
        picture = Image.new("RGB", (30, 20), "teal")
        events = appliance.stream(
            "Hello", [picture], image_tokens=70, seed=1, max_steps=1, max_tokens=1
        )
        return next(event for event in events if isinstance(event, Step))


# At q4, instruction sets round some activations differently, and routers then choose differently.
@pytest.mark.parametrize("precision, agreement", [("full", 1.0), ("q4", 0.8)])
def test_format_1_gives_what_it_gave(tmp_path, precision, agreement):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    expected = json.loads((tmp_path / f"{precision}.json").read_text())
    step = first_step(tmp_path / precision)
    assert step.canvas == expected["canvas"]
    assert np.mean(np.equal(step.draft, expected["draft"])) >= agreement
    if precision == "full":
        np.testing.assert_allclose(step.entropy, expected["entropy"], atol=1e-3)


def drafted_reply(bundle):
    with Appliance(bundle) as appliance:
        picture = Image.new("RGB", (30, 20), "teal")
        reply = appliance.chat(
            "Hello",
            [picture],
            image_tokens=70,
            seed=1,
            max_tokens=60,
            draft_tokens=2,
            temperature=9,
            top_k=0,
        )
    return {"tokens": reply.token_ids, "accepted": reply.stats.drafts.accepted}


def test_format_2_gives_what_it_gave(tmp_path):
    with tarfile.open(Path(__file__).with_name("format-2.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    assert drafted_reply(tmp_path / "full") == json.loads((tmp_path / "full.json").read_text())


# Another processor sums in another order, which can move a value in bf16 and then a router.
@pytest.mark.parametrize("version, name", [(3, "q4"), (4, "cuda"), (4, "cpu")])
def test_formats_3_and_4_give_what_they_gave(tmp_path, either_gpu, version, name):
    with tarfile.open(Path(__file__).with_name(f"format-{version}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    expected = json.loads((tmp_path / f"{name}.json").read_text())
    step = first_step(tmp_path / name)
    assert step.canvas == expected["canvas"]
    assert np.mean(np.equal(step.draft, expected["draft"])) >= 0.8
    with Appliance(tmp_path / name) as appliance:
        reply = appliance.chat("Hello", mode="autoregressive", max_tokens=4, draft_tokens=2, seed=1)
    assert reply.stats.drafts.drafted
