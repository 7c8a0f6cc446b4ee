import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from gemkiln import GemkilnError
from gemkiln.cli.main import app
from gemkiln.diagnostics.recording import Recorder
from gemkiln.runner.canvas_head import CanvasHead
from gemkiln_export.export import export
from gemkiln_export.reference.replay import replay
from gemkiln_export.reference.streamed import streamed_model
from gemkiln_export.weights import quantize
from tests.support import small_models


def verify(bundle, source, *options):
    return CliRunner().invoke(app, ["verify", str(bundle), "--against", str(source), *options])


@pytest.mark.parametrize("geometry", small_models.GEOMETRIES)
def test_the_streamed_reference_is_the_whole_model(bundles, checkpoints, geometry):
    with Recorder(bundles(geometry)) as recorder:
        picture = small_models.picture(9, 7)
        run = recorder.record("Hi", [picture], image_tokens=70, max_steps=2, max_tokens=90, seed=0)
    with streamed_model(checkpoints(geometry)) as model:
        streamed = replay(model, run)
        assert not hasattr(model.model.decoder.layers[0].self_attn.q_proj, "weight")
    whole = replay(small_models.oracle(checkpoints(geometry)), run)
    np.testing.assert_allclose(streamed.entropy, whole.entropy, atol=1e-3)


@pytest.mark.parametrize(
    "geometry", ["plain", "ragged", pytest.param("wide", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("precision", ["full", "q8", "q4"])
def test_a_bundle_verifies_against_its_source(bundles, checkpoints, geometry, precision):
    result = verify(
        bundles(geometry, precision), checkpoints(geometry), "--json", "--canvases", "8"
    )
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert (report["canvases"], report["steps"], report["faults"]) == (8, 24, [])
    assert ("plain_rounding" in report["errors"]) == (precision != "full")


@pytest.mark.parametrize("precision", ["full", "q8", "q4"])
def test_other_weights_fail_after_the_figures_are_shown(bundles, tmp_path, precision):
    result = verify(bundles("plain", precision), small_models.save("plain", tmp_path, seed=1))
    assert "largest entropy error" in result.stdout
    assert isinstance(result.exception, GemkilnError)
    assert "does not match" in str(result.exception)


def test_a_worse_quantiser_fails(checkpoints, tmp_path, monkeypatch):
    monkeypatch.setattr(quantize, "INT4_REACHES", (4.0,))
    export(str(checkpoints("wide")), tmp_path / "coarse", "q4")
    assert "its states are further" in str(
        verify(tmp_path / "coarse", checkpoints("wide")).exception
    )


def test_a_fault_in_the_head_alone_fails(bundles, checkpoints, monkeypatch):
    sample = CanvasHead.sample
    monkeypatch.setattr(
        CanvasHead, "sample", lambda self, hidden, rows: sample(self, hidden / 2, rows)
    )
    result = verify(bundles("wide", "q4"), checkpoints("wide"), "--steps", "1")
    assert "its entropies are further" in str(result.exception)


def test_a_wrong_router_or_soft_embedding_fails(bundles, checkpoints, tmp_path, monkeypatch):
    source = shutil.copytree(checkpoints("plain"), tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    # Routes are followed and weights nearly even, so only the routers' own choices can tell.
    name = "model.decoder.layers.2.router.proj.weight"
    tensors[name] = tensors[name] * 1e-3
    save_file(tensors, source / "model.safetensors")
    export(str(source), tmp_path / "bundle", "q8")
    save_file(tensors | {name: -tensors[name]}, source / "model.safetensors")
    first_steps = ["--canvases", "6", "--steps", "1"]  # later ones are too noisy to be sure of
    assert "its routes are further" in str(
        verify(tmp_path / "bundle", source, *first_steps).exception
    )
    monkeypatch.setattr("gemkiln.bundle.contract.DROPPED_MASS", 1.0)
    assert "its states are further" in str(
        verify(bundles("plain", "q8"), checkpoints("plain")).exception
    )


def test_another_template_is_refused(bundles, checkpoints, tmp_path):
    source = shutil.copytree(checkpoints("plain"), tmp_path / "source")
    (source / "chat_template.jinja").write_text(
        "{% generation %}{{ messages }}{%- endgeneration %}"
    )
    assert "another chat_template.jinja" in str(verify(bundles("plain"), source).exception)


def test_another_geometry_is_refused_by_name(bundles, checkpoints):
    result = verify(bundles("plain"), checkpoints("wide"))
    assert "another model: its text settings differ in width" in str(result.exception)


@pytest.mark.parametrize(
    "geometry, precision",
    [("gemma4-plain", "full"), ("gemma4-ragged", "q8"), ("gemma4-wide", "q4"), ("plain", "q4")],
)
def test_autoregressive_mode_verifies(bundles, checkpoints, tmp_path, geometry, precision):
    options = ["--json", *(["--mode", "autoregressive"] if geometry == "plain" else [])]
    result = verify(bundles(geometry, precision), checkpoints(geometry), *options, "--seed", "1")
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)["tokens"] > 30
    other = verify(bundles(geometry, precision), small_models.save(geometry, tmp_path, 1), *options)
    assert "does not match" in str(other.exception)
