import json
import os
import pty
import socket

import pytest

from gemkiln import Appliance, GemkilnError
from gemkiln.store.opening import open_bundle
from gemkiln_export.export import write_bundle
from gemkiln_export.generated.checkpoint import generated_checkpoint
from gemkiln_export.generated.geometry import TOKENS
from tests.support.small_models import picture
from tests.support.tools import GEMKILN, in_process, run

pytestmark = pytest.mark.usefixtures("own_home")
SHORT = ["--max-tokens", "40", "--max-steps", "2", "--seed", "5"]
OPTIONS = {"max_tokens": 40, "max_steps": 2, "seed": 5}


def reply(bundle, prompt, images=None, **options):
    with Appliance(bundle) as appliance:
        text = appliance.chat(prompt, images, **OPTIONS, **options).text
    # As read from the command's output, where a newline follows.
    return f"{text}\n".replace("\r\n", "\n").replace("\r", "\n")[:-1]


def test_export_then_chat_with_pictures(checkpoints, tmp_path):
    bundle, pictures = tmp_path / "my [bold] model", [tmp_path / "a b.png", tmp_path / "c.jpg"]
    exported = run(*GEMKILN, "export", checkpoints(), "-o", bundle)
    assert "Exporting: 100%" in exported.stderr
    assert f"Wrote {bundle} (q4," in exported.stderr
    for seed, path in enumerate(pictures):
        picture(30, 20, seed).save(path)
    images = [word for path in pictures for word in ("--image", path)]
    chat = run(*GEMKILN, "chat", bundle, "-p", "What?", *images, "--image-tokens", "70", *SHORT)
    assert chat.stdout == reply(bundle, "What?", pictures, image_tokens=70) + "\n"
    assert "40 tokens, 6 steps" in chat.stderr


def test_piped_input_is_one_message(bundles):
    chat = run(*GEMKILN, "chat", bundles(), *SHORT, input="one\ntwo\n")
    assert chat.stdout == reply(bundles(), "one\ntwo") + "\n"
    chat = run(*GEMKILN, "chat", bundles(), "-p", "Why?", *SHORT, input="one")
    assert chat.stdout == reply(bundles(), "one\n\nWhy?") + "\n"
    chat = run(*GEMKILN, "chat", bundles(), *SHORT, input="Un café crème", encoding="latin-1")
    assert "Read standard input as cp1252, by a guess" in chat.stderr


def test_a_conversation_keeps_its_history_and_survives_mistakes(bundles, tmp_path):
    picture(30, 20).save(tmp_path / "a b.png")
    lines = [
        "/image ~nowhere.png",
        f"/image '{tmp_path}/a b.png'",
        "One",
        "Two",
        "/new",
        "Three",
        "/exit",
    ]
    keyboard, terminal = pty.openpty()
    os.write(keyboard, "".join(f"{line}\n" for line in lines).encode())
    chat = run(*GEMKILN, "chat", bundles(), *SHORT, stdin=terminal, timeout=120)
    os.close(keyboard), os.close(terminal)
    assert "Cannot read the file '~nowhere.png'" in chat.stderr
    image = {"type": "image", "image": tmp_path / "a b.png"}
    history = [{"role": "user", "content": [image, {"type": "text", "text": "One"}]}]
    with Appliance(bundles()) as appliance:
        history += [{"role": "assistant", "content": appliance.chat(history, **OPTIONS).text}]
    second = reply(bundles(), [*history, {"role": "user", "content": "Two"}])
    assert chat.stdout.endswith(f"> {second}\n> > {reply(bundles(), 'Three')}\n> ")


def test_bench_reports_what_it_ran(bundles):
    figures = json.loads(run(*GEMKILN, "bench", bundles(), "--steps", "3", "--json").stdout)
    assert (figures["steps"], figures["prompt_tokens"], figures["canvas_length"]) == (3, 528, 16)
    parts = [figures[f"step_{part}_seconds"] for part in ("layers", "head", "other")]
    assert min(parts) > 0
    assert sum(parts) == pytest.approx(figures["step_seconds"], abs=1e-5)
    assert (figures["steps_per_canvas"], figures["settled_canvases"]) == (48, 0)
    assert "acceptance_length" not in figures


def test_bench_reports_the_drafters_acceptance_length(bundles):
    figures = json.loads(
        in_process("bench", "starter", "-p", "Count from 1 to 40", "--json").stdout
    )
    assert (figures["draft_tokens"], figures["steps"]) == (4, 8)
    assert 2 < figures["acceptance_length"] <= 5
    with Appliance("starter") as appliance:
        stats = appliance.chat("Count from 1 to 40", max_tokens=64, seed=0).stats
    assert figures["returned_tokens"] == stats.returned_tokens
    assert figures["steps_per_canvas"] == round(stats.steps / len(stats.canvases), 1)
    assert figures["returned_tokens_per_second"] > 0
    figures = json.loads(in_process("bench", bundles("gemma4-plain"), "--json").stdout)
    assert figures["plain_tokens_per_second"] > 0
    assert figures["drafted_tokens_per_second"] > 0  # by lookup
    assert "steps" not in figures


def test_bench_only_projects_the_replies_of_generated_weights(bundles, tmp_path):
    write_bundle(generated_checkpoint(generated_size(bundles())), tmp_path / "made", "q4")
    table = in_process("bench", tmp_path / "made", "--steps", "2").stdout
    rows = {line[:28].strip(): line[28:] for line in table.splitlines()}
    assert "steps per canvas" not in rows
    length, step = int(rows["canvas length"]), float(rows["step seconds"])
    seconds = 14 * step + length / float(rows["prefill tokens per second"])
    assert float(rows["projected tokens per second"]) == pytest.approx(length / seconds, abs=0.01)


def test_an_unknown_shortcut_is_refused_with_the_known_ones(bundles, monkeypatch):
    monkeypatch.setenv("GEMKILN_SHORTCUTS", "int8_head,quick")
    with pytest.raises(GemkilnError, match=r"all, none, or a list from .*int8_head,bf16_head"):
        Appliance(bundles())


def generated_size(bundle):
    small = open_bundle(bundle).model
    text = small.text.model_copy(update={"vocabulary": 1024})
    return small.model_copy(update={"text": text, "tokens": TOKENS})


def test_chat_goes_left_to_right_with_drafts():
    options = ["--mode", "autoregressive", "--draft-tokens", "3", "--temperature", "0"]
    done = in_process("chat", "starter", "-p", "Count from 3 to 9", *options)
    assert done.stdout == "Counting: 3 4 5 6 7 8 9\n"
    assert "Acceptance length" in done.stderr


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("chat nowhere -p Hi", "'nowhere' is neither a folder nor a model"),
        ("chat {bundle}", "The message is empty"),
        ("chat {bundle} -p Hi --image nowhere.png", "Cannot read the picture 'nowhere.png'"),
        ("chat {bundle} -p Hi --image-tokens 9", "image_tokens=9"),
        ("chat {bundle} -p Hi --device cuda", "No GPU can be used"),
        ("export {bundle} -o out", "is a bundle"),
        ("export {bundle} -o out --target cuda", "is a bundle"),
        ("export {bundle} -o out --drafter x", "is changed where it is"),
        ("bench {bundle} --synthetic", "not both"),
        ("export {bundle} -o .", "current folder"),
        ("--host 0.0.0.0", "Add --api-key"),
        ("serve {bundle} --port {taken}", "Address already in use. Choose another"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(bundles, tmp_path, arguments, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        words = arguments.format(bundle=bundles(), taken=taken.getsockname()[1]).split()
        done = run(*GEMKILN, *words, expect=1, cwd=tmp_path)
    [line] = done.stderr.splitlines()
    assert line.startswith("Error: ")
    assert message in line
    assert not done.stdout
    assert not list(tmp_path.iterdir())
