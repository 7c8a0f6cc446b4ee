"""Small Llamas and hybrids against transformers."""

import json
import shutil
from contextlib import nullcontext

import numpy as np
import pytest

from gemkiln import Appliance, RawPrompt
from gemkiln.backends.cuda import selftest
from gemkiln.errors import ExportError, GemkilnError
from gemkiln.store.opening import open_bundle
from gemkiln_export.export import export
from gemkiln_export.reference.verification import Trial, compare
from tests.support import small_llamas

IDS = np.random.default_rng(0).integers(256, size=150).tolist()
FAULT = {selftest.DELTA_NET: "it is wrong"}


def scores(model, ids=IDS):
    reply = model.chat(RawPrompt(ids, scored=True), max_tokens=0, logprobs=True)
    return np.array([entry.logprob for entry in reply.prompt_logprobs])


def due_scores(checkpoint, dtype="float32"):
    return small_llamas.log_probabilities(checkpoint, IDS, dtype)[range(len(IDS) - 1), IDS[1:]]


@pytest.mark.parametrize("name", small_llamas.TEXT)
def test_logits_and_greedy_text_in_any_chunking(name, llama_checkpoint, llama_bundle):
    found = []
    for chunk_tokens in (512, 19, 1):
        with Appliance(llama_bundle(name), context=512, chunk_tokens=chunk_tokens) as model:
            found.append(scores(model))
            reply = model.chat("Hello there", temperature=0, max_tokens=40)
        ids = [*reply.prompt_ids, *reply.token_ids]
        best = small_llamas.log_probabilities(llama_checkpoint(name), ids).argmax(1)
        assert reply.token_ids == best[-41:-1].tolist()
    np.testing.assert_allclose(found[0], due_scores(llama_checkpoint(name)), atol=2e-4)
    assert all(np.array_equal(found[0], other) for other in found)


@pytest.mark.parametrize("precision", ["full", "q8", "q4", "q4-small"])
@pytest.mark.parametrize("name", ["llama", "untied", "hybrid"])
def test_verify_passes(name, precision, any_target, llama_checkpoint, llama_bundle):
    bundle = open_bundle(llama_bundle(name, precision, any_target))
    run = Trial(None, [], None, canvases=1, steps=1, tokens=32, seed=0).record(bundle)
    quietly = lambda _: nullcontext(lambda *_: None)  # noqa: E731
    report = compare(bundle, run, llama_checkpoint(name), None, quietly, own_routes=False)
    assert not report["faults"]
    assert report["tokens"] > 8


def test_a_hybrid_on_a_gpu(llama_checkpoint, llama_bundle, either_gpu, monkeypatch):
    """Over a whole prompt its error is no more than twice that of transformers' own bf16."""
    checkpoint, bundle = llama_checkpoint("hybrid"), llama_bundle("hybrid", "full", "cuda")
    due = due_scores(checkpoint)
    allowed = 2 * np.abs(due_scores(checkpoint, "bfloat16") - due).mean()
    with Appliance(bundle, "cuda", context=512, slots=2, chunk_tokens=40) as model:
        assert np.abs(scores(model) - due).mean() < allowed
    monkeypatch.setattr(selftest, "self_test", lambda _, names: dict.fromkeys(names) | FAULT)
    with pytest.raises(GemkilnError, match="needs the DeltaNet kernel"):
        Appliance(bundle, "cuda", context=512)


def test_export_says_what_it_leaves_out(llama_checkpoint, tmp_path, caplog):
    export(str(llama_checkpoint("hybrid")), tmp_path / "bundle", "q4")
    assert "the vision tower and the multi-token prediction (MTP) head" in caplog.text


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"model_type": "qwen3_5_moe"}, "Qwen3.5 with experts"),
        ({"attention_bias": True}, "attention_bias"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "rope_type"),
    ],
)
def test_variants_are_refused_by_name(change, said, llama_checkpoint, tmp_path):
    config = shutil.copytree(llama_checkpoint("llama"), tmp_path / "other") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ExportError, match=said):
        export(str(config.parent), tmp_path / "bundle", "q4")


def test_another_chat_format_is_refused(tmp_path):
    small_llamas.save("llama", tmp_path / "other", "[INST]{{ messages[0].content }}")
    with pytest.raises(ExportError, match="does not chat in ChatML"):
        export(str(tmp_path / "other"), tmp_path / "bundle", "q4")
