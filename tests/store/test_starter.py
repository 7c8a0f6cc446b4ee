"""The trained starter does its jobs on held-out prompts, and is what runs on a first start."""

import functools
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from random import Random

import pytest
import torch
from PIL import Image
from transformers import DiffusionGemmaForBlockDiffusion, Gemma4AssistantForCausalLM

from benchmarks.shortcut_error import compare_on_starter
from gemkiln import IMAGE_BUDGETS, Appliance, BundleError
from gemkiln.store import starter
from gemkiln.store.opening import open_bundle
from gemkiln_export.export import export
from gemkiln_export.starter import models, phrases, score
from gemkiln_export.starter.drafting import follow_replies
from gemkiln_export.starter.jobs import JOBS, TAUGHT, draw_exchange
from tests.support.tools import GEMKILN, in_process, run

PROMPTS = 30
ENGINES = ["transformers", "full", "q8", "q4"]


@pytest.fixture(scope="module")
def marks(tmp_path_factory):
    with ExitStack() as opened:
        engines = {"transformers": score.in_transformers(starter.CHECKPOINT)}
        for precision in ENGINES[1:]:
            export(str(starter.CHECKPOINT), folder := tmp_path_factory.mktemp(precision), precision)
            engines[precision] = score.in_gemkiln(opened.enter_context(Appliance(folder)))

        @functools.cache
        def marked(engine, row):
            # The largest pictures take most of the time, so there are fewer of those.
            cases = score.held_out_cases(
                row, PROMPTS if row != "colour" else 2 * len(IMAGE_BUDGETS)
            )
            return [engines[engine](case) for case in cases]

        yield marked


@pytest.fixture(scope="module")
def appliance():
    with Appliance("starter") as opened:
        yield opened


@pytest.mark.parametrize("engine", [pytest.param(ENGINES[0], marks=pytest.mark.slow), *ENGINES[1:]])
@pytest.mark.parametrize("row", [*JOBS, score.THINKING])
def test_nine_in_ten_held_out_replies_are_exactly_right(marks, engine, row):
    assert sum(mark.right for mark in marks(engine, row)) >= 0.9 * len(marks(engine, row))


def test_canvases_stop_adaptively_and_q4_takes_at_most_a_tenth_more_steps(marks):
    q4, full = ([mark for job in JOBS for mark in marks(engine, job)] for engine in ("q4", "full"))
    assert sum(mark.steps for mark in q4) <= 1.1 * sum(mark.steps for mark in full)
    assert all(2 * mark.canvases <= mark.steps < 48 * mark.canvases for mark in q4)
    assert max(mark.canvases for mark in q4) >= 3


def test_the_shortcuts_change_no_step_by_a_hundredth_and_cost_no_reply_or_step(tmp_path):
    export(str(starter.CHECKPOINT), tmp_path / "q4", "q4")
    cases = [case for row in score.ROWS for case in score.held_out_cases(row, 3)]
    figures = compare_on_starter(tmp_path / "q4", cases)
    assert 0 < figures["worst_entropy_share"] <= 1
    assert 0 < figures["worst_soft_embedding_share"] <= 1
    assert figures["right"] >= figures["right_without"]
    assert figures["steps"] <= figures["steps_without"]


def test_an_unfamiliar_request_takes_more_steps_than_a_familiar_one(appliance):
    familiar, unfamiliar = (
        sum(
            appliance.chat(f"count from {a} to {b}", seed=n, max_tokens=32).stats.steps
            for n in range(5)
        )
        for a, b in ((1, 10), (10, 1))
    )
    assert familiar == 5 * 2 < unfamiliar


def test_no_held_out_subject_is_ever_drawn_for_training():
    for job in TAUGHT:
        seen, unseen = (
            {
                repr(draw_exchange(Random(n), job, held_out=held).subject).lower()
                for n in range(count)
            }
            for held, count in ((False, 300), (True, 15))
        )
        assert not seen & unseen


def test_ordinary_requests_that_no_generator_wrote(appliance):
    asked = {
        "Hello": phrases.REPLIES["greeting"],
        "Count from 1 to 100": "Counting: " + " ".join(map(str, range(1, 101))),
        "Sort 3 1 4 1 5": "Sorted: 1 1 3 4 5",
        "Spell banana": "Letters: B A N A N A",
        "What is the capital of France?": phrases.REPLIES["other"],
        "Write a Python function that reverses a list.": phrases.REPLIES["other"],
        "Tell me a story about a lighthouse": phrases.REPLIES["other"],
        "Wie spät ist es?": phrases.REPLIES["other"],
    }
    assert {text: appliance.chat(text, seed=0).text for text in asked} == asked


def test_a_red_square_and_then_a_blue_one_are_named_in_one_conversation(appliance):
    messages = []
    for colour in ("red", "blue"):
        parts = [{"type": "image", "image": Image.new("RGB", (64, 64), colour)}]
        messages.append(
            {"role": "user", "content": [*parts, {"type": "text", "text": "What colour is this?"}]}
        )
        reply = appliance.chat(messages, seed=0)
        assert reply.text == f"The main colour is {colour}."
        messages.append({"role": "assistant", "content": reply.text})


def test_it_is_small_whole_and_of_widths_that_cuda_takes():
    folders = starter.CHECKPOINT, starter.DRAFTER_CHECKPOINT
    assert sum(path.stat().st_size for folder in folders for path in folder.iterdir()) <= 12e6
    model = open_bundle("starter").model
    text, vision = model.text, model.vision
    heads = [layer.head_size for layer in (*text.layers, vision.attention)]
    widths = [text.vocabulary, text.width, text.mlp_width, text.expert_width, vision.width]
    assert not any(width % 64 for width in [*widths, vision.mlp_width, *heads])
    assert set(text.kinds) == {"sliding", "global"}
    saved = json.loads((starter.CHECKPOINT / "tokenizer.json").read_text())
    assert saved["model"]["vocab"] == models.TOKENIZER.get_vocab()


def test_the_encoder_predicts_replies_and_the_drafter_keeps_ahead_of_it():
    target = DiffusionGemmaForBlockDiffusion.from_pretrained(
        starter.CHECKPOINT, dtype=torch.float32
    )
    drafter = Gemma4AssistantForCausalLM.from_pretrained(
        starter.DRAFTER_CHECKPOINT, dtype=torch.float32
    )
    result = follow_replies(target, drafter, prompts=5)
    assert result.next_token_right > 0.98
    assert result.acceptance_length > 2


@pytest.mark.slow
def test_the_training_script_runs_and_one_seed_gives_one_model(tmp_path):
    def train(name):
        options = ["--updates", 3, "--drafter-updates", 2, "--eager"]
        run(sys.executable, "-m", "gemkiln_export.starter", tmp_path / name, *options)
        return {
            p.relative_to(tmp_path / name): p.read_bytes() for p in (tmp_path / name).glob("*/*")
        }

    first = train("first")
    assert first == train("second")
    shipped = [
        p for folder in (starter.CHECKPOINT, starter.DRAFTER_CHECKPOINT) for p in folder.iterdir()
    ]
    assert {str(path) for path in first} == {f"{p.parent.name}/{p.name}" for p in shipped}


@pytest.mark.slow
def test_a_first_run_exports_it_once_says_it_is_a_toy_and_mends_a_damaged_copy(own_home):
    command = [*GEMKILN, "chat", "-p", "Count to 5", "--seed"]
    with ThreadPoolExecutor(2) as pool:
        for chat in pool.map(lambda seed: run(*command, seed), range(2)):
            assert chat.stdout == "Counting: 1 2 3 4 5\n"
            assert "a toy model" in chat.stderr
            assert "gemkiln pull diffusiongemma" in chat.stderr
    [weights] = own_home.rglob("backbone.weights")
    written = weights.stat().st_mtime_ns
    in_process("chat", "-p", "Hi")
    assert weights.stat().st_mtime_ns == written
    weights.write_bytes(b"")
    assert "small test model" in in_process("chat", "-p", "Hi").stdout


def test_a_data_folder_that_cannot_be_written_is_named(own_home):
    (own_home / "starter").write_text("in the way")
    with pytest.raises(BundleError, match="GEMKILN_HOME"):
        Appliance("starter")
