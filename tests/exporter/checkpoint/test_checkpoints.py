"""Checkpoints as they come: other layouts give the same bundle, and faults one clear message."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from gemkiln import ExportError
from gemkiln.store.opening import open_bundle
from gemkiln_export.export import export

NORM = "model.decoder.layers.1.input_layernorm.weight"
EXPERTS = "model.decoder.layers.2.experts.down_proj"
TABLE = "model.decoder.embed_tokens.weight"


@pytest.fixture
def source(checkpoints, tmp_path):
    return shutil.copytree(checkpoints("plain"), tmp_path / "source")


def edit_tensors(source, edit):
    tensors = {k: v.clone() for k, v in load_file(source / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, source / "model.safetensors")


def edit_json(path, edit):
    fields = json.loads(path.read_text())
    edit(fields)
    path.write_text(json.dumps(fields))


def assert_refused(source, message, tmp_path):
    before = set(tmp_path.iterdir())
    with pytest.raises(ExportError, match=message):
        export(str(source), tmp_path / "new" / "bundle", "q4")
    assert set(tmp_path.iterdir()) == before


def assert_same_bundle(source, expected):
    manifest = export(str(source), source.parent / "bundle", "full")
    assert manifest.files == open_bundle(expected).manifest.files


def test_the_manifest_records_format_source_and_precision(bundles, checkpoints):
    manifest = json.loads((bundles("plain", "q8") / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["precision"]) == (4, "q8")
    assert manifest["source"]["name"] == str(checkpoints("plain"))
    assert {*manifest["files"], "manifest.json"} == {
        p.name for p in bundles("plain", "q8").iterdir()
    }


def test_the_published_spelling_of_the_config_gives_the_same_bundle(source, bundles):
    def respell(config):
        del config["text_config"]["per_layer_config"]
        config["text_config"] |= {"global_head_dim": 32, "num_global_key_value_heads": 1}

    edit_json(source / "config.json", respell)
    assert_same_bundle(source, bundles())


def test_equal_copies_of_tied_weights_give_the_same_bundle(source, bundles):
    def duplicate(tensors):
        tensors["lm_head.weight"] = tensors[TABLE].clone()
        tensors[NORM.replace("decoder", "encoder.language_model")] = tensors[NORM].clone()

    edit_tensors(source, duplicate)
    assert_same_bundle(source, bundles())


def test_a_template_in_the_tokenizer_config_and_no_generation_config(source, bundles):
    template = source / "chat_template.jinja"
    edit_json(
        source / "tokenizer_config.json", lambda c: c.update(chat_template=template.read_text())
    )
    template.unlink()
    (source / "generation_config.json").unlink()
    assert_same_bundle(source, bundles())


def test_denoising_defaults_come_from_the_checkpoint(source, tmp_path):
    settings = {"max_denoising_steps": 9, "t_min": 0.0, "sampler_config": {"entropy_bound": 0.5}}
    edit_json(source / "generation_config.json", lambda config: config.update(settings))
    export(str(source), tmp_path / "bundle", "q4")
    denoising = open_bundle(tmp_path / "bundle").model.denoising
    assert (denoising.max_steps, denoising.min_temperature, denoising.entropy_bound) == (9, 0, 0.5)


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda shard: shard.unlink(), r"missing 1 of its \d shards: model-00002"),
        (lambda shard: os.truncate(shard, shard.stat().st_size - 1), "model-00002.* is truncated"),
        (lambda shard: os.truncate(shard, 0), r"model-00002.* is truncated or damaged \(0 bytes"),
        (lambda shard: shard.write_text("version https://git-lfs..."), "Run `git lfs pull`"),
    ],
    ids=["missing", "truncated", "empty", "pointer"],
)
def test_a_bad_shard(checkpoints, tmp_path, damage, message):
    sharded = shutil.copytree(checkpoints("wide"), tmp_path / "source")
    damage(next(sharded.glob("model-00002-*")))
    assert_refused(sharded, message, tmp_path)


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda t: t.pop(NORM), f"lacks the tensor {NORM}"),
        (lambda t: t.update({NORM: torch.ones(63)}), rf"{NORM} has shape \[63\] where .* \[64\]"),
        (lambda t: t.update({NORM: t[NORM].to(torch.float8_e4m3fn)}), "stored as F8_E4M3"),
        (lambda t: t.update({"model.lora_A": torch.ones(1)}), "no use for: model.lora_A"),
        (lambda t: t.update({"lm_head.weight": t[TABLE] + 1}), "lm_head.weight differs"),
        (lambda t: t[EXPERTS][7, 0, 0].fill_(torch.nan), f"{EXPERTS} holds NaN"),
    ],
    ids=["missing", "misshapen", "fp8", "extra", "untied", "nan"],
)
def test_a_bad_tensor(source, tmp_path, edit, message):
    edit_tensors(source, edit)
    assert_refused(source, message, tmp_path)


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda c: c.update(model_type="mistral"), "of type 'mistral'"),
        (lambda c: c.update(quantization_config={"bits": 4}), "already quantised"),
        (lambda c: c["text_config"].update(attention_bias=True), "attention_bias to True"),
        (
            lambda c: c["text_config"].update(hidden_activation="silu"),
            "hidden_activation to 'silu'",
        ),
        (lambda c: c["vision_config"].update(use_clipped_linears=True), "use_clipped_linears"),
        (lambda c: c["text_config"].update(hidden_size="wide"), "cannot be used.*hidden_size"),
        (lambda c: c["text_config"].update(vocab_size=100), "the model has only 100"),
        (lambda c: c["vision_config"].update(num_hidden_layers=1), "no use for: .*layers.1.* more"),
    ],
)
def test_a_bad_config(source, tmp_path, edit, message):
    edit_json(source / "config.json", edit)
    assert_refused(source, message, tmp_path)


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{", "config.json is not valid JSON"),
        ("model.safetensors", None, "neither model.safetensors nor"),
        ("tokenizer.json", None, "tokenizer.json is missing"),
        ("tokenizer.json", "{}", "tokenizer.json is damaged"),
        ("chat_template.jinja", None, "chat_template.jinja is missing"),
        ("chat_template.jinja", "{% if", "chat template .* is damaged"),
        ("adapter_model.safetensors", "", "adapter_model.safetensors is not one of the .* shards"),
        ("preprocessor_config.json", '{"do_normalize": true}', "do_normalize to True"),
    ],
)
def test_a_bad_file(source, tmp_path, name, content, message):
    (source / name).unlink() if content is None else (source / name).write_text(content)
    assert_refused(source, message, tmp_path)


def test_gguf_as_a_file_under_any_name_or_in_a_folder(tmp_path):
    (tmp_path / "download").mkdir()
    for name in ("download/model-Q4_K_M.gguf", "blob"):
        (tmp_path / name).write_bytes(b"GGUF\x03\0\0\0")
    for name in ("download/model-Q4_K_M.gguf", "blob", "download"):
        assert_refused(tmp_path / name, "GGUF format.*safetensors", tmp_path)


def test_what_is_no_checkpoint(source, bundles, tmp_path):
    assert_refused(tmp_path / "absent", "does not exist", tmp_path)
    assert_refused(source / "model.safetensors", "Name the checkpoint's folder", tmp_path)
    assert_refused(bundles(), "is a bundle", tmp_path)
