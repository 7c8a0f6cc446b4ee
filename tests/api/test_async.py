"""Streams in `with` blocks, and the API under asyncio."""

import asyncio
import threading

import pytest

from gemkiln import Appliance, ClosedError, Delta, Reply, RequestError, Step, Stream
from tests.support.scripted import Stepped

SHORT = {"seed": 1, "max_tokens": 20, "max_steps": 2}


@pytest.fixture(scope="module")
def app(bundles):
    with Appliance(bundles()) as opened:
        yield opened


def test_each_async_call_gives_what_its_plain_twin_does(app):
    questions = {"Is it?": ["yes", "no"]}

    async def all_three():
        return await asyncio.gather(
            app.achat("Hi", **SHORT),
            app.aread("A text", questions),
            app.afill("One [___] three", seed=1, max_steps=2),
        )

    reply, reading, filling = asyncio.run(all_three())
    assert reply.token_ids == app.chat("Hi", **SHORT).token_ids
    assert reading.answers == app.read("A text", questions).answers
    assert filling.text == app.fill("One [___] three", seed=1, max_steps=2).text


def test_a_stream_gives_the_same_events_to_both_kinds_of_loop(app):
    async def collect():
        async with await app.astream("Hi", **SHORT) as events:
            return [event async for event in events]

    with app.stream("Hi", **SHORT) as events:
        assert isinstance(events, Stream)
        plain = [event for event in events if isinstance(event, Step | Delta)]
    *awaited, reply = asyncio.run(collect())
    assert [event for event in awaited if isinstance(event, Step | Delta)] == plain
    assert isinstance(reply, Reply)


def test_waiting_requests_take_no_thread_and_cancelling_ends_them(bundles):
    async def crowd(app):
        tasks = [asyncio.create_task(app.achat(f"Hi {number}")) for number in range(40)]
        while app.load.running + app.load.waiting < len(tasks):
            await asyncio.sleep(0.01)
        threads = threading.active_count()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        return threads

    with Stepped(bundles(), "Hello") as app:
        before = threading.active_count()
        assert asyncio.run(crowd(app)) - before < 10
        assert (app.load.running, app.load.waiting) == (0, 0)


def test_leaving_a_with_block_ends_the_work(bundles):
    with Stepped(bundles(), "Hello") as app:
        with app.stream("Hi") as events:
            assert app.load.running == 1
        assert app.load.running == 0
        assert list(events) == []


def test_errors_carry_their_kind_and_parameter(bundles):
    with Appliance(bundles()) as app:
        with pytest.raises(RequestError) as refusal:
            asyncio.run(app.achat("Hi", top_p=2))
        assert refusal.value.param == "top_p"
        [in_a_batch] = app.chat_many(["Hi" * app.context], progress=False)
        assert in_a_batch.code == "context_length_exceeded"
        assert not app.closed
    assert app.closed
    with pytest.raises(ClosedError):
        asyncio.run(app.achat("Hi"))
