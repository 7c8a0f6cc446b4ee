import tracemalloc

import pytest

from gemkiln import ContextError
from tests.support.scripted import saying
from tests.support.small_models import picture


def conversation(exchanges):
    messages = [{"role": "system", "content": "Be brief."}]
    for number in range(exchanges):
        messages += [
            {"role": "user", "content": f"Question {number:02}"},
            {"role": "assistant", "content": f"Answer {number:02}"},
        ]
    return messages[:-1]


@pytest.fixture(scope="module")
def appliance(bundles):
    with saying(bundles(), "Yes.", context=1024) as opened:
        yield opened


def test_too_long_a_conversation_is_refused_with_the_numbers_and_the_way_out(appliance):
    with pytest.raises(ContextError, match=r"has 1,\d+ tokens.* of 1,024\. .*truncate"):
        appliance.chat(conversation(40))


def test_with_truncate_whole_old_exchanges_go_and_the_reply_says_so(appliance):
    messages = conversation(40)
    reply = appliance.chat(messages, truncate=True)
    dropped = reply.stats.dropped_messages
    assert dropped % 2 == 0
    assert reply.prompt_ids == appliance.chat([messages[0], *messages[1 + dropped :]]).prompt_ids
    assert 1024 / 2 < len(reply.prompt_ids) <= 1024 * 3 / 4
    assert f"oldest {dropped} messages were left out" in reply.describe()
    assert not appliance.chat(conversation(5), truncate=True).stats.dropped_messages


CALL = {"id": "a", "function": {"name": "f", "arguments": {}}}


@pytest.mark.parametrize(
    "untidy",
    [
        [{"role": "assistant", "tool_calls": [CALL, CALL | {"id": "b"}]}],
        [{"role": "tool", "tool_call_id": "lost", "content": "4"}],
        [{"role": "assistant", "reasoning": "Hm."}, {"role": "assistant", "content": "No."}],
    ],
)
def test_dropped_messages_are_the_callers_however_the_history_is_mended(appliance, untidy):
    messages = [{"role": "user", "content": "a" * 2000}, *untidy, {"role": "user", "content": "?"}]
    assert appliance.chat(messages, truncate=True).stats.dropped_messages == len(messages) - 1


def test_the_cut_moves_in_strides_so_that_most_turns_still_find_the_cache(appliance):
    stats = [appliance.chat(conversation(n), truncate=True).stats for n in range(50, 71)][1:]
    assert sum(each.cached_tokens > 500 for each in stats) >= 13


def test_a_last_message_that_cannot_fit_is_never_cut(appliance):
    with pytest.raises(ContextError) as refusal:
        appliance.chat([*conversation(2), {"role": "user", "content": "a" * 2000}], truncate=True)
    assert "truncate" not in str(refusal.value)


def test_pictures_count_and_go_with_their_turn(appliance):
    parts = [{"type": "image", "image": picture(9, 9)}]
    reply = appliance.chat([{"role": "user", "content": parts}] * 5, truncate=True, max_tokens=9)
    assert (reply.stats.dropped_messages, len(reply.prompt_ids)) == (2, 1 + 3 * (256 + 10) + 7)


def test_pictures_beyond_the_context_are_counted_but_not_held(appliance):
    tracemalloc.start()
    with pytest.raises(ContextError, match=r"has 21,8\d\d tokens"):
        appliance.chat("?", [picture(9, 9)] * 20, image_tokens=1120)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * 1089 * 12 * 12 * 3
