"""Resolves gemkiln's dependencies for another machine, and downloads their wheels.

pip evaluates markers for the machine that it runs on, even when told of another, so uv resolves.
"""

import hashlib
import os
import shutil
import tempfile
import tomllib
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from packaging.utils import parse_wheel_filename
from uv import find_uv_bin

from gemkiln import GemkilnError
from gemkiln_kit.own_wheel import run
from gemkiln_kit.platforms import Platform

TRIES, SILENCE_SECONDS = 3, 180


@dataclass(frozen=True)
class Pin:
    """An index need not state a hash, and a wheel from a folder has none."""

    url: str
    sha256: str | None

    @property
    def name(self) -> str:
        return unquote(urlsplit(self.url).path).rpartition("/")[2]


def resolve(source: Path, platform: Platform, extras: list[str]) -> list[Pin]:
    project = tomllib.loads((source / "pyproject.toml").read_text())["project"]
    optional = [line for extra in extras for line in project["optional-dependencies"][extra]]
    system = f"{platform.architecture}-manylinux_{platform.glibc.replace('.', '_')}"
    with tempfile.TemporaryDirectory() as scratch:
        wanted, lock = Path(scratch, "wanted.in"), Path(scratch, "pylock.toml")
        wanted.write_text("\n".join([*project["dependencies"], *optional, "pip"]))
        command = [find_uv_bin(), "pip", "compile", str(wanted), f"--output-file={lock}"]
        command += [f"--python-version={platform.python}", f"--python-platform={system}"]
        run(
            "Resolving the dependencies", [*command, "--only-binary=:all:", "--no-python-downloads"]
        )
        packages = tomllib.loads(lock.read_text())["packages"]
        return [_best(package, platform, lock.parent) for package in packages]


def fetch(pins: list[Pin], cache: Path, report: Callable[[int, int], None]) -> list[Path]:
    cache.mkdir(parents=True, exist_ok=True)
    for done, pin in enumerate(pins):
        path = cache / pin.name
        if not (pin.sha256 and path.exists() and sha256_of(path) == pin.sha256):
            _download(pin, path)
        report(done + 1, len(pins))
    return [cache / pin.name for pin in pins]


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _best(package: dict[str, Any], platform: Platform, folder: Path) -> Pin:
    ranks = {tag: rank for rank, tag in enumerate(platform.wheel_tags())}
    ranked: dict[int, Pin] = {}
    for wheel in package.get("wheels", []):
        url = wheel.get("url") or (folder / wheel["path"]).resolve().as_uri()
        pin = Pin(url, wheel.get("hashes", {}).get("sha256"))
        ranked |= {ranks[tag]: pin for tag in parse_wheel_filename(pin.name)[3] if tag in ranks}
    if not ranked:
        raise GemkilnError(
            f"{package['name']} has no wheel for Python {platform.python} on {platform.name}. "
            "Choose another --python."
        )
    return ranked[min(ranked)]


def _download(pin: Pin, path: Path) -> None:
    partial, fault = path.with_name(f".{path.name}.{os.getpid()}"), ""
    try:
        for _ in range(TRIES):
            try:
                with (
                    urllib.request.urlopen(pin.url, timeout=SILENCE_SECONDS) as response,
                    partial.open("wb") as file,
                ):
                    shutil.copyfileobj(response, file, 1 << 20)
            except (OSError, HTTPException) as error:
                fault = str(error)
                continue
            if pin.sha256 in (None, sha256_of(partial)):
                partial.replace(path)
                return
            fault = "it does not match the index's checksum"
    finally:
        partial.unlink(missing_ok=True)
    raise GemkilnError(
        f"Cannot download {pin.name}: {fault}. Check the network and the disk, and run this again: "
        "what has come is kept."
    )
