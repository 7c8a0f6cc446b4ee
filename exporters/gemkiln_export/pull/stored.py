"""What the store already has of what a pull asks for."""

from contextlib import suppress
from pathlib import Path

from gemkiln.backends.choice import NAMES
from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.manifest import Manifest, Target, read_manifest
from gemkiln.errors import BundleError, ExportError
from gemkiln.store.names import stored_models
from gemkiln.store.opening import open_bundle
from gemkiln_export.hub.names import Origin
from gemkiln_export.pull.order import Order


def same_model(folder: Path, origin: Origin, order: Order) -> Manifest:
    """The stored model's manifest. Raises if neither its base nor its adapter is from `origin`."""
    remedy = f"Remove it with `gemkiln rm {folder.name}`, or give this one another --name."
    try:
        open_bundle(folder, with_drafter=False, with_adapter=False)
    except BundleError as error:
        raise ExportError(f"{folder} is in the way, and is not a sound bundle. {remedy}") from error
    stored = read_manifest(folder)
    described = f"{folder.name} is already stored, from {stored.source.name} at {stored.precision}."
    if order.target not in (None, stored.target):
        raise ExportError(f"{described} It is for {NAMES[stored.target]}. {remedy}")
    if (
        origin.name not in (stored.source.name, stored.adapter and stored.adapter.source.name)
        or order.precision not in (None, stored.precision)
        or order.template
    ):
        raise ExportError(f"{described} {remedy}")
    return stored


def sound(folder: Path, *, drafter: bool = False, adapter: bool = False) -> Bundle | None:
    """The bundle, if its base and the extras that are named pass their checks."""
    with suppress(BundleError):
        return open_bundle(folder, with_drafter=drafter, with_adapter=adapter)
    return None


def stored_base(origin: Origin, order: Order, target: Target) -> Bundle | None:
    """The newest stored model whose files a new one with an adapter can share."""
    for folder in () if order.template else stored_models():
        with suppress(BundleError, OSError):
            stored = read_manifest(folder)
            if (
                (stored.source.name, stored.target) == (origin.name, target)
                and origin.revision in (None, "main", stored.source.revision)
                and order.precision in (None, stored.precision)
            ):
                return open_bundle(folder, with_adapter=False)
    return None
