"""What goes into a kit, and the files that describe it."""

import hashlib
import io
import re
import zipfile
from dataclasses import dataclass
from email import message_from_bytes
from email.message import Message
from pathlib import Path

from packaging.utils import parse_wheel_filename

import gemkiln_installer
from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.manifest import MANIFEST_FILE
from gemkiln_installer import description as names
from gemkiln_installer.description import Description, version_of
from gemkiln_kit.dependencies import sha256_of
from gemkiln_kit.models import system_memory
from gemkiln_kit.platforms import OLD_TAGS, Platform

INSTALLER_SOURCE = Path(gemkiln_installer.__file__).parent
INSTALL_SCRIPT = INSTALLER_SOURCE.parent / "install.sh"
MANAGER_MAIN = "from gemkiln_installer.cli import manage_main\n\nmanage_main()\n"


@dataclass(frozen=True)
class Entry:
    content: Path | bytes
    size: int
    sha256: str


def entry_of(content: Path | bytes) -> Entry:
    if isinstance(content, Path):
        return Entry(content, content.stat().st_size, sha256_of(content))
    return Entry(content, len(content), hashlib.sha256(content).hexdigest())


def contents(
    platform: Platform, wheels: list[Path], bundles: dict[str, Bundle], own_glibc: str
) -> dict[str, Entry]:
    """In the order of the tar, whose first two files install.sh reads by their place."""
    packages = {f"{names.WHEELS}/{wheel.name}": entry_of(wheel) for wheel in sorted(wheels)}
    pinned = {parse_wheel_filename(Path(name).name)[:2]: entry for name, entry in packages.items()}
    requirements = "".join(f"{n}=={v} --hash=sha256:{e.sha256}\n" for (n, v), e in pinned.items())
    files = {
        names.INSTALLER: entry_of(_installer()),
        INSTALL_SCRIPT.name: entry_of(INSTALL_SCRIPT),
        names.REQUIREMENTS: entry_of(requirements.encode()),
        names.LICENCES: entry_of(_licences(wheels, bundles).encode()),
        **packages,
    }
    for name, bundle in bundles.items():
        folder = f"{names.MODELS}/{name}"
        files[f"{folder}/{MANIFEST_FILE}"] = entry_of(bundle.folder / MANIFEST_FILE)
        for file, checksum in bundle.manifest.files.items():
            files[f"{folder}/{file}"] = Entry(bundle.folder / file, checksum.size, checksum.sha256)
    description = Description(
        version=next(str(version) for name, version in pinned if name == "gemkiln"),
        identity=hashlib.sha256(requirements.encode()).hexdigest(),
        platform=platform.name,
        architecture=platform.architecture,
        python=platform.python,
        glibc=max([own_glibc, *map(_least_glibc, wheels)], key=version_of),
        needs_driver=platform.target == "cuda",
        installed_size=sum(map(_unpacked_size, wheels)),
        sizes={name: entry.size for name, entry in files.items()},
        models={name: system_memory(bundle, platform) for name, bundle in bundles.items()},
    )
    first = {
        names.INSTALLER: files[names.INSTALLER],
        names.DESCRIPTION: entry_of(description.as_json()),
    }
    sums = "".join(f"{entry.sha256}  {name}\n" for name, entry in (first | files).items())
    return {names.SUMS: entry_of(sums.encode())} | first | files


def metadata_of(wheel: Path) -> Message:
    with zipfile.ZipFile(wheel) as archive:
        [name] = [n for n in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", n)]
        return message_from_bytes(archive.read(name))


def _installer() -> bytes:
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("__main__.py"), MANAGER_MAIN)
        for path in sorted(INSTALLER_SOURCE.glob("*.py")):
            name = f"{INSTALLER_SOURCE.name}/{path.name}"
            archive.writestr(zipfile.ZipInfo(name), path.read_bytes())
    return content.getvalue()


def _licences(wheels: list[Path], bundles: dict[str, Bundle]) -> str:
    lines = [
        "# Licences\n",
        "As each package states its own. The full texts, with those of any libraries that a",
        "package bundles, are in its wheel's `.dist-info` folder.\n",
        "| Package | Version | Licence |",
        "|---|---|---|",
    ]
    for metadata in map(metadata_of, sorted(wheels, key=lambda wheel: wheel.name.lower())):
        lines.append(f"| {metadata['Name']} | {metadata['Version']} | {_licence(metadata)} |")
    for name, bundle in bundles.items():
        source = Path(bundle.manifest.source.name)
        origin = source.name if source.is_absolute() else source
        lines.append(f"| The model {name} | | That of its checkpoint, {origin} |")
    return "\n".join(lines) + "\n"


def _licence(metadata: Message) -> str:
    classifiers = [c for c in metadata.get_all("Classifier", []) if c.startswith("License ::")]
    stated = str(metadata.get("License", "")).strip()
    return (
        metadata.get("License-Expression")
        or (stated if "\n" not in stated and len(stated) < 100 else "")
        or ", ".join(classifier.rpartition(" :: ")[2] for classifier in classifiers)
        or ("See its licence files" if stated or metadata["License-File"] else "Not stated")
    )


def _least_glibc(wheel: Path) -> str:
    numbered = [int(minor) for minor in re.findall(r"manylinux_2_(\d+)", wheel.name)]
    named = [minor for minor, tag in OLD_TAGS.items() if f"{tag}_" in wheel.name]
    return f"2.{min(numbered + named, default=0)}"


def _unpacked_size(wheel: Path) -> int:
    with zipfile.ZipFile(wheel) as archive:
        return sum(member.file_size for member in archive.infolist())
