"""One admission rule before the queue. These tests count work, and time nothing."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from gemkiln import BusyError, ClosedError, ContextError, RawPrompt, RequestError
from gemkiln.api.preparation import stage
from gemkiln.bundle.vocabulary import Vocabulary
from tests.support.preparing import pdf, plan_for_preparing, saved, watch_decoding
from tests.support.scripted import Stepped, saying
from tests.support.serving import wait_until

SMALL = {"image_tokens": 70}


@pytest.fixture
def decoding(monkeypatch):
    watch = watch_decoding(monkeypatch)
    yield watch
    watch.going.set()


@pytest.fixture
def tokenised(monkeypatch):
    lengths, encode = [], Vocabulary._encoding

    def counted(vocabulary, text):
        lengths.append(len(text))
        return encode(vocabulary, text)

    monkeypatch.setattr(Vocabulary, "_encoding", counted)
    return lengths


def test_pictures_that_cannot_fit_the_context_are_refused_and_counted_undrawn(bundles, decoding):
    with saying(bundles(), "Ok", context=2048) as app:
        tokens = app.count_tokens("What?", [document := pdf(100)], **SMALL)
        with pytest.raises(ContextError, match=f"has {tokens:,} tokens"):
            app.chat("What?", [document], **SMALL)
    assert decoding.sizes == []


def test_the_pictures_of_turns_that_are_dropped_are_not_decoded(bundles, decoding):
    def asking(side):
        content = [{"type": "image", "image": saved(Image.new("RGB", (side, side)))}]
        return [{"role": "user", "content": content}, {"role": "assistant", "content": "Ok"}]

    with saying(bundles(), "Ok", context=200) as app:
        reply = app.chat([*asking(11), *asking(12), *asking(13)][:-1], truncate=True, **SMALL)
    assert (reply.stats.dropped_messages, decoding.sizes) == (4, [(13, 13)])


@pytest.mark.parametrize("prompt", [str, RawPrompt])
def test_tokenising_stops_soon_after_the_context_is_full(bundles, tokenised, prompt):
    with saying(bundles(), "Ok", context=300) as app, pytest.raises(ContextError, match="at least"):
        app.chat(prompt("Some words. " * 325_000))
    assert sum(tokenised) < 100_000 and max(tokenised) < 10_000


def test_truncating_tokenises_each_turn_once(bundles, tokenised):
    roles = ["user", "assistant"]
    turns = [{"role": roles[n % 2], "content": f"{n:0100}"} for n in range(201)]
    with saying(bundles(), "Ok", context=1000) as app:
        assert app.chat(turns, truncate=True).stats.dropped_messages > 190
    assert sum(tokenised) < 1.2 * 100 * len(turns)


def test_large_pictures_wait_for_memory_and_one_that_cannot_fit_is_refused_first(
    bundles, decoding, monkeypatch
):
    plan_for_preparing(monkeypatch, 120_000_000)
    large = saved(Image.new("RGBA", (2000, 2000)))
    with saying(bundles(), "Ok") as app, ThreadPoolExecutor(4) as callers:
        with pytest.raises(RequestError, match=r"picture 1 would take .* the plan has 75") as e:
            app.chat("What?", [saved(Image.new("1", (10_000, 10_000)))], **SMALL)
        assert (e.value.code, decoding.sizes) == ("request_too_large", [])
        decoding.going.clear()
        replies = [callers.submit(app.chat, "What?", [large], **SMALL) for _ in range(4)]
        wait_until(lambda: app._stage.memory.waiting == 3 and decoding.sizes)
        assert (len(decoding.sizes), app.load.preparing) == (1, 4)
        assert app.chat("Hi").text == "Ok"
        decoding.going.set()
        assert [reply.result().text for reply in replies] == ["Ok"] * 4
        wait_until(lambda: app._stage.used == 0)


def test_a_queued_prompt_keeps_its_pixels_counted_until_it_ends(bundles):
    image = Image.new("RGB", (50, 50))
    with Stepped(bundles(), "Ok", slots=1) as app:
        [view] = app.attach(image).views
        pixels = 3 * view.size[0] * view.size[1]
        assert app._stage.used == 0
        _running, cancelled, _unread = (app.stream("What?", [image]) for _ in range(3))
        assert 3 * pixels < app._stage.used < 3 * pixels + 100_000
        cancelled.close()
        app.allow()
        assert app.chat("Hi").text == "Ok"
        wait_until(lambda: app._stage.used == 0)


def test_cancelling_ends_work_that_runs_or_waits_and_a_full_stage_is_busy(
    bundles, decoding, monkeypatch
):
    async def crowd(app):
        pages = saved(
            page := Image.new("L", (1500, 1500)),
            "TIFF",
            save_all=True,
            append_images=[page] * 5,
            compression="tiff_lzw",
        )
        asked = [asyncio.create_task(app.achat("?", [pages], **SMALL)) for _ in range(4)]
        while len(decoding.sizes) < stage.HEAVY_TURNS:
            await asyncio.sleep(0.01)
        with pytest.raises(BusyError, match="4 requests are being prepared"):
            await app.atokenize("a" * 100_000)
        assert (await app.achat("Hi")).text == "Ok"
        for task in asked:
            task.cancel()
        await asyncio.wait(asked)

    monkeypatch.setattr(stage, "LEAST_ADMITTED", 4)
    decoding.going.clear()
    with saying(bundles(), "Ok", slots=1, max_queue=1) as app:
        asyncio.run(crowd(app))
        decoding.going.set()
        wait_until(lambda: app.load.preparing == app._stage.used == 0)
    assert len(decoding.sizes) == stage.HEAVY_TURNS


def test_closing_ends_a_preparation(bundles, decoding):
    decoding.going.clear()
    with saying(bundles(), "Ok") as app, ThreadPoolExecutor(1) as caller:
        attaching = caller.submit(app.attach, pdf(9))
        wait_until(lambda: decoding.sizes)
        app.close()
        decoding.going.set()
        assert isinstance(attaching.exception(), ClosedError)
    assert len(decoding.sizes) == 1


def test_a_text_with_gaps_is_refused_by_its_length_before_it_is_tokenised(bundles, tokenised):
    with saying(bundles(), "Ok") as app:
        for text in ("a" * 3_000_000 + "[_]", ["a", 1] * 100_000):
            with pytest.raises(RequestError, match="one canvas holds"):
                app.fill(text)
    assert sum(tokenised) < 100
