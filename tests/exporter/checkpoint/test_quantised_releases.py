"""Int4, NVFP4 and FP8 checkpoints decode as in compressed-tensors, and others are refused."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from gemkiln import ExportError
from gemkiln.store.opening import open_bundle
from gemkiln_export.checkpoint.folder import local_tensors
from gemkiln_export.export import export
from gemkiln_export.generated.tokenizer import TEMPLATE
from tests.support.published import shared
from tests.support.releases import RELEASES, write_release

EXPERT = "model.decoder.layers.1.experts.7.up_proj"
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}


@pytest.fixture(scope="module")
def releases(checkpoints, tmp_path_factory):
    return functools.cache(
        lambda name: write_release(name, checkpoints("wide"), tmp_path_factory.mktemp(name))
    )


@pytest.mark.parametrize("release", RELEASES)
def test_every_tensor_decodes_as_in_compressed_tensors(releases, checkpoints, release):
    ours, theirs, original = map(local_tensors, [*releases(release), checkpoints("wide")])
    assert set(ours.names()) == set(theirs.names()) == set(original.names())
    assert ours.is_nvfp4 == release.startswith("nvfp4")
    for name in ours.names():
        found, expected = (tensors.read(name).astype(np.float32) for tensors in (ours, theirs))
        # ModelOpt multiplies by a rounded inverse, which now and then tips a rounding to bf16.
        np.testing.assert_allclose(found, expected, rtol=2**-7 * (release == "nvfp4-nvidia"))
        assert np.mean(found != expected) < 0.02
        np.testing.assert_array_equal(ours.read(name, slice(1, 3)), found[1:3])
        if ".experts." in name:
            error = found - original.read(name).astype(np.float32)
            assert 0.01 < np.linalg.norm(error) / np.linalg.norm(found) < 0.12


@pytest.mark.parametrize("release, precision", [("nvfp4-redhat", "q4"), ("fp8-redhat", "full")])
def test_a_release_gives_the_bundle_of_its_decoded_weights(
    releases, tmp_path, caplog, release, precision
):
    one, other = (export(str(f), tmp_path / f.name, precision) for f in releases(release))
    assert one.files == other.files
    assert caplog.text.count("rounds it twice") == (precision == "q4")


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda t: t.pop(f"{EXPERT}.weight_global_scale"), f"{EXPERT} is quantised as .* neither"),
        (lambda t: t.pop(f"{EXPERT}.weight_scale"), f"lacks the tensor {EXPERT}.weight"),
        (lambda t: t.update({f"{EXPERT}.weight_zero_point": torch.ones(1)}), "no use for.*zero"),
        (lambda t: t[f"{EXPERT}.weight_global_scale"].zero_(), "gate_up_proj holds NaN"),
        (
            lambda t: t.update(
                {f"{EXPERT}.weight_scale": t[f"{EXPERT}.weight_scale"][:, ::2].clone()}
            ),
            r"weight_scale F8_E4M3 \[32, 4\]",
        ),
    ],
    ids=["no global scale", "no scale", "zero point", "zero scale", "groups of 32"],
)
def test_a_faulty_release_is_refused(releases, tmp_path, edit, message):
    source = shutil.copytree(releases("nvfp4-redhat")[0], tmp_path / "source")
    tensors = {name: t.clone() for name, t in load_file(source / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, source / "model.safetensors")
    with pytest.raises(ExportError, match=message):
        export(str(source), tmp_path / "bundle", "q4")


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": weights}}}


@pytest.mark.parametrize(
    "field, settings, name",
    [
        *(("quantization_config", {"quant_method": m}, m) for m in ("awq", "gptq", "fp8", "mxfp4")),
        ("quantization_config", {"quant_algo": "W4A8_AWQ"}, "ModelOpt's W4A8_AWQ"),
        (
            "quantization_config",
            compressed(type="int", num_bits=4, strategy="group", group_size=128),
            "compressed-tensors int4 by group of 128",
        ),
        ("quantization_config", compressed(**INT4, symmetric=False), "asymmetric int4"),
        ("quantization_config", compressed(**INT4, actorder="group"), "reordered"),
        ("quantization_config", compressed(type="float", num_bits=8, strategy="block"), "by block"),
        ("quantization_config", compressed() | {"transform_config": {"a": 1}}, "a transform"),
        ("quantization_config", "yes", "settings that cannot be read"),
        ("quantization", {"bits": 4, "group_size": 64}, "MLX"),
    ],
)
def test_another_scheme_is_refused_by_name(tmp_path, field, settings, name):
    config = {"model_type": "diffusion_gemma", field: settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ExportError, match=f"quantised with .*{name}.*NVFP4 or FP8"):
        export(str(tmp_path), tmp_path / "bundle", "q4")


@pytest.mark.parametrize("template", ["ours", "published"])
def test_gemma_4s_template_is_warned_of_and_can_be_replaced(
    checkpoints, tmp_path, caplog, template
):
    source = shutil.copytree(checkpoints(), tmp_path / "source")
    wrong, right = TEMPLATE + r"{{- '<|channel>thought\n<channel|>' -}}", TEMPLATE
    if template == "published":
        wrong, right = (
            shared(f"checkpoints/{model}/chat_template.jinja").read_text()
            for model in ("gemma4", "diffusiongemma")
        )
    (source / "chat_template.jinja").write_text(wrong)
    export(str(source), tmp_path / "as it is", "q4")
    assert "Gemma 4's chat template" in caplog.text
    caplog.clear()
    (tmp_path / "right.jinja").write_text(right)
    export(str(source), tmp_path / "mended", "q4", template=tmp_path / "right.jinja")
    assert (open_bundle(tmp_path / "mended").folder / "chat_template.jinja").read_text() == right
    (source / "chat_template.jinja").write_text(right)
    export(str(source), tmp_path / "sound", "q4")
    assert "Gemma 4" not in caplog.text
    for name, message in (("absent", "Cannot read"), ("source/tokenizer_config.json", "damaged")):
        with pytest.raises(ExportError, match=message):
            export(str(source), tmp_path / "never", "q4", template=tmp_path / name)
