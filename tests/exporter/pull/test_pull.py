"""`gemkiln pull`, with the real client against a hub on loopback."""

import itertools
import json
import os
import random
import re
import shutil
import socket
import subprocess
import threading
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants
from safetensors.torch import load_file, save

from gemkiln import ExportError
from gemkiln.backends.machine import Memory
from gemkiln.cli.pull import PUBLISHED_DRAFTER
from gemkiln.store.last_used import default_model, remember
from gemkiln.store.names import stored_models, unfinished_pulls
from gemkiln.store.opening import open_bundle
from gemkiln_export.export import export
from gemkiln_export.hub import repository as client
from gemkiln_export.pull.pull import Pull
from tests.support.hub import COMMIT, files_of, running_hub
from tests.support.releases import write_release
from tests.support.tools import GEMKILN, in_process

PUBLISHED = "google/diffusiongemma-26B-A4B-it"


@pytest.fixture
def hub(checkpoints, own_home, tmp_path, monkeypatch):
    """Serves the published name, to this process and to any that gets its environment."""
    with running_hub({PUBLISHED: files_of(checkpoints("wide"))}, tmp_path / "hub") as server:
        server.files = server.repos[PUBLISHED]
        server.shards = sorted(name for name in server.files if name.endswith(".safetensors"))
        server.size = sum(len(server.files[name]) for name in server.shards)
        server.waits = []
        url = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub/hub"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(client, "time", SimpleNamespace(sleep=server.waits.append))
        huggingface_hub.close_session()
        yield server
    huggingface_hub.close_session()


@pytest.fixture
def assert_stored(bundles, own_home):
    def check(name="diffusiongemma", precision="q4"):
        manifest = open_bundle(name).manifest
        assert manifest.files == open_bundle(bundles("wide", precision)).manifest.files
        assert not list((own_home / "models").glob(".*"))
        return manifest

    return check


def pull(*arguments, expect=0):
    return in_process("pull", *(arguments or ["diffusiongemma"]), expect=expect).stderr


def is_body(handler, name, content):
    """A request for a shard's weights, and not for its header."""
    return handler.command == "GET" and name.endswith(".safetensors") and len(content) > 50_000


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


def resharded(folder, count, shuffle):
    tensors = {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}
    names = sorted(tensors)
    if shuffle:
        random.Random(0).shuffle(names)
    places = {
        name: f"part-{index * count // len(names):02}.safetensors"
        for index, name in enumerate(names)
    }
    files = {n: content for n, content in files_of(folder).items() if not n.startswith("model")}
    for shard in set(places.values()):
        files[shard] = save({name: tensors[name] for name in names if places[name] == shard})
    return files | {"model.safetensors.index.json": json.dumps({"weight_map": places}).encode()}


@pytest.mark.parametrize("layout", ["in order", "shuffled", "nvfp4"])
def test_any_sharding_gives_the_same_bundle_within_the_stated_disk(
    hub, checkpoints, tmp_path, layout
):
    source = checkpoints("wide")
    if layout == "nvfp4":
        source, _ = write_release("nvfp4-redhat", source, tmp_path)
    hub.repos["org/other"] = files = resharded(source, 12, shuffle=layout != "in order")
    stated, used = [], []

    def measure(*_):
        sizes = [path.stat() for path in (tmp_path / "store").rglob("*") if path.is_file()]
        used.append(sum(min(size.st_size, 512 * size.st_blocks) for size in sizes))

    def approve(needs):
        stated.append(needs)
        measure()

    manifest = Pull(tmp_path / "store/model", "q4", None, approve, measure).from_hub("org/other")
    assert manifest.files == export(str(source), tmp_path / "direct", "q4").files
    [needs] = stated
    assert 0.85 * needs.disk < max(used) - used[0] <= needs.disk
    assert needs.bundle == manifest.size
    if layout == "in order":
        assert needs.disk < needs.bundle + min(2 * max(map(len, files.values())), hub.size / 2)


def test_a_killed_pull_resumes_within_its_shard_and_is_locked_while_it_runs(
    hub, assert_stored, monkeypatch
):
    stalled, killed = threading.Event(), threading.Event()
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    hub.token, halfway = "hf_secret", hub.shards[-2]

    def stall(handler, name, content):
        if not (name == halfway and is_body(handler, name, content)) or killed.is_set():
            return content
        if hub.fetched[name] < 40_000:
            return content[:40_000]
        stalled.set()
        killed.wait(120)
        return None

    hub.meddle, environment = stall, hub.environment | {"HF_TOKEN": "hf_secret"}
    with subprocess.Popen([*GEMKILN, "pull", "diffusiongemma"], env=environment) as first:
        try:
            assert stalled.wait(120)
            assert "Another pull" in in_process("rm", "diffusiongemma", expect=1).stderr
            assert "Another pull" in pull(expect=1)
        finally:
            first.kill()
            killed.set()
    assert re.search(r"diffusiongemma .* unfinished", in_process("models").stdout)
    assert "unfinished" in in_process("chat", "diffusiongemma", "-p", "Hi", expect=1).stderr
    hub.commit = "decade" * 6 + "4567"  # as after a change to the model card
    pull()
    assert_stored()
    assert hub.weights_fetched() == hub.size


def test_stopping_at_any_point_loses_no_download(hub, checkpoints, tmp_path):
    hub.repos["org/other"] = resharded(checkpoints("wide"), 5, shuffle=True)
    allowed, asked = 0, []

    def note(handler, name, content):
        if is_body(handler, name, content):
            asked.append((name, len(content)))
        return content

    hub.meddle = note

    def stop(*_):
        nonlocal left
        if (left := left - 1) < 0:
            raise KeyboardInterrupt

    work = Pull(tmp_path / "model", "q4", None, lambda _: None, stop)
    while not work.destination.exists():
        left = allowed = 2 * allowed + 1
        with pytest.raises(KeyboardInterrupt):
            work.from_hub("org/other")
            raise KeyboardInterrupt
    assert allowed > 100
    assert (
        open_bundle(work.destination).manifest.files
        == export(str(checkpoints("wide")), tmp_path / "direct", "q4").files
    )
    assert len(asked) == len(set(asked))  # no shard was asked for from the same byte twice


@pytest.fixture
def interrupted(hub):
    hub.meddle = lambda *asked: b"" if asked[1] == hub.shards[-1] and is_body(*asked) else asked[2]
    assert "pull again to resume" in pull(expect=1)
    assert (hub.waits, list(unfinished_pulls())) == (list(client.WAITS), ["diffusiongemma"])
    hub.meddle = lambda _handler, _name, content: content


def test_unfinished_work_is_neither_lost_nor_used_for_anything_else(
    hub, interrupted, assert_stored, monkeypatch
):
    other = pull("diffusiongemma", "--precision", "full", "--dry-run", expect=1)
    assert re.search("--precision q4.*gemkiln rm diffusiongemma", other)
    assert "--target cpu" in pull("diffusiongemma", "--target", "cuda", expect=1)
    with monkeypatch.context() as patch:
        patch.setattr("gemkiln_export.pull.transfer.LAYOUT_CODE", ["*.py"])
        assert "has changed since" in pull(expect=1)
    with monkeypatch.context() as patch:
        patch.setitem(hub.files, hub.shards[0], hub.files[hub.shards[0]][:-4] + b"else")
        assert "has changed since" in pull(expect=1)
    pull()
    assert_stored()
    assert hub.weights_fetched() == hub.size


def test_pulling_from_a_disk_clears_an_unfinished_download(interrupted, checkpoints, assert_stored):
    pull(checkpoints("wide"), "--name", "diffusiongemma")
    assert assert_stored().source.name == str(checkpoints("wide"))


def test_a_stop_at_any_flush_to_disk_is_resumed(hub, assert_stored, monkeypatch):
    def stop(_descriptor):
        nonlocal left
        if (left := left - 1) < 0:
            raise KeyboardInterrupt

    for allowed in itertools.count():
        left = allowed
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", stop)
            pull(expect=130)
        if stored_models():
            break
    assert "already stored" in pull()
    assert_stored()
    assert hub.weights_fetched() == hub.size


@pytest.mark.parametrize("ranges", [True, False], ids=["ranges", "a mirror without ranges"])
def test_dropped_connections_are_resumed(hub, assert_stored, ranges):
    drops = iter(range(1, 20))
    hub.ranges = ranges
    hub.meddle = lambda *asked: asked[2][: 25_000 * next(drops, 99) if is_body(*asked) else None]
    assert "Interrupted" in pull()
    assert_stored()
    assert len(hub.waits) > 3
    assert (hub.weights_fetched() == hub.size) == ranges


def test_a_rate_limit_is_waited_out_for_as_long_as_it_asks(hub, assert_stored):
    limits = {
        ("HEAD", "config.json"): {"Retry-After": 7},
        ("GET", hub.shards[1]): {"RateLimit": '"resolvers";r=0;t=41'},
    }

    def limit(handler, name, content):
        headers = limits.pop((handler.command, name), None)
        return handler.answer(b"", 429, headers) if headers else content

    hub.meddle = limit
    pull()
    assert_stored()
    assert hub.waits == [7, 41]
    hub.waits.clear()
    hub.meddle = lambda handler, *_: handler.answer(b"", 429, {"RateLimit": '"api";r=9;t=170'})
    assert re.search("429. Set HF_TOKEN", pull("diffusiongemma", "--name", "other", expect=1))
    assert hub.waits == list(client.WAITS)


def test_a_damaged_shard_is_caught_and_alone_fetched_again(hub, assert_stored):
    def flip(handler, name, content):
        damage = name == hub.shards[-2] and is_body(handler, name, content)
        return content[:-1] + bytes([content[-1] ^ 1]) if damage else content

    hub.meddle = flip
    assert f"{hub.shards[-2]} arrived damaged" in pull(expect=1)
    hub.meddle = lambda _handler, _name, content: content
    pull()
    assert_stored()
    assert hub.weights_fetched() == hub.size + len(hub.files[hub.shards[-2]])


@pytest.mark.parametrize(
    "arrange, message",
    [
        (lambda hub: setattr(hub, "token", "hf_a"), r"refused access \(401\).*HF_TOKEN"),
        (
            lambda hub: vars(hub).update(token="hf_a", refusal={"X-Error-Code": "GatedRepo"}),
            "gated",
        ),
        (lambda hub: hub.repos.clear(), "no folder or public model has that name"),
        (lambda hub: hub.files.pop(hub.shards[1]), "has no model-00002"),
        (lambda hub: hub.files.pop("tokenizer.json"), "tokenizer.json is missing"),
        (lambda hub: hub.files.update({"config.json": b'{"model_type": "llama"}'}), "'llama'"),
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
        "404",
        "no shard",
        "no tokenizer",
        "llama",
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
        Pull(tmp_path / "model", "q4", None, lambda _: None, lambda *_: None).from_hub("org/untied")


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


def test_a_later_pull_adds_a_missing_drafter_and_resumes_it(hub, offer_drafter, assert_stored):
    assert "Going on without the drafter" in pull()
    offer_drafter()
    assert "Drafter" not in pull("diffusiongemma", "--no-drafter")
    assert_stored()
    hub.fetched.clear()

    def cut_short(handler, name, content):
        if is_body(handler, name, content) and hub.weights_fetched():
            return handler.answer(b"", 403)
        return content[:20_000] if is_body(handler, name, content) else content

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
