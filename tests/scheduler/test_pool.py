"""Requests share one pool, and give their solo replies however short of pages it is."""

import asyncio
import gc
import os
import signal
import weakref
from collections import Counter
from random import Random

import pytest

from gemkiln import Appliance, GemkilnError, Load, Progress, Step
from gemkiln.runner.segments import CanvasPass, Chunk, Round
from gemkiln.scheduler.memory.plan import MemoryPlan
from tests.support.scripted import Stepped, Watched
from tests.support.small_models import picture, prompt_of

AR = {"mode": "autoregressive", "ignore_eos": True}
BRIEF = {"max_tokens": 4, "max_steps": 1, "seed": 0}


@pytest.fixture
def least_pool(monkeypatch):
    """From here on, an Appliance's pool holds one context and no more."""
    return lambda: monkeypatch.setattr("gemkiln.scheduler.memory.plan.CACHE_SHARE", 0)


def said(role, content):
    return {"role": role, "content": content}


def together(appliance, requests):
    """The events of each. An earlier request holds the scheduler until all have arrived."""
    appliance.running.clear()
    gate = appliance.stream("?", max_tokens=1, mode="autoregressive")
    next(gate)
    streams = [appliance.stream(**request) for request in requests]
    appliance.running.set()
    list(gate)
    return [list(stream) for stream in streams]


def trace(events):
    """With every entropy and log probability, so that a difference in the last bit shows."""
    reply = events[-1]
    return [e for e in events if isinstance(e, Step)], reply.token_ids, reply.text, reply.logprobs


def encoded(appliance):
    return sum(len(s.ids) for batch in appliance.batches for s in batch if isinstance(s, Chunk))


def test_200_requests_with_pictures_of_mixed_shapes_in_too_small_a_pool_give_their_solo_replies(
    bundles, least_pool
):
    def request(number):
        random = Random(number)
        shapes = [
            (random.randint(5, 90), random.randint(5, 90)) for _ in range(1 + number % 7 // 6)
        ]
        long = number % 100 < 2
        mode = AR | {"logprobs": True} if number % 3 == 2 else {"max_steps": 2, "ignore_eos": True}
        return mode | {
            "prompt": prompt_of(random.randint(20, 60), number),
            "images": [picture(*shape, number) for shape in shapes],
            "image_tokens": random.choice([70, 70, 140]),
            "max_tokens": 650 if long else random.randint(1, 20),
            "seed": number,
        }

    requests, bundle = list(map(request, range(200))), bundles("ragged", "q4")
    with Appliance(bundle, context=1200, slots=1, threads=1) as alone:
        expected = [trace(list(alone.stream(**request))) for request in requests]
    least_pool()
    with Watched(bundle, context=1200, slots=64, max_queue=200, threads=1) as appliance:
        assert list(map(trace, together(appliance, requests))) == expected
        load = appliance.load
    assert 2 < max(map(len, appliance.batches)) < 8
    assert load.set_backs > 0
    assert (load.running, load.waiting, load.cache_in_use) == (0, 0, 0)
    assert 0 < load.cache_filled <= 1


LETTERS = {"type": "string", "minLength": 700, "maxLength": 700, "pattern": "^[a-z]*$"}


@pytest.mark.parametrize(
    "options",
    [
        {"max_steps": 2, "ignore_eos": True, "canvas_length": 50},
        AR | {"draft_tokens": 3, "logprobs": True, "repetition_penalty": 1.2},
        {"max_steps": 2, "schema": LETTERS, "draft_tokens": 0},
    ],
    ids=["diffusion", "drafts", "grammar"],
)
def test_the_youngest_is_set_back_and_resumes_unnoticed_while_the_oldest_never_waits(
    bundles, least_pool, options
):
    bundle = bundles("plain", "q4", "plain")
    requests = [
        options | {"prompt": prompt_of(30, n), "max_tokens": 600, "seed": n} for n in range(2)
    ]
    with Appliance(bundle, threads=1) as alone:
        expected = [trace(list(alone.stream(**request))) for request in requests]
    least_pool()
    with Watched(bundle, context=1100, slots=3, threads=1) as appliance:
        older, younger = together(appliance, requests)
        assert appliance.load.set_backs == 1
    assert [trace(older), trace(younger)] == expected
    gate = appliance.batches[0][0].sequence
    batches = [[s.sequence for s in batch if s.sequence is not gate] for batch in appliance.batches]
    oldest = next(batch[0] for batch in batches if batch)
    turns = [n for n, batch in enumerate(batches) if oldest in batch]
    assert turns[-1] - turns[0] + 1 == len(turns) > 20
    begun = next(n for n, event in enumerate(younger) if not isinstance(event, Progress))
    assert not any(isinstance(event, Progress) for event in younger[begun:])
    assert younger[-1].stats.queue_seconds < older[-1].stats.seconds / 2


def test_a_request_waits_for_pages_in_its_place_and_prefixes_go_before_anyone_is_set_back(
    bundles, least_pool
):
    least_pool()
    with Watched(bundles(), context=2048, slots=4) as appliance:
        appliance.chat(prompt_of(1900, 9), **BRIEF)
        assert appliance.load.cache_filled > 0.9
        run, loads = appliance.runner.run_backbone, []
        appliance.runner.run_backbone = lambda rows: (loads.append(appliance.load), run(rows))[1]
        requests = [BRIEF | {"prompt": prompt_of(n, n)} for n in (1200, 1300, 20)]
        first, *later = together(appliance, requests)
        assert appliance.load.set_backs == 0
    assert Load(running=1, waiting=2) in loads
    assert 0.55 < max(load.cache_in_use for load in loads) < 0.7
    assert [events[0].describe() for events in later] == [
        f"Waiting, with {ahead} ahead in the queue" for ahead in (1, 2)
    ]
    assert all(events[-1].stats.queue_seconds > first[-1].stats.prefill_seconds for events in later)


@pytest.mark.parametrize("role", ["system", "user"])
def test_requests_that_arrive_together_encode_their_shared_beginning_once(bundles, role):
    text = prompt_of(1500)

    def request(n):
        own = f"{n}{prompt_of(300, n)}"
        turns = [said(role, text), said("user", own)] if role == "system" else text + own
        return BRIEF | {"prompt": turns}

    requests = [*map(request, range(5)), BRIEF | {"prompt": "Unrelated"}]
    with Appliance(bundles(), slots=1) as alone:
        expected = [trace(list(alone.stream(**request))) for request in requests]
    with Watched(bundles(), slots=8) as appliance:
        *answers, unrelated = events = together(appliance, requests)
    assert list(map(trace, events)) == expected
    assert encoded(appliance) < 1500 + 5 * 320 + 50
    assert [reply.stats.cached_tokens > 1480 for *_, reply in answers] == [False, *[True] * 4]
    assert unrelated[-1].stats.seconds < answers[1][-1].stats.queue_seconds
    assert any(0 < e.done < 1400 for e in answers[1] if isinstance(e, Progress))


def test_those_who_wait_for_a_cancelled_request_take_over_where_it_stopped(bundles):
    turns = [[said("system", prompt_of(1500)), said("user", str(n))] for n in range(3)]
    with Watched(bundles(), chunk_tokens=100) as appliance:
        run, streams = appliance.runner.run_backbone, []

        def close_in_sixth(segments):
            states = run(segments)
            if len(appliance.batches) == 6:
                streams[0].close()
            return states

        appliance.runner.run_backbone = close_in_sixth
        appliance.running.clear()
        streams += [appliance.stream(own, **BRIEF) for own in turns]
        appliance.running.set()
        assert all(list(stream)[-1].token_ids for stream in streams[1:])
    assert encoded(appliance) < 1500 + 200


def test_a_batch_keeps_to_its_planned_rows_and_replies_take_turns(bundles, monkeypatch):
    monkeypatch.setattr(MemoryPlan, "most_canvas_rows", 40)
    monkeypatch.setattr(MemoryPlan, "most_round_rows", 12)
    canvases = {"max_steps": 6, "confidence_threshold": 0, "max_tokens": 1}
    kinds = [canvases] * 5 + [canvases | {"canvas_length": 90}]
    kinds += [AR | {"draft_tokens": 8, "max_tokens": 30}] * 4
    requests = [kind | {"prompt": f"Say {n}", "seed": n} for n, kind in enumerate(kinds)]
    with Watched(bundles("plain", "q4", "plain"), slots=11) as appliance:
        crowded = list(map(trace, together(appliance, requests)))
        batches = appliance.batches.copy()
        assert crowded == [trace(list(appliance.stream(**request))) for request in requests]
    passes = [[s for s in batch if isinstance(s, CanvasPass)] for batch in batches]
    assert {tuple(len(s.ids) for s in own) for own in passes} <= {(), (16,), (16, 16), (90,)}
    rounds = [[1 + s.most_drafts for s in batch if isinstance(s, Round)] for batch in batches]
    assert max(map(sum, rounds)) == 12
    turns = Counter()
    for own in passes:
        turns.update(s.sequence for s in own)
        assert max(turns.values(), default=0) < 4 or (len(turns) == 6 and min(turns.values()) > 1)


def test_a_job_that_has_ended_in_any_way_says_so_once_and_lets_go_of_its_prompt(bundles):
    ended, tasks = Counter(), []
    with Stepped(bundles(), "Hello", slots=1) as appliance:
        submit = appliance._scheduler.submit

        def watched(task, on_end=None):
            number = len(tasks)
            tasks.append(weakref.ref(task))
            return submit(task, lambda: (ended.update([number]), on_end and on_end()))

        appliance._scheduler.submit = watched
        done, cancelled, closed = (appliance.stream("Hi") for _ in range(3))
        cancelled.close()
        appliance.allow(3)
        list(done)
        appliance._scheduler._executor.stop()
    gc.collect()
    assert ended == {0: 1, 1: 1, 2: 1}
    assert [task() for task in tasks] == [None] * 3
    with pytest.raises(GemkilnError, match="closed"):
        list(closed)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("read", [next, lambda stream: asyncio.run(stream.__anext__())])
def test_a_stream_inherited_through_fork_raises_what_a_new_call_does(bundles, read):
    with Stepped(bundles(), "Hello") as appliance:
        stream = appliance.stream("Hi")
        if not (child := os.fork()):
            messages = set()
            try:
                signal.alarm(20)
                for use in (lambda: read(stream), lambda: appliance.chat("Hi")):
                    with pytest.raises(GemkilnError, match="does not survive fork") as raised:
                        use()
                    messages.add(str(raised.value))
                assert appliance.load.waiting == 0
                os._exit(len(messages) - 1)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        appliance.allow()
        assert list(stream)[-1].text == "Hello"
