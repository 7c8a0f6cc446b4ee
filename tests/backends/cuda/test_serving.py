"""Every kind of request on a GPU, asked of the starter, whose answers are known."""

import json

import numpy as np
import onnx_ir as ir
import pytest
from PIL import Image

from gemkiln import Appliance, GemkilnError, Reply
from gemkiln.backends.cuda.arrays import DeviceMemory
from gemkiln.runner.segments import CanvasPass
from gemkiln.store import starter
from gemkiln_export.export import export
from tests.support.scripted import Watched
from tests.support.tools import in_process

COUNT, RED = "Count from 1 to 30", Image.new("RGB", (64, 64), "red")
COUNTED = "Counting: " + " ".join(map(str, range(1, 31)))
AR = {"mode": "autoregressive", "temperature": 0}
COLOUR = {"prompt": "What colour is this?", "images": [RED], "image_tokens": 70}


def last(stream):
    return next(event for event in stream if isinstance(event, Reply))


def test_the_starter_answers_every_kind_of_request(any_gpu, monkeypatch):
    # So that several canvases need several runs of the head.
    monkeypatch.setattr("gemkiln.scheduler.memory.cuda_plan.SAMPLED_ROWS", 40)
    with Watched("starter", context=512) as app:
        assert app.device == "cuda"
        assert "sm_" in app.device_reason
        app.running.clear()
        streams = [app.stream(COUNT, seed=1), app.stream("Count from 3 to 8", seed=1)]
        streams += [app.stream(COUNT, draft_tokens=4, **AR), app.stream(**COLOUR, seed=1)]
        app.running.set()
        denoised, short, drafted, seen = map(last, streams)
        assert (denoised.text, drafted.text) == (COUNTED, COUNTED)
        assert (short.text, seen.text) == ("Counting: 3 4 5 6 7 8", "The main colour is red.")
        assert drafted.stats.acceptance_length > 3
        assert any(len(batch) == 4 for batch in app.batches)

        # It parts from the first prompt inside a page, which is then copied on the device.
        again = app.chat("Count from 1 to 12", seed=1, logprobs=True)
        assert again.text == COUNTED[: COUNTED.index(" 13")]
        assert 0 < again.stats.cached_tokens < again.stats.prompt_tokens
        assert -0.1 < np.mean([entry.logprob for entry in again.logprobs]) < 0
        schema = {"type": "object", "properties": {"a": {"enum": [7]}}, "required": ["a"]}
        guided = app.chat("Hello", schema=schema | {"additionalProperties": False}, seed=1)
        assert json.loads(guided.text) == {"a": 7}


@pytest.mark.parametrize(
    "precision, cache_bits", [("q4", None), ("q4-small", None), ("q8", None), ("q4", 8)]
)
def test_the_starter_answers_at_each_precision(any_gpu, precision, cache_bits, tmp_path):
    if cache_bits and any_gpu == "bodies":
        pytest.skip("an 8-bit cache has no body")
    export(
        str(starter.CHECKPOINT),
        tmp_path / "out",
        precision,
        target="cuda",
        drafter=str(starter.DRAFTER_CHECKPOINT),
    )
    operators = {node.op_type for node in ir.load(tmp_path / "out/backbone.onnx").graph}
    assert {"MatMulNBits", "AddNorm", "NormHeads", "GatedGelu", "Route"} <= operators
    with Appliance(tmp_path / "out", context=256, cache_bits=cache_bits) as app:
        assert app.chat(COUNT, seed=1).text == COUNTED
        drafted = app.chat(COUNT, draft_tokens=4, **AR)
        assert (drafted.text, drafted.stats.acceptance_length > 3) == (COUNTED, True)


def test_read_agrees_with_the_cpu(any_gpu, bundles):
    def probabilities(target):
        with Appliance(bundles("plain", "q8", "centroids", target), context=256) as app:
            reading = app.read("Some text", {"Is it?": ["yes", "no", "maybe"], "Why?": ["a", "b"]})
        return [share for answer in reading.answers for share in answer.probabilities.values()]

    np.testing.assert_allclose(probabilities("cuda"), probabilities("cpu"), atol=0.05)


def test_fill_conditions_each_gap_on_its_own_soft_embedding_and_no_pinned_token(any_gpu):
    with Watched("starter", context=256) as app:
        app.fill("Counting: 1 [___] 5 [___] 9", "Count from 1 to 9", seed=1)
        second = [s for batch in app.batches for s in batch if isinstance(s, CanvasPass)][1]
        vectors, soft = np.asarray(app.runner._vectors([second])), np.asarray(second.soft_embedding)
    assert np.diff(second.chosen).max() > 1
    assert soft.any(axis=1).all()
    np.testing.assert_array_equal(vectors[second.chosen], soft)
    assert not np.delete(vectors, second.chosen, axis=0).any()


def test_nan_in_one_request_spares_its_company_and_the_next(any_gpu):
    with Watched("starter", context=256) as app:
        vision = app.runner.run_vision

        def spoil(picture):
            tokens = vision(picture)
            tokens[3] = np.full(tokens.shape[1], np.nan)
            return tokens

        app.runner.run_vision = spoil
        app.running.clear()
        streams = [app.stream("Count from 3 to 8", seed=1), app.stream(**COLOUR)]
        app.running.set()
        with pytest.raises(GemkilnError, match="not numbers"):
            list(streams[1])
        assert last(streams[0]).text == "Counting: 3 4 5 6 7 8"
        assert any(len(batch) == 2 for batch in app.batches)
        app.runner.run_vision = vision
        assert app.chat(**COLOUR, seed=1).text == "The main colour is red."


def test_bench_names_the_gpu_and_times_both_modes(any_gpu):
    brief = ["--prompt-tokens", 20, "--steps", 2, "--tokens", 6, "-p", COUNT, "--json"]
    figures = json.loads(in_process("bench", "starter", "--device", "cuda", *brief).stdout)
    assert figures["device"] == "cuda"
    assert "sm_" in figures["gpu"]
    assert min(figures["step_seconds"], figures["drafted_tokens_per_second"]) > 0


def test_device_arrays_index_as_numpys_do_and_reuse_their_memory(emulated):
    memory, host = DeviceMemory(), np.arange(60, dtype=np.float32).reshape(20, 3)
    array, rows = memory.zeros(host.shape, host.dtype), np.array([0, 1, 2, 7, 9, 10, 4])
    array[:] = host
    for index in (3, -1, slice(5, 9), slice(18, 99), slice(4, 4), rows):
        np.testing.assert_array_equal(array[index], host[index])
    array[rows], host[rows] = array[10:17].copy(), host[10:17].copy()
    view = array[2:]
    del array
    memory.zeros(host.shape, host.dtype)  # must not be given the view's block
    np.testing.assert_array_equal(view, host[2:])
    with pytest.raises(ValueError, match=r"\(3, 3\) is not float32\(2, 3\)"):
        view[:2] = host[:3]
    blocks = len(emulated.blocks)
    for _ in range(9):
        view.copy()
    assert len(emulated.blocks) == blocks
    memory.close()
    assert not emulated.blocks
    with pytest.raises(GemkilnError, match="closed"):
        np.asarray(view)
