import hashlib
import json
import os
import shutil

import onnx
import pytest

from gemkiln import Appliance, BundleError
from gemkiln.store import integrity
from gemkiln.store.opening import open_bundle


@pytest.fixture
def bundle(bundles, tmp_path):
    return shutil.copytree(bundles("plain", "q4"), tmp_path / "bundle")


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def edit_manifest(bundle, edit):
    manifest = json.loads((bundle / "manifest.json").read_text())
    edit(manifest)
    (bundle / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    "damage, fault",
    [
        (os.remove, "is missing"),
        (lambda path: os.truncate(path, 10), "(has 10 bytes where|is not valid JSON)"),
        (flip_a_bit, "does not match its checksum"),
    ],
    ids=["missing", "truncated", "flipped"],
)
def test_damage_to_any_file_is_named(bundle, damage, fault):
    names = [
        *open_bundle(bundle).manifest.files,
        *([] if damage is flip_a_bit else ["manifest.json"]),
    ]
    for name in names:
        content = (bundle / name).read_bytes()
        damage(bundle / name)
        with pytest.raises(BundleError, match=f"damaged: {name} {fault}.*export again"):
            Appliance(bundle)
        (bundle / name).write_bytes(content)


def test_a_large_file_is_hashed_again_only_after_it_changes(bundle, monkeypatch):
    monkeypatch.setattr(integrity, "ALWAYS_HASHED_BYTES", 0)
    hashed, digest = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *given: hashed.append(1) or digest(*given))
    count = len(open_bundle(bundle).manifest.files)
    open_bundle(bundle)
    assert len(hashed) == count
    open_bundle(bundle, trust_stamps=False)
    assert len(hashed) == 2 * count
    before = (bundle / "backbone.weights").stat()
    flip_a_bit(bundle / "backbone.weights")
    os.utime(bundle / "backbone.weights", ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(BundleError, match=r"backbone\.weights does not match"):
        open_bundle(bundle)


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda m: (m.clear(), m.update(format_version=5)), "format version 5.*up to 4. Upgrade"),
        (lambda m: m.pop("precision"), "no valid precision"),
        (lambda m: m.update(precision="full"), r"keys_0 in backbone.onnx is tensor\(bfloat16\)"),
        (lambda m: m["files"].pop("head.onnx"), "does not list head.onnx"),
        (lambda m: m["files"].pop("vision.weights"), "does not list vision.weights"),
        (lambda m: m["files"].update({"../x": m["files"]["head.onnx"]}), "no valid files"),
    ],
)
def test_a_newer_or_altered_manifest(bundle, edit, message):
    edit_manifest(bundle, edit)
    with pytest.raises(BundleError, match=message):
        Appliance(bundle)


def test_a_graph_that_departs_from_the_contract_is_refused_at_load(bundle):
    graph = onnx.load(bundle / "backbone.onnx", load_external_data=False)
    [ranges] = [port for port in graph.graph.input if port.name == "sliding_visible"]
    ranges.type.tensor_type.shape.dim[1].dim_value = 2
    content = graph.SerializeToString()
    (bundle / "backbone.onnx").write_bytes(content)
    checksum = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    edit_manifest(bundle, lambda manifest: manifest["files"].update({"backbone.onnx": checksum}))
    with pytest.raises(BundleError, match=r"sliding_visible .* 2\] where .* 4\] is due"):
        Appliance(bundle)


def test_what_is_no_bundle(checkpoints, tmp_path):
    with pytest.raises(BundleError, match=r"is a checkpoint, not a bundle. Export it first"):
        Appliance(checkpoints())
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    for path in (tmp_path, tmp_path / "model.gguf"):
        with pytest.raises(BundleError, match="not a gemkiln bundle"):
            Appliance(path)


def test_a_link_to_a_bundle_opens(bundle, tmp_path):
    (tmp_path / "link").symlink_to(bundle)
    with Appliance(tmp_path / "link") as appliance:
        assert appliance.chat("Hi", max_tokens=1).stats.returned_tokens == 1
