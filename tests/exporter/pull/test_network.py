"""A pull over a network that drops, limits, damages or refuses."""

import re
import socket

import pytest
from huggingface_hub import constants

from gemkiln import ExportError
from gemkiln_export.export import export
from gemkiln_export.hub import connections
from gemkiln_export.hub import repository as client
from tests.support.pulls import PUBLISHED, is_body, pull


@pytest.mark.parametrize("has_ranges", [True, False], ids=["ranges", "a mirror without ranges"])
def test_dropped_connections_are_resumed(hub, assert_stored, has_ranges):
    drops = iter(range(1, 6))
    hub.ranges = has_ranges
    hub.meddle = lambda *asked: asked[2][: 2_000 * next(drops, 10**6) if is_body(*asked) else None]
    assert "Interrupted" in pull()
    assert_stored()
    assert hub.waits
    assert (hub.weights_fetched() == hub.size) == has_ranges


def test_a_mirror_without_ranges_sends_each_shard_once_after_its_header(hub, assert_stored):
    hub.ranges, asked = False, []

    def note(handler, name, content):
        if is_body(handler, name, content):
            asked.append(name)
        return content

    hub.meddle = note
    pull()
    assert_stored()
    assert asked == hub.shards


def test_a_mirror_without_ranges_is_resumed_over_one_connection(
    hub, interrupted, assert_stored, monkeypatch
):
    monkeypatch.setattr(connections, "CONNECTIONS", 8)
    hub.ranges, hub.fetched = False, {}
    pull()
    assert_stored()
    assert hub.weights_fetched() == len(hub.files[hub.shards[-1]])


def test_a_rate_limit_is_waited_out_for_as_long_as_it_asks(hub, assert_stored):
    limits = {
        ("HEAD", "tokenizer.json"): {"Retry-After": 7},
        ("GET", hub.shards[1]): {"RateLimit": '"resolvers";r=0;t=41'},
    }

    def limit(handler, name, content):
        headers = limits.pop((handler.command, name), None)
        return handler.answer(b"", 429, headers) if headers else content

    hub.meddle = limit
    assert "Waiting 42" in pull()
    assert_stored()
    assert hub.waits == [8, 42]  # the client adds a second
    hub.waits.clear()
    hub.meddle = lambda handler, *_: handler.answer(b"", 429, {"RateLimit": '"api";r=9;t=170'})
    assert re.search("429. Set HF_TOKEN", pull("diffusiongemma", "--name", "other", expect=1))
    assert hub.waits == [1, 2, 4, 8, 8]


def test_a_damaged_shard_is_caught_and_fetched_again(hub, assert_stored):
    def flip(handler, name, content):
        damage = name == hub.shards[-2] and is_body(handler, name, content)
        return content[:-1] + bytes([content[-1] ^ 1]) if damage else content

    hub.meddle = flip
    assert f"{hub.shards[-2]} arrived damaged" in pull(expect=1)
    hub.meddle = lambda _handler, _name, content: content
    pull()
    assert_stored()
    assert hub.fetched[hub.shards[-2]] == 2 * len(hub.files[hub.shards[-2]])
    assert hub.weights_fetched() < 1.5 * hub.size


@pytest.mark.parametrize(
    "arrange, message",
    [
        (lambda hub: setattr(hub, "token", "hf_a"), r"refused access \(401\).*HF_TOKEN"),
        (
            lambda hub: vars(hub).update(token="hf_a", refusal={"X-Error-Code": "GatedRepo"}),
            "gated",
        ),
        (
            lambda hub: setattr(
                hub, "meddle", lambda to, *_: to.answer(b"", 402, {"X-Error-Message": "No credit."})
            ),
            r'answered 402\. The hub says: "No credit"\. Check the plan',
        ),
        (
            lambda hub: setattr(
                hub,
                "meddle",
                lambda to, name, content: (
                    to.answer(b'{"error": "Egress limit\\nreached"}', 402)
                    if to.command == "GET" and name.endswith(".safetensors")
                    else content
                ),
            ),
            r'402\. The hub says: "Egress limit reached"',
        ),
        (lambda hub: hub.repos.clear(), "no folder or public model has that name"),
        (lambda hub: hub.files.pop(hub.shards[1]), "has no model-00002"),
        (lambda hub: hub.files.pop("tokenizer.json"), "tokenizer.json is missing"),
        (lambda hub: hub.files.update({"config.json": b'{"model_type": "mistral"}'}), "'mistral'"),
        (lambda hub: hub.repos.update({PUBLISHED: {"a.gguf": b"GGUF"}}), "GGUF format"),
        (lambda hub: hub.files.update({hub.shards[0]: hub.files[hub.shards[0]][:-1]}), "truncated"),
        (
            lambda hub: hub.files.update(
                {"model.safetensors.index.json": b'{"weight_map": {"a": "../a.safetensors"}}'}
            ),
            "no safetensors file beside it",
        ),
        (
            lambda hub: setattr(hub, "meddle", lambda _, n, c: c.replace(b"bos", b"BOS")),
            "arrived damaged",
        ),
        (lambda hub: hub.go_offline(), "Cannot reach .* bring the checkpoint on a disk.*pull DIR"),
    ],
    ids=[
        "401",
        "gated",
        "402",
        "402 in a body",
        "404",
        "no shard",
        "no tokenizer",
        "mistral",
        "gguf",
        "short",
        "path",
        "damaged",
        "offline",
    ],
)
def test_a_refusal_comes_at_once_in_one_line_and_leaves_nothing(hub, own_home, arrange, message):
    arrange(hub)
    [line] = pull(expect=1).splitlines()
    assert re.search(f"^Error: .*{message}", line)
    assert hub.weights_fetched() < hub.size / 100
    assert not hub.waits
    assert not list(own_home.glob("models/*"))


@pytest.mark.parametrize(
    "name, value", [("HF_TOKEN", "hf_é"), ("ALL_PROXY", "socks://127.0.0.1:1")]
)
def test_a_variable_that_the_client_cannot_use_gets_one_line(hub, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    [line] = pull(expect=1).splitlines()
    assert "HF_TOKEN, HF_ENDPOINT and the proxy variables" in line


def test_export_says_what_to_do_about_a_file_above_the_clients_limit(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "MAX_HTTP_DOWNLOAD_SIZE", 500_000)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    with pytest.raises(ExportError, match=f"above 50 GB.*gemkiln pull {PUBLISHED}"):
        export(PUBLISHED, tmp_path / "out", "q4")
    assert not hub.weights_fetched()


def test_offline_mode_asks_nothing_of_the_hub(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert re.search("offline mode.* on a disk", pull(expect=1))
    assert not hub.fetched


def test_a_network_that_never_answers_is_given_up_on(hub, monkeypatch):
    monkeypatch.setattr(client, "FIRST_ANSWER_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = constants.HUGGINGFACE_CO_URL_TEMPLATE
        url = url.replace(str(hub.server_port), str(silent.getsockname()[1]))
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        assert re.search("no answer in 0.2 s.* on a disk", pull(expect=1))
