"""Google's small published files: from the hub where it answers, else from ../shared."""

import functools
import hashlib
import lzma
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

SHARED = Path(__file__).resolve().parents[3] / "shared"
REPOSITORY = "google/diffusiongemma-26B-A4B-it"
REVISION = "f7f5b7f5fa82ffc52addd066915886d497f5517b"
SHA256 = {
    "chat_template.jinja": "9aeb7eac68ad87bba7567e9d4597ff203e5609f1b427d9e823437d0142cc61bf",
    "config.json": "13b11d2fe87302cc2332c64eb9eb4ac305d9b8a123ffe9c5cb5b1920fc70c506",
    "generation_config.json": "99334f763c3dbe8b161aeaca1c150a05344299fda2d2e4a0e1d342c744461200",
    "processor_config.json": "32bdf45d2ad4cc29a0822ddd157a182de76644f0419a6228d151495256e9813c",
    "tokenizer.json": "cc8d3a0ce36466ccc1278bf987df5f71db1719b9ca6b4118264f45cb627bfe0f",
    "tokenizer_config.json": "a284d1243b62be31faa9c13e1c28cece940c4abaa7bd9ad87b94f61b40687200",
}


def shared(relative):
    """Reference material that no hub has, such as the tensor lists of other releases."""
    if not (SHARED / relative).exists():
        pytest.skip(f"the reference material ../shared/{relative} is absent")
    return SHARED / relative


@functools.cache
def published_files():
    """Name -> content of DiffusionGemma's files, or None where neither source has them."""
    files = _from_hub() or _from_shared()
    for name, content in (files or {}).items():
        assert hashlib.sha256(content).hexdigest() == SHA256[name], f"{name} is not Google's"
    return files


def published(name):
    if not (files := published_files()):
        pytest.skip(f"the hub does not give {REPOSITORY}'s small files, and ../shared is absent")
    return files[name]


def published_template():
    return published("chat_template.jinja").decode()


def copy_published_files(folder):
    for name in SHA256:
        (folder / name).write_bytes(published(name))
    return folder


def _from_hub():
    try:
        paths = {name: hf_hub_download(REPOSITORY, name, revision=REVISION) for name in SHA256}
    except OSError:  # the client's refusals and its lack of a connection are both of this class
        return None
    return {name: Path(path).read_bytes() for name, path in paths.items()}


def _from_shared():
    folder = SHARED / "checkpoints"
    if not folder.exists():
        return None
    plain = SHA256.keys() - {"tokenizer.json"}
    files = {name: (folder / "diffusiongemma" / name).read_bytes() for name in plain}
    return files | {"tokenizer.json": lzma.decompress((folder / "tokenizer.json.xz").read_bytes())}
