import pytest
from PIL import Image

from gemkiln import Appliance, Step
from gemkiln.runner.segments import Chunk
from gemkiln_export.generated.tokenizer import MARKER_IDS
from tests.support.scripted import Watched
from tests.support.small_models import picture, prompt_of

SHORT = {"max_tokens": 16, "max_steps": 2, "seed": 1, "image_tokens": 70}


def said(role, content):
    return {"role": role, "content": content}


@pytest.fixture
def ask(bundles):
    """Returns the reply, after checking it and its stats against a cold start and the real work."""

    def asked(appliance, *request):
        appliance.batches.clear()
        *events, reply = appliance.stream(*request, **SHORT)
        with Appliance(bundles()) as cold:
            expected = [e for e in cold.stream(*request, **SHORT) if isinstance(e, Step)]
        assert [event for event in events if isinstance(event, Step)] == expected
        encoded = sum(
            len(s.ids) for batch in appliance.batches for s in batch if isinstance(s, Chunk)
        )
        assert encoded == reply.stats.prompt_tokens - reply.stats.cached_tokens
        return reply

    return asked


@pytest.mark.parametrize("length", [4000, 4032])
def test_a_second_turn_encodes_only_the_last_reply_and_the_new_message(bundles, ask, length):
    history = [said("user", prompt_of(length))]
    with Watched(bundles(), context=4200, slots=1) as appliance:
        first = ask(appliance, history)
        second = ask(appliance, [*history, said("assistant", "Yes."), said("user", "Why?")])
        other = ask(appliance, [*history, said("assistant", "No."), said("user", "Why?")])
    assert [reply.stats.cached_tokens for reply in (first, second, other)] == [0, length, length]
    assert second.stats.prompt_tokens == length + 25


def test_a_system_turn_far_behind_the_window_serves_other_conversations(bundles, ask):
    system = said("system", prompt_of(500))
    with Watched(bundles()) as appliance:
        ask(appliance, [system, said("user", prompt_of(900, 1))])
        second = ask(appliance, [system, said("user", "?" + prompt_of(900, 2))])
    assert second.stats.cached_tokens == second.prompt_ids.index(MARKER_IDS["<|turn>"], 2) == 495


def test_a_shared_text_is_reused_at_once_near_its_end_and_from_the_third_time_elsewhere(
    bundles, ask
):
    text = prompt_of(1016)
    with Watched(bundles()) as appliance:
        cached = [
            ask(appliance, text + ending).stats.cached_tokens
            for ending in ("1" * 600, "2" * 600, "3" * 600, "3" * 500 + "4")
        ]
    assert cached == [0, 0, 1007, 1507]


def test_the_least_recently_used_goes_first(bundles, ask):
    a, b, c, d = (f"{n}{prompt_of(600, n)}" for n in range(4))
    with Watched(bundles(), context=2048, slots=1) as appliance:
        cached = [ask(appliance, p).stats.cached_tokens > 600 for p in (a, b, c, a, d, a, c, b)]
    assert cached == [False, False, False, True, False, True, True, False]


def test_a_red_square_and_then_a_blue_one_of_the_same_name_are_told_apart(bundles, ask, tmp_path):
    replies = []
    with Watched(bundles()) as appliance:
        for colour in ("red", "blue", "red"):
            Image.new("RGB", (40, 40), colour).save(tmp_path / "square.png")
            replies.append(ask(appliance, "What?", [tmp_path / "square.png"]))
    assert replies[0].prompt_ids == replies[1].prompt_ids
    assert [r.stats.cached_tokens for r in replies] == [0, 8, replies[0].stats.prompt_tokens]


def test_a_pictures_features_serve_other_prompts_until_newer_ones_crowd_them_out(
    bundles, ask, monkeypatch
):
    monkeypatch.setattr("gemkiln.runner.picture_cache.REMEMBERED_IMAGE_TOKENS", 140)
    with Watched(bundles()) as appliance:
        computed = []
        for turn, seed in enumerate([0, 1, 0, 2, 0, 1]):
            ask(appliance, [said("system", str(turn)), said("user", "?")], [picture(9, 9, seed)])
            computed.append(len(appliance.pictures))
    assert computed == [1, 2, 2, 3, 3, 4]
