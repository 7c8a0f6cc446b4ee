"""A layer of each kind at the published widths, with generated weights."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest
from playwright.sync_api import expect

from gemkiln import Appliance
from tests.support import real_width
from tests.support.browser import Chat, chromium, serving
from tests.support.published import published, published_files
from tests.support.small_models import picture
from tests.support.tools import GEMKILN, ROOT, run

pytestmark = pytest.mark.real_width


def run_watching_memory(*command):
    """Standard output, and the most anonymous memory that the command was seen to hold."""
    peak = 0
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            with suppress(TypeError):  # the line is gone while the process exits
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = max(peak, 1024 * int(re.search(r"RssAnon:\s*(\d+)", status)[1]))
            time.sleep(0.02)
        output = process.stdout.read()
    assert process.returncode == 0, output
    return output, peak


@pytest.fixture(scope="module")
def exported():
    if shutil.disk_usage(tempfile.gettempdir()).free < 8e9:
        pytest.skip("the real-width checkpoint and its bundle need 8 GB of disk")
    with tempfile.TemporaryDirectory() as scratch:
        source, bundle = Path(scratch) / "source", Path(scratch) / "bundle"
        real_width.save("diffusiongemma", source)
        yield source, bundle, run_watching_memory(*GEMKILN, "export", source, "-o", bundle)[1]


def test_export_stays_within_4_gb(exported):
    assert 0 < exported[2] <= 4e9


def test_the_prompt_ids_are_the_published_ones(exported):
    published("tokenizer.json")  # skips where the checkpoint has our own tokenizer
    with Appliance(exported[1]) as appliance:
        reply = appliance.chat("What is the capital of France?", max_tokens=1, max_steps=1)
    expected = "2,105,2364,107,3689,563,506,5279,529,7001,236881,106,107,105,4368,107"
    assert ",".join(map(str, reply.prompt_ids)) == expected


def test_the_peak_is_within_a_tenth_of_the_memory_plan(exported):
    figures = json.loads(
        run(sys.executable, ROOT / "benchmarks/long_context.py", exported[1], 600).stdout
    )
    assert figures["fullest_gb"] == pytest.approx(figures["planned_gb"], rel=0.1)


def test_q4_verifies_within_8_gb(exported):
    source, bundle, _ = exported
    options = ["--canvases", "1", "--steps", "2", "--own-routes", "--json"]
    output, peak = run_watching_memory(*GEMKILN, "verify", bundle, "--against", source, *options)
    errors = json.loads(output)["errors"]
    assert errors["gemkiln"]["mean_state_error"] <= errors["plain_rounding"]["mean_state_error"]
    assert peak <= 8e9


def test_a_picture_is_answered_in_the_browser(exported, tmp_path):
    picture(640, 480).save(tmp_path / "photo.jpg")
    # Random weights never end their turn, so the context ends the reply after one canvas.
    with serving(exported[1], "--context", "200") as address, chromium() as browser:
        chat = Chat(browser.new_page(), address)
        chat.attach(tmp_path / "photo.jpg")
        chat.choose_budget(70)
        chat.ask("What is this?", seconds=1200)
        # The prompt is 63 soft tokens, their 2 markers, and the text and template: 4 and 9 tokens
        # with the published tokenizer, 13 and 16 with ours.
        expect(chat.reply).to_contain_text(f"{122 if published_files() else 106} tokens 48 steps")
        expect(chat.reply.locator(".answer")).to_contain_text(re.compile(r"\w{3}"))


def test_gemma4_and_its_assistant_export_and_draft():
    if shutil.disk_usage(tempfile.gettempdir()).free < 9e9:
        pytest.skip("the real-width checkpoints and their bundle need 9 GB of disk")
    with tempfile.TemporaryDirectory() as scratch:
        target, drafter, bundle = (Path(scratch, name) for name in ("gemma4", "assistant", "out"))
        for folder in (target, drafter):
            real_width.save(folder.name, folder)
        assert (
            "Warning"
            not in run(*GEMKILN, "export", target, "-o", bundle, "--drafter", drafter).stderr
        )
        request = {"images": [picture(640, 480)], "image_tokens": 70, "max_tokens": 12, "seed": 1}
        with Appliance(bundle) as appliance:
            plain, drafted = (appliance.chat("What?", draft_tokens=n, **request) for n in (0, 4))
        run(*GEMKILN, "verify", bundle, "--against", target, "--tokens", "32")
    assert drafted.token_ids == plain.token_ids
    assert (len(plain.token_ids), drafted.stats.drafts.drafted >= 4) == (12, True)
