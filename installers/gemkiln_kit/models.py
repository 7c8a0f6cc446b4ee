"""Finds the bundles that go into a kit, and pulls those that are not here yet."""

from contextlib import suppress
from pathlib import Path

import typer

from gemkiln import BundleError, GemkilnError
from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.manifest import MANIFEST_FILE, read_manifest
from gemkiln.cli.console import say
from gemkiln.cli.pull import pull
from gemkiln.scheduler.memory.fitting import least_plan
from gemkiln.store.names import NAME, STARTER, find_model, place_for
from gemkiln.store.opening import open_bundle
from gemkiln_export.hub.names import PUBLISHED
from gemkiln_kit.platforms import Platform


def gather(models: list[str], platform: Platform) -> dict[str, Bundle]:
    """By the name that each will have in the store."""
    bundles: dict[str, Bundle] = {}
    for model in models:
        if model == STARTER:  # it is in the wheel
            continue
        folder = _stored(model, platform)
        name = folder.resolve().name if folder else Path(model).resolve().name.lower()
        if name in bundles or name == STARTER or not NAME.fullmatch(name):
            raise GemkilnError(
                f"A kit's model cannot be called {name!r}, or two of them. Give it another name "
                f"with `gemkiln import FOLDER --name NAME`."
            )
        bundles[name] = bundle = open_bundle(folder or _pulled(model, name, platform))
        if bundle.manifest.target == platform.target:
            continue
        remedy = (
            f"gemkiln pull {bundle.manifest.source.name} --target {platform.target} --name NAME"
        )
        if platform.target == "cpu":
            raise GemkilnError(f"{model} is for a GPU, and this kit is not. Get one with: {remedy}")
        say(f"{model} is for the CPU, and will not use the GPU. For that: {remedy}", "yellow")
    return bundles


def system_memory(bundle: Bundle, platform: Platform) -> int:
    manifest = bundle.manifest
    if manifest.target == "cuda" and not platform.shares_memory:
        return 0
    return least_plan(bundle.model, manifest.size, manifest.precision, manifest.target).total


def _stored(model: str, platform: Platform) -> Path | None:
    """A published name means that model for the kit's device, whatever is stored under it."""
    with suppress(BundleError):
        folder = find_model(model)
        if (folder / MANIFEST_FILE).exists():
            is_other = model in PUBLISHED and read_manifest(folder).target != platform.target
            return None if is_other else folder
    return None


def _pulled(model: str, name: str, platform: Platform) -> Path:
    """Into the store, so that it resumes, and serves the next kit too."""
    place = place_for(f"{name}-{platform.target}")
    try:
        pull(model, place.name, platform.target)
    except typer.Exit:  # the model came, and its drafter did not
        raise GemkilnError(
            f"The pull is unfinished. Run this again, or give --model {place.name} to go without "
            "the drafter."
        ) from None
    return place
