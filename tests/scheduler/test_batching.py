"""Requests share batches, and none can tell, stall or harm another."""

import gc
import signal
import threading

import numpy as np
import pytest

from gemkiln import Appliance, BusyError, GemkilnError, Progress, RequestError, Step
from gemkiln.runner.segments import CanvasPass, Chunk
from tests.support.scripted import Scripted, Watched, certain, tokens
from tests.support.small_models import picture, prompt_of

A = tokens("a" * 16)
REQUESTS = [
    {"prompt": prompt_of(30, 1), "max_tokens": 60, "max_steps": 4},
    {"prompt": prompt_of(700, 2), "max_tokens": 21, "max_steps": 2, "temperature": 0, "top_p": 0.9},
    {
        "prompt": "What?",
        "images": [picture(30, 20)],
        "image_tokens": 70,
        "max_tokens": 9,
        "max_steps": 3,
    },
    {
        "prompt": "And?",
        "images": [picture(9, 40)],
        "image_tokens": 140,
        "max_tokens": 5,
        "max_steps": 2,
    },
    {"prompt": prompt_of(90, 3), "max_tokens": 20, "max_steps": 3, "canvas_length": 7, "top_k": 5},
]


def steps_of(stream):
    return [event for event in stream if isinstance(event, Step)]


def together(appliance, requests):
    appliance.running.clear()
    streams = [appliance.stream(**request, seed=7) for request in requests]
    appliance.running.set()
    return streams


@pytest.mark.parametrize(
    "precision, cache_bits", [("q4", None), ("q8", None), ("full", None), ("q4", 8)]
)
def test_a_seeded_reply_is_the_same_alone_in_company_and_from_a_warm_cache(
    bundles, precision, cache_bits
):
    bundle, alone = bundles("ragged", precision), []
    for request in REQUESTS:
        with Appliance(bundle, cache_bits=cache_bits) as fresh:
            alone.append(steps_of(fresh.stream(**request, seed=7)))
    with Watched(bundle, slots=4, chunk_tokens=100, cache_bits=cache_bits) as appliance:
        assert list(map(steps_of, together(appliance, REQUESTS))) == alone
        kinds = [[type(segment) for segment in batch] for batch in appliance.batches]
        assert max(map(len, kinds)) == 4
        assert any(batch.count(Chunk) > 1 and CanvasPass in batch for batch in kinds)
        assert any(batch.count(CanvasPass) > 1 for batch in kinds)
        warm = [list(stream) for stream in together(appliance, REQUESTS[::-1])][::-1]
    assert list(map(steps_of, warm)) == alone
    assert all(r.stats.cached_tokens == r.stats.prompt_tokens for *_, r in warm)


def test_a_long_prompt_holds_up_neither_a_running_reply_nor_a_short_prompt(bundles):
    with Watched(bundles(), chunk_tokens=100) as appliance:
        running = appliance.stream("Hi", seed=0)
        next(event for event in running if isinstance(event, Step))
        short = {"max_tokens": 1, "max_steps": 1}
        first, second = together(
            appliance, [{"prompt": prompt_of(n, n), **short} for n in (2000, 40)]
        )
        assert list(second)[-1].stats.seconds < list(first)[-1].stats.seconds
        running.close()
    sequence = appliance.batches[0][0].sequence
    shared = [batch for batch in appliance.batches if len(batch) > 1][:-1]
    assert len(shared) >= 2000 / 100
    for batch in shared:
        assert batch[0].sequence is sequence
        room = 50 if isinstance(batch[0], CanvasPass) else 100
        assert sum(len(s.ids) for s in batch if isinstance(s, Chunk)) <= room


def test_one_large_picture_at_a_time_exceeds_the_room(bundles):
    requests = [
        {
            "prompt": "?",
            "images": [picture(9, 9, n)],
            "image_tokens": 140,
            "max_tokens": 1,
            "max_steps": 1,
        }
        for n in range(4)
    ]
    with Watched(bundles(), chunk_tokens=64) as appliance:
        assert all(list(stream)[-1].token_ids for stream in together(appliance, requests))
    assert [sum(bool(getattr(s, "images", ())) for s in b) for b in appliance.batches].count(1) == 4


def test_a_full_queue_is_busy_and_those_waiting_are_told_their_place(bundles):
    permits = threading.Semaphore(0)

    def script(_):
        assert permits.acquire(timeout=60)
        return certain(A)

    with Scripted(bundles(), script, slots=1, max_queue=2) as appliance:
        first, second, third = (appliance.stream("Hi", max_tokens=1) for _ in range(3))
        with pytest.raises(BusyError, match="1 running and 2 waiting"):
            appliance.stream("Hi")
        second.close()
        fourth = appliance.stream("Hi", max_tokens=1)
        permits.release(100)
        *events, reply = fourth
        assert [e.describe() for e in events if isinstance(e, Progress) and e.stage == "queue"] == [
            f"Waiting, with {ahead} ahead in the queue" for ahead in (2, 1)
        ]
        assert reply.text == list(first)[-1].text == list(third)[-1].text == "a"
        assert 0 < reply.stats.queue_seconds < reply.stats.first_text_seconds <= reply.stats.seconds


def test_closing_one_request_frees_it_within_a_step_and_spares_its_company(bundles):
    with Watched(bundles("ragged"), slots=2) as appliance:
        alone = steps_of(appliance.stream(**REQUESTS[0], seed=7))
        appliance.batches.clear()
        run, seen = appliance.runner.run_backbone, []

        def close_midway(segments):
            if len(segments) == 2:
                seen.append(segments)
                endless.close()
            return run(segments)

        appliance.runner.run_backbone = close_midway
        appliance.running.clear()
        endless, kept = appliance.stream("Hi"), appliance.stream(**REQUESTS[0], seed=7)
        appliance.running.set()
        assert steps_of(kept) == alone
    assert len(seen) == 1


@pytest.mark.parametrize("fault", ["nan", "nan in 8 bits", "exception"])
def test_one_requests_fault_touches_neither_its_company_nor_the_next(bundles, fault):
    bundle, bits = bundles("ragged", "q4"), 8 if "8" in fault else None
    with Appliance(bundle, cache_bits=bits) as clean:
        alone = [steps_of(clean.stream(**request, seed=7)) for request in REQUESTS[:3]]
    with Watched(bundle, chunk_tokens=100, cache_bits=bits) as appliance:
        vision = appliance.runner.run_vision

        def spoil(shown):
            if fault == "exception":
                raise MemoryError("no room")
            return vision(shown) * np.nan

        appliance.runner.run_vision = spoil
        *others, victim = together(appliance, REQUESTS[:3])
        with pytest.raises(GemkilnError, match=r"no room|not numbers"):
            list(victim)
        assert list(map(steps_of, others)) == alone[:2]
        assert any(
            len(b) > 1 and any(getattr(s, "images", ()) for s in b) for b in appliance.batches
        )
        appliance.runner.run_vision = vision
        assert steps_of(appliance.stream(**REQUESTS[2], seed=7)) == alone[2]


def test_a_chunk_with_nan_is_never_remembered_for_others(bundles):
    with Watched(bundles()) as appliance:
        appliance.runner.run_vision = lambda shown: np.full((shown.grid.tokens, 64), np.nan)
        run, late = appliance.runner.run_backbone, []

        def join_and_cancel(segments):
            if not late:
                late.append(appliance.stream("Unrelated", max_tokens=1, max_steps=1))
                states = run(segments)
                victim.close()
                return states
            return run(segments)

        appliance.runner.run_backbone = join_and_cancel
        appliance.running.clear()
        victim = appliance.stream(**REQUESTS[2])
        appliance.running.set()
        list(victim)
        assert list(late[0])[-1].stats.cached_tokens == 0


def test_a_request_that_runs_alone_is_stopped_inside_its_step_and_resumes_from_the_cache(bundles):
    request = {"prompt": prompt_of(1000), "max_tokens": 5, "max_steps": 2, "seed": 0}
    with Appliance(bundles()) as clean:
        expected = steps_of(clean.stream(**request))
    with Watched(bundles(), chunk_tokens=300) as appliance:
        run, completed = appliance.runner.run_backbone, []

        def close_in_third(segments):
            if len(appliance.batches) == 3:
                abandoned.close()
            states = run(segments)
            completed.append(len(appliance.batches))
            return states

        appliance.runner.run_backbone = close_in_third
        appliance.running.clear()
        abandoned = appliance.stream(**request)
        appliance.running.set()
        list(abandoned)
        *events, reply = appliance.stream(**request)
    assert completed[:3] == [1, 2, 4]
    assert (steps_of(events), reply.stats.cached_tokens) == (expected, 600)


def test_ctrl_c_frees_the_slot_and_a_dropped_appliance_is_then_collected(bundles):
    def interrupt(_):
        if len(steps) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        steps.append(None)
        return certain(A)

    steps, handler = [], signal.signal(signal.SIGINT, signal.default_int_handler)
    appliance = Scripted(bundles(), interrupt, slots=1, max_queue=0)
    try:
        with pytest.raises(KeyboardInterrupt):
            appliance.chat("Hi")
    finally:
        signal.signal(signal.SIGINT, handler)
    assert appliance.chat("Hi", max_tokens=1).text == "a"
    appliance.close()
    appliance = Appliance(bundles())
    stream, thread = appliance.stream("Hi"), appliance._scheduler._thread
    next(stream)
    del stream, appliance
    gc.collect()
    thread.join(60)
    assert not thread.is_alive()


def test_chat_many_keeps_order_and_errors_apart_even_with_no_queue(bundles, capsys):
    prompts = [prompt_of(20 + n, n) for n in range(9)]
    options = {"max_tokens": 20, "max_steps": 2, "seed": 3}
    with Watched(bundles(), slots=3, max_queue=0, context=100) as appliance:
        bad, *replies, long = appliance.chat_many([[], *prompts, prompt_of(200)], **options)
        assert "Answering" in capsys.readouterr().err
        assert max(map(len, appliance.batches)) > 1
        assert [r.token_ids for r in replies] == [
            appliance.chat(p, **options).token_ids for p in prompts
        ]
        assert isinstance(bad, RequestError)
        assert "200 tokens" in str(long)
        assert appliance.chat_many([], progress=False) == []
        for arguments, message in (
            ({"prompts": "Hi"}, "list"),
            ({"prompts": [], "sed": 1}, "seed"),
        ):
            with pytest.raises(RequestError, match=message):
                appliance.chat_many(**arguments)
