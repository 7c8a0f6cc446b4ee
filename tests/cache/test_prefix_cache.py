import pytest
from PIL import Image

from gemkiln import Appliance, RawPrompt, Step
from gemkiln.runner.segments import Chunk
from gemkiln_export.generated.tokenizer import MARKER_IDS
from tests.support.scripted import Watched, saying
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


def test_unrelated_prompts_displace_a_costly_conversation_only_once_it_is_old(bundles):
    history = [said("user", prompt_of(4000))]
    with saying(bundles(), "Yes.", context=8192, slots=1) as appliance:

        def cached_after(others):
            for n in others:
                appliance.chat(f"{n} {prompt_of(200, n)}")
            history.extend([said("assistant", "Yes."), said("user", "Why?")])
            return appliance.chat(history).stats.cached_tokens

        appliance.chat(history)
        assert cached_after(range(30)) == 4000
        assert cached_after(range(30, 60)) == 4025
        assert cached_after(range(60, 400)) < 20


@pytest.mark.parametrize("thinking", [False, True])
def test_a_tool_loop_among_other_users_encodes_only_what_is_new_at_each_turn(thinking):
    tools = [{"type": "function", "function": {"name": "look"}}]
    history = [said("system", prompt_of(300)), said("user", "Go")]
    with saying("starter", "Yes.", context=16_384, slots=1) as appliance:
        before = appliance.chat(history, tools=tools, thinking=thinking).stats
        for turn in range(25):
            call = {"id": f"c{turn}", "function": {"name": "look", "arguments": {"n": turn}}}
            history += [
                said("assistant", "") | {"tool_calls": [call]},
                said("tool", prompt_of(300, turn)) | {"tool_call_id": call["id"]},
            ]
            for other in range(3):
                appliance.chat(f"{turn} {other} {prompt_of(150, turn)}")
            stats = appliance.chat(history, tools=tools, thinking=thinking).stats
            assert stats.cached_tokens >= before.prompt_tokens - 10 * thinking
            before = stats


def test_a_reply_that_the_next_prompt_spells_as_it_was_written_is_not_encoded_again(bundles):
    options = {"seed": 0, "ignore_eos": True, "logprobs": True}
    with Appliance(bundles()) as appliance:
        first = appliance.chat("Hi", mode="autoregressive", max_tokens=200, **options)
        longer = RawPrompt([*first.prompt_ids, *first.token_ids, 70, 71])
        warm = appliance.chat(longer, max_tokens=5, **options)
    with Appliance(bundles()) as appliance:
        assert appliance.chat(longer, max_tokens=5, **options).logprobs == warm.logprobs
    assert warm.stats.cached_tokens == len(first.prompt_ids) + 199
