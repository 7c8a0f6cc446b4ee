import pytest

from gemkiln import Delta
from tests.support.scripted import saying, tokens


def reply_to(bundle, said, **options):
    """The reply, which must be the same wherever the canvas edges fall, streamed or not."""
    replies = set()
    with saying(bundle, said) as appliance:
        for canvas_length in (1, 2, 3, 256):
            *events, reply = appliance.stream("Hi", canvas_length=canvas_length, **options)
            deltas = [event for event in events if isinstance(event, Delta)]
            assert "".join(delta.text for delta in deltas) == reply.text
            assert "".join(delta.thinking for delta in deltas) == reply.thinking
            replies.add((reply.thinking, reply.text, reply.finish_reason, len(reply.token_ids)))
    [only] = replies
    return only


@pytest.mark.parametrize(
    "said, thinking, expected",
    [
        ("<|channel>thought\n<channel|>Oslo.", False, ("", "Oslo.")),
        ("<|channel>thought\nOslo.", False, ("", "Oslo.")),
        ("<|channel>thought\nHm.<channel|>Oslo.", False, ("Hm.", "Oslo.")),
        ("<|channel>thought\n想一想<channel|>答案是🦉", True, ("想一想", "答案是🦉")),
        ("<|channel>though it<channel|>is", True, ("though it", "is")),
        ("thought experiments", False, ("", "thought experiments")),
        ("thought\nexperiments", True, ("", "thought\nexperiments")),
        ("a<pad>b<channel|>c", False, ("", "abc")),
    ],
)
def test_thinking_and_text_are_told_apart(bundles, said, thinking, expected):
    assert reply_to(bundles(), said, thinking=thinking)[:3] == (*expected, "stop")


def test_a_thought_that_is_cut_off_is_only_thinking(bundles):
    reply = reply_to(bundles(), "<|channel>thought\nOslo is", thinking=True, max_tokens=13)
    assert reply == ("Oslo", "", "length", 13)


@pytest.mark.parametrize(
    "stop, text, through",
    [
        ("END", "one EN two ", "one EN two END"),
        (["three", "N t"], "one E", "one EN t"),
        ("🦉", "one EN two END three ", "one EN two END three 🦉"),
        ("🦉!?", "one EN two END three 🦉!", "one EN two END three 🦉!<turn|>"),
    ],
)
def test_a_stop_string_cuts_the_text_at_the_token_that_completes_it(bundles, stop, text, through):
    reply = reply_to(bundles(), "one EN two END three 🦉!", stop=stop)
    assert reply == ("", text, "stop", len(tokens(through)))


def test_a_stop_string_in_a_thought_stops_nothing(bundles):
    reply = reply_to(bundles(), "<|channel>thought\nEND<channel|>ok", thinking=True, stop="END")
    assert reply[:2] == ("END", "ok")
