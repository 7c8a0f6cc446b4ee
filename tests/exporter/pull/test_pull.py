"""`gemkiln pull`, with the real client against a hub on loopback."""

import itertools
import json
import os
import re
import shutil
import socket
from contextlib import suppress
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants
from safetensors.torch import load_file, save

from gemkiln import ExportError
from gemkiln.backends.machine import Memory
from gemkiln.store.last_used import default_model, remember
from gemkiln.store.names import place_for, stored_models, unfinished_pulls
from gemkiln.store.opening import open_bundle
from gemkiln_export.export import export
from gemkiln_export.hub import connections, ranges
from gemkiln_export.hub import repository as client
from gemkiln_export.hub.names import PUBLISHED_DRAFTER
from gemkiln_export.hub.repository import Repository
from gemkiln_export.pull.pull import Pull
from tests.support import block_drafters
from tests.support.hub import COMMIT, files_of
from tests.support.pulls import PUBLISHED, is_body, pull, resharded
from tests.support.tools import in_process


def test_it_states_its_needs_stores_the_bundle_and_makes_it_the_default(
    hub, assert_stored, tmp_path
):
    remember("starter")
    told = pull()
    assert re.match(
        r".*\n +Download +\d.* MB\n +Disk +up to .*\n +Memory +\d.*\n.*\n.* shard 1 of", told
    )
    assert "100%" in told
    assert (assert_stored().source.name, assert_stored().source.revision) == (PUBLISHED, COMMIT)
    assert hub.weights_fetched() == hub.size
    assert not list(tmp_path.glob("hub/**/*.safetensors"))
    assert default_model().name == "diffusiongemma"
    hub.fetched.clear()
    assert "already stored" in pull()
    assert "gemkiln rm diffusiongemma" in pull("diffusiongemma", "--precision", "q8", expect=1)
    assert not hub.fetched
    pull(PUBLISHED, "--precision", "q8", "--name", "finer")
    assert_stored("finer", "q8")


def test_a_dry_run_fetches_headers_alone_and_leaves_nothing(hub, own_home):
    assert "Download" in pull("diffusiongemma", "--dry-run")
    assert 0 < hub.weights_fetched() < hub.size / 100
    assert not list(own_home.glob("models/*"))


def test_a_running_pull_is_locked_and_an_unfinished_one_is_named(hub, assert_stored, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    hub.token = "hf_secret"

    def intrude(*_):
        assert "Another pull" in in_process("rm", "diffusiongemma", expect=1).stderr
        assert "Another pull" in pull(expect=1)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Pull(place_for("diffusiongemma"), "q4", None, lambda _: None, intrude).run(
            Repository(PUBLISHED)
        )
    assert re.search(r"diffusiongemma .* unfinished", in_process("models").stdout)
    assert "unfinished" in in_process("chat", "diffusiongemma", "-p", "Hi", expect=1).stderr
    hub.commit = "decade" * 6 + "4567"  # as after a change to the model card
    pull()
    assert_stored()


def test_a_stop_at_any_point_is_resumed(hub, checkpoints, tmp_path):
    hub.repos["org/other"] = resharded(checkpoints("wide"), 5, shuffle=True)
    allowed = 0

    def stop(*_):
        nonlocal left
        if (left := left - 1) < 0:
            raise KeyboardInterrupt

    work = Pull(tmp_path / "model", "q4", None, lambda _: None, stop)
    while not work.destination.exists():
        left = allowed = 2 * allowed + 1
        with pytest.raises(KeyboardInterrupt):
            work.run(Repository("org/other"))
            raise KeyboardInterrupt
    assert allowed > 100
    assert (
        open_bundle(work.destination).manifest.files
        == export(str(checkpoints("wide")), tmp_path / "direct", "q4").files
    )


@pytest.fixture
def interrupted(hub, monkeypatch):
    monkeypatch.setattr(connections, "CONNECTIONS", 1)  # so that waits and bytes can be counted
    hub.meddle = lambda *asked: b"" if asked[1] == hub.shards[-1] and is_body(*asked) else asked[2]
    assert "pull again to resume" in pull(expect=1)
    assert (hub.waits, list(unfinished_pulls())) == (list(ranges.WAITS), ["diffusiongemma"])
    hub.meddle = lambda _handler, _name, content: content


def test_unfinished_work_is_neither_lost_nor_used_for_anything_else(
    hub, interrupted, assert_stored, monkeypatch
):
    other = pull("diffusiongemma", "--precision", "full", "--dry-run", expect=1)
    assert re.search("--precision q4.*gemkiln rm diffusiongemma", other)
    assert "--target cpu" in pull("diffusiongemma", "--target", "cuda", expect=1)
    with monkeypatch.context() as patch:
        patch.setitem(hub.files, hub.shards[0], hub.files[hub.shards[0]][:-4] + b"else")
        fetched = dict(hub.fetched)
        assert "has changed since" in pull(expect=1)
        hub.fetched = fetched  # without the header of the other weights
    pull()
    assert_stored()
    assert hub.weights_fetched() == hub.size


def test_the_work_of_another_exporter_is_begun_again(hub, interrupted, assert_stored, monkeypatch):
    monkeypatch.setattr("gemkiln_export.pull.journal.LAYOUT_CODE", ["*.py"])
    hub.fetched.clear()
    assert "starts again" in pull()
    assert_stored()
    assert hub.weights_fetched() > 0.99 * hub.size


def test_a_pull_that_the_first_release_left_starts_again(hub, assert_stored, own_home):
    work = own_home / "models/.diffusiongemma.pull"
    job = {"source": PUBLISHED, "precision": "q4", "target": "cpu", "weights": "1", "exporter": "2"}
    left = {
        "job": json.dumps(job).encode(),
        f"kept/{hub.shards[0]}": b"",
        f"source/{hub.shards[1]}": hub.files[hub.shards[1]][:100_000],
        "bundle/backbone.weights": b"x" * 10**7,
    }
    for name, content in left.items():
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_bytes(content)
    assert "starts again" in pull("diffusiongemma", "--dry-run")
    assert all((work / name).read_bytes() == content for name, content in left.items())
    assert "starts again" in pull()
    assert_stored()


def test_pulling_from_a_disk_clears_an_unfinished_download(interrupted, checkpoints, assert_stored):
    pull(checkpoints("wide"), "--name", "diffusiongemma")
    assert assert_stored().source.name == str(checkpoints("wide"))


def test_a_stop_at_a_flush_to_disk_loses_no_download(hub, assert_stored, monkeypatch):
    def stop(_descriptor):
        nonlocal left
        if (left := left - 1) < 0:
            raise KeyboardInterrupt

    work = Pull(place_for("diffusiongemma"), "q4", None, lambda _: None, lambda *_: None)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", stop)
        left = 3
        assert "The same command resumes" in pull(expect=130)
    for allowed in itertools.count():
        left = allowed
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(os, "fsync", stop)
            work.run(Repository(PUBLISHED))
        if stored_models():
            break
    assert "already stored" in pull()
    assert_stored()
    assert hub.weights_fetched() == hub.size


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


def test_too_little_disk_or_memory_is_found_before_the_download(hub, assert_stored, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1_000_000))
        assert re.search(r"needs \S+ MB of disk space.* 1.0 MB free", pull(expect=1))
    monkeypatch.setattr(
        "gemkiln.scheduler.memory.fitting.measure_memory", lambda: Memory(10**6, 10**6)
    )
    assert re.search(r"of 1.0 MB here\n.*too little memory.*--precision", pull(expect=1))
    assert hub.weights_fetched() < hub.size / 50
    pull("diffusiongemma", "--target", "cpu")
    assert_stored()
    assert default_model() == "starter"


def test_a_pull_for_a_gpu_elsewhere_gives_the_bundle_that_export_gives(hub, bundles):
    assert "no GPU can be used here" in pull("diffusiongemma", "--target", "cuda")
    exported = open_bundle(bundles("wide", "q4", None, "cuda"))
    assert open_bundle("diffusiongemma").manifest.files == exported.manifest.files
    assert default_model() == "starter"


def test_the_hub_cache_is_used_and_left_as_it_was(hub, assert_stored, tmp_path):
    def cache(*patterns):
        huggingface_hub.snapshot_download(PUBLISHED, allow_patterns=list(patterns))
        hub.fetched.clear()
        return {path: path.read_bytes() for path in tmp_path.glob("hub/hub/*/snapshots/*/*")}

    cache(*hub.shards[1:])
    pull("diffusiongemma", "--name", "partly")
    assert_stored("partly")
    assert hub.weights_fetched() == len(hub.files[hub.shards[0]])
    cached = cache("*")
    assert re.search("Download +nothing", pull())
    assert (assert_stored().source.revision, hub.fetched) == (COMMIT, {})
    hub.go_offline()
    pull("diffusiongemma", "--name", "offline")
    assert assert_stored("offline") == assert_stored()
    assert all(path.read_bytes() == content for path, content in cached.items())


@pytest.mark.parametrize("name", ["../up", ".hidden", "starter", "a b"])
def test_a_name_that_is_no_plain_one_is_refused(checkpoints, own_home, name):
    assert "cannot be called" in pull(checkpoints(), "--name", name, expect=1)
    assert not list(own_home.rglob("*"))


def test_tied_copies_in_different_shards_are_still_compared(hub, checkpoints, tmp_path):
    source = shutil.copytree(checkpoints(), tmp_path / "source")
    table = load_file(source / "model.safetensors")["model.decoder.embed_tokens.weight"]
    (source / "head.safetensors").write_bytes(save({"lm_head.weight": table + 1}))
    hub.repos["org/untied"] = resharded(source, 30, shuffle=True)
    with pytest.raises(ExportError, match=r"lm_head\.weight differs"):
        Pull(tmp_path / "model", "q4", None, lambda _: None, lambda *_: None).run(
            Repository("org/untied")
        )


@pytest.fixture
def offer_drafter(hub, drafters):
    return lambda geometry="wide": hub.repos.update(
        {PUBLISHED_DRAFTER: files_of(drafters(geometry))}
    )


def test_gemma4_comes_with_its_drafter(
    hub, offer_drafter, checkpoints, bundles, own_home, tmp_path
):
    hub.repos["google/gemma-4-26B-A4B-it"] = files_of(checkpoints("gemma4-plain"))
    offer_drafter("gemma4-plain")
    assert re.search(
        f"Drafter +{PUBLISHED_DRAFTER}: .* kB to download", pull("gemma4", "--dry-run")
    )
    assert hub.weights_fetched() < 50_000
    assert "with a drafter" in pull("gemma4")
    manifest = open_bundle("gemma4").manifest
    assert manifest.files == open_bundle(bundles("gemma4-plain", "q4", "plain")).manifest.files
    assert manifest.drafter.source.revision == COMMIT
    assert not [*(own_home / "models").glob(".*"), *tmp_path.glob("hub/**/*.safetensors")]


def test_gemma4_lists_its_drafters_and_takes_a_block_drafter_from_the_hub(
    hub, offer_drafter, checkpoints, tmp_path
):
    hub.repos["google/gemma-4-26B-A4B-it"] = files_of(checkpoints("gemma4-plain"))
    hub.repos["someone/dspark"] = files_of(block_drafters.save("speculators", tmp_path / "d"))
    offer_drafter("gemma4-plain")
    said = pull("gemma4", "--dry-run")
    assert "z-lab/gemma-4-26B-A4B-it-DFlash" in said
    assert "gemkiln bench gemma4 --drafter" in said
    assert "z-lab" not in pull("gemma4", "--drafter", "someone/dspark")
    assert open_bundle("gemma4").manifest.drafter.architecture == "dspark"
    assert open_bundle("gemma4").blocks.head_tokens == 288


def test_a_later_pull_adds_a_missing_drafter_and_resumes_it(hub, offer_drafter, assert_stored):
    assert "Going on without the drafter" in pull()
    offer_drafter()
    assert "Drafter" not in pull("diffusiongemma", "--no-drafter")
    assert_stored()
    hub.fetched.clear()

    def cut_short(handler, name, content):
        if is_body(handler, name, content):
            return handler.answer(b"", 403)
        return content[:20_000] if name.endswith(".safetensors") else content

    hub.meddle = cut_short
    assert "runs without the drafter" in pull()
    hub.meddle = lambda _handler, _name, content: content
    assert "with a drafter" in pull()
    assert hub.fetched["model.safetensors"] == hub.weights_fetched()
    assert hub.weights_fetched() == len(hub.repos[PUBLISHED_DRAFTER]["model.safetensors"])
    assert not unfinished_pulls()
    assert "with a drafter" not in pull()
    (open_bundle("diffusiongemma").folder / "drafter.weights").write_bytes(b"")
    assert "with a drafter" in pull()


def test_a_named_drafter_that_does_not_fit_is_refused_before_the_weights(hub, drafters, own_home):
    assert "width is 64, and this model's is 128" in pull(
        "diffusiongemma", "--drafter", drafters(), expect=1
    )
    assert hub.weights_fetched() < hub.size / 10
    assert not stored_models()
