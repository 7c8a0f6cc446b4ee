import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gemkiln import Appliance, BundleError, GemkilnError, Progress, Reply, RequestError, Step
from gemkiln.runner.segments import CanvasPass
from gemkiln_export.starter.jobs import tool
from tests.support.scripted import Scripted, certain, tokens
from tests.support.small_models import prompt_of
from tests.support.tools import run

A = tokens("a" * 16)


@pytest.fixture(scope="module")
def appliance(bundles):
    with Appliance(bundles()) as opened:
        yield opened


def test_threads_get_their_solo_replies(appliance):
    def ask(seed):
        return appliance.chat(
            prompt_of(20 + 9 * seed), max_tokens=20, max_steps=3, seed=seed
        ).token_ids

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(24))) == [ask(seed) for seed in range(24)]


def test_a_half_read_stream_blocks_no_other_request(appliance):
    forgotten = appliance.stream("Hi", max_tokens=16, max_steps=2)
    next(forgotten)
    assert appliance.chat("Hi", max_tokens=1).finish_reason == "length"
    assert isinstance(list(forgotten)[-1], Reply)


def test_closing_a_stream_ends_its_work_within_a_step(bundles):
    permits = threading.Semaphore(1)

    def script(_):
        assert permits.acquire(timeout=60)
        return certain(A)

    with Scripted(bundles(), script, slots=1) as scripted:
        endless = scripted.stream("Hi")
        next(event for event in endless if isinstance(event, Step))
        waiting = scripted.stream("A longer one", max_tokens=1)
        assert next(waiting) == Progress(stage="queue", done=0, total=1)
        endless.close()
        permits.release(100)
        assert list(waiting)[-1].text == "a"
    first = scripted.segments[0].sequence
    assert sum(isinstance(s, CanvasPass) and s.sequence is first for s in scripted.segments) <= 2


def test_another_thread_may_close_a_stream_while_the_model_runs(appliance):
    stream = appliance.stream(prompt_of(30_000))
    next(stream)
    with ThreadPoolExecutor(1) as pool:
        rest = pool.submit(list, stream)
        stream.close()
        assert all(isinstance(event, Progress) for event in rest.result(timeout=60))
    assert appliance.chat("Hi", max_tokens=1).finish_reason == "length"


def test_a_forked_process_is_told_to_open_its_own(appliance, monkeypatch):
    monkeypatch.setattr(os, "getpid", os.getppid)
    with pytest.raises(GemkilnError, match="fork"):
        appliance.chat("Hi")


def test_no_thread_leaves_the_cores_that_the_process_was_given(bundles):
    program = f"""
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import gemkiln
with gemkiln.Appliance({str(bundles())!r}) as appliance:
    appliance.chat("Hi", max_tokens=1)
    print(len(set().union(*(os.sched_getaffinity(int(t)) for t in os.listdir("/proc/self/task")))))
"""
    assert run(sys.executable, "-c", program).stdout == "1\n"


def test_a_fault_in_the_runner_fails_one_request(bundles):
    def script(canvas):
        if len(canvas.ids) == 3:
            raise MemoryError("no room")
        return certain(A)

    with Scripted(bundles(), script, context=64, slots=1) as scripted:
        for _ in range(9):  # more than there are pages, so each must give its own back
            with pytest.raises(GemkilnError, match="no room"):
                scripted.chat("Hi", canvas_length=3)
        assert scripted.chat("Hi", max_tokens=1).text == "a"


def test_closing_ends_running_requests_refuses_new_ones_and_unmaps_the_weights(bundles, tmp_path):
    def mapped():
        return str(tmp_path) in Path("/proc/self/maps").read_text()

    opened = Appliance(shutil.copytree(bundles(), tmp_path / "model"))
    running = opened.stream("Hi")
    next(running)
    assert mapped()
    opened.close()
    with pytest.raises(GemkilnError, match="closed"):
        list(running)
    with pytest.raises(GemkilnError, match="closed"):
        opened.chat("Hi")
    assert not mapped()


def test_a_stream_outlives_the_last_reference_to_its_appliance(bundles):
    assert isinstance(list(Appliance(bundles()).stream("Hi", max_tokens=1))[-1], Reply)


def test_a_program_may_exit_mid_reply_and_loads_nothing_heavy(bundles, tmp_path):
    program = f"""
import os, sys, gemkiln
stream = gemkiln.Appliance({str(bundles())!r}).stream("Hi")
next(stream)
print(os.environ["ORT_DISABLE_TELEMETRY"], {{"torch", "transformers", "gradio"}} & set(sys.modules))
"""
    environment = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"}
    assert run(sys.executable, "-c", program, env=environment, timeout=120).stdout == "1 set()\n"


@pytest.mark.parametrize(
    "options, message",
    [
        ({"max_token": 5}, "no option 'max_token'. Use max_tokens"),
        ({"max_tokens": 0}, "max_tokens=0 .* greater than or equal to 1"),
        ({"image_tokens": 100}, "image_tokens=100 .* 70, 140, 280, 560 or 1120"),
        ({"temperature": float("nan")}, "temperature=nan"),
        ({"top_p": 0}, "top_p=0"),
        ({"stop": ["a", ""]}, "stop=''"),
        ({"seed": 1.5}, "seed=1.5"),
        ({"mode": "masked"}, "mode='masked' cannot be used"),
        ({"tools": [{"type": "function"}]}, "Tool 1 cannot be read"),
        ({"tools": [tool(), tool()]}, "Two tools are called"),
        ({"tools": [{"type": "function", "function": {"name": "f", "x": {1}}}]}, "holds a set"),
        ({"top_logprobs": 2}, "top_logprobs needs logprobs"),
    ],
)
def test_a_bad_option_is_named_when_the_stream_is_made(appliance, options, message):
    with pytest.raises(RequestError, match=message):
        appliance.stream("Hi", **options)


def test_options_that_ask_for_nothing_are_accepted(appliance):
    options = {"mode": "diffusion", "tools": [], "schema": None, "draft_tokens": 0, "top_k": None}
    assert appliance.chat("Hi", max_tokens=1, seed=-(2**70), **options).stats.returned_tokens == 1


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"device": "cuda"}, "No GPU can be used"),
        ({"device": "tpu"}, "no device 'tpu'"),
        ({"context": 0}, "context=0"),
        ({"slots": 0}, "slots=0"),
        ({"chunk_tokens": None}, "chunk_tokens=None"),
        ({"max_queue": -1}, "max_queue=-1"),
        ({"memory_gb": float("nan")}, "memory_gb=nan"),
        ({"context": 200_000}, "Choose 131,072 or fewer"),
    ],
)
def test_bad_settings_are_refused(bundles, settings, message):
    with pytest.raises(GemkilnError, match=message):
        Appliance(bundles(), **settings)


def test_an_instruction_set_that_the_processor_lacks_is_refused(bundles, monkeypatch):
    monkeypatch.setenv("GEMKILN_ISA", "mmx")
    with pytest.raises(GemkilnError, match=r"GEMKILN_ISA=mmx.*scalar"):
        Appliance(bundles())


def test_a_model_is_found_by_its_name_in_the_store(bundles, tmp_path, monkeypatch):
    monkeypatch.setenv("GEMKILN_HOME", str(tmp_path))
    shutil.copytree(bundles(), tmp_path / "models/mine")
    with Appliance("mine") as opened:
        assert opened.name == "mine"
    with pytest.raises(BundleError, match=r"'other' is neither.*one of mine, starter"):
        Appliance("other")
