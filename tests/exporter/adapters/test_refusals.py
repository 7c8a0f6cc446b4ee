"""What is no plain LoRA of this model is refused by name, and changes nothing."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from gemkiln import ExportError
from gemkiln_export.add_adapter import find_adapter
from gemkiln_export.export import export
from tests.support.adapters import save_adapter
from tests.support.tools import in_process

QUERY = "base_model.model.model.decoder.layers.0.self_attn.q_proj"


@pytest.fixture
def refused(checkpoints, tmp_path):
    def check(adapter, message, geometry="plain"):
        with pytest.raises(ExportError, match=message):
            export(str(checkpoints(geometry)), tmp_path / "bundle", "q4", adapter=str(adapter))
        assert not (tmp_path / "bundle").exists()

    return check


@pytest.fixture
def copy(adapters, tmp_path):
    return shutil.copytree(adapters(), tmp_path / "copy")


def reconfigure(adapter, **settings):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"use_dora": True}, "uses DoRA"),
        ({"lora_bias": True}, "uses biases"),
        ({"modules_to_save": ["pre_norm"]}, r"modules_to_save.*pre_norm\.weight"),
        ({"target_modules": ["embed_tokens"]}, "embedding table or the head"),
        ({"target_modules": ["lm_head"]}, "embedding table or the head"),
        ({"init_lora_weights": "pissa"}, "started with pissa"),
    ],
)
def test_other_kinds_that_peft_saves(refused, checkpoints, tmp_path, settings, message):
    refused(save_adapter(checkpoints("plain"), tmp_path / "other", "decoder", **settings), message)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"peft_type": "IA3"}, "of the kind IA3"),
        ({"alora_invocation_tokens": [5]}, "activated LoRA"),
        ({"layer_replication": [[0, 2]]}, "replicated layers"),
        ({"use_tomorrows_lora": True}, "sets use_tomorrows_lora"),
        ({"r": 8}, r"shape \[4, \d+\].*a rank of 8"),
        ({"r": 0}, "no valid r"),
        ({"lora_alpha": "much"}, "no valid lora_alpha"),
        ({"rank_pattern": {"(": 2}}, "no valid rank_pattern"),
    ],
)
def test_settings(refused, copy, settings, message):
    reconfigure(copy, **settings)
    refused(copy, message)


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda t: t.pop(f"{QUERY}.lora_B.weight"), "no matrix of floats .*lora_B"),
        (lambda t: t[f"{QUERY}.lora_A.weight"].fill_(float("nan")), "lora_A.weight holds NaN"),
        (lambda t: t.update({f"{QUERY}.gain": t[f"{QUERY}.lora_A.weight"] + 1}), "more than LoRA"),
        (
            lambda t: t.update({k.replace(".model.decoder", ""): t.pop(k) for k in [*t]}),
            "only a part",
        ),
        (lambda t: t.clear(), "holds no tensors"),
    ],
)
def test_tensors(refused, copy, edit, message):
    tensors = {k: t.clone() for k, t in load_file(copy / "adapter_model.safetensors").items()}
    edit(tensors)
    save_file(tensors, copy / "adapter_model.safetensors")
    refused(copy, message)


def test_an_adapter_of_another_model(refused, adapters):
    refused(adapters(), "shape .* Use the model that it was trained on", "ragged")
    refused(adapters(), "has no such matrix", "gemma4-plain")
    refused(adapters("both", "gemma4-plain"), "adapts model.language_model.* no such matrix")


def test_a_folder_that_is_not_whole(refused, copy, checkpoints):
    refused("nowhere", "does not exist")
    refused(checkpoints("plain"), "has no adapter_config.json")
    weights = copy / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    refused(copy, "truncated")
    weights.rename(copy / "adapter_model.bin")
    refused(copy, "adapter_model.bin, load it with PEFT")


def test_an_adapter_names_its_base(copy):
    reconfigure(copy, base_model_name_or_path="org/base", revision="v2")
    adapter = find_adapter(str(copy))
    assert (adapter.base, adapter.base_revision) == ("org/base", "v2")


def test_mistakes_on_the_command_line_name_their_remedy(
    adapted, adapters, bundles, checkpoints, tmp_path
):
    def refusal(*arguments):
        return in_process(*arguments, expect=1).stderr

    tuned, flag, against = adapted(), ["--adapter", adapters()], ["--against", checkpoints("plain")]
    assert "give it as --adapter" in refusal("export", adapters(), "-o", tmp_path / "new")
    assert f"export {tuned} --adapter" in refusal(
        "export", checkpoints("plain"), "-o", tuned, *flag
    )
    assert "Leave out --precision" in refusal("export", tuned, *flag, "--precision", "q8")
    assert "contradict" in refusal("export", tuned, *flag, "--no-adapter")
    assert "takes no adapter" in refusal("export", "starter", *flag)
    assert "Name it with --adapter" in refusal("verify", tuned, *against)
    assert "has no adapter" in refusal("verify", bundles(), *against, *flag)
    with_config = shutil.copytree(adapters(), tmp_path / "with config")
    shutil.copy(checkpoints("plain") / "config.json", with_config)
    assert "give it as --adapter" in refusal("export", with_config, "-o", tmp_path / "new")
    both = shutil.copytree(checkpoints("plain"), tmp_path / "both")
    shutil.copytree(adapters(), both, dirs_exist_ok=True)
    assert "name that with --adapter" in refusal("export", both, "-o", tmp_path / "new")
