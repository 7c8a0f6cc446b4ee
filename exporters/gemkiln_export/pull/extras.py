"""A pull's adapter and drafter, which are checked before the model's weights are fetched."""

import logging
import os
import shlex
from pathlib import Path

from gemkiln.bundle.manifest import Manifest, Precision, Target
from gemkiln.bundle.model import Model
from gemkiln.errors import ExportError
from gemkiln.paths import user_path
from gemkiln_export.adapters.checkpoint import Adapter
from gemkiln_export.add_adapter import adapter_size
from gemkiln_export.hub.names import HUB_ID, PUBLISHED, PUBLISHED_DRAFTER, Origin, find_origin
from gemkiln_export.pull.drafter import DrafterPull
from gemkiln_export.pull.order import Extra, ExtraEstimate, Listener, Order


class Extras:
    """A model is worth having without its usual drafter, so that one's absence only warns."""

    def __init__(self, order: Order, listener: Listener) -> None:
        if order.no_drafter and order.drafter is not None:
            raise ExportError("--drafter and --no-drafter contradict each other. Give one.")
        self.adapter: Adapter | None = None
        self._listener, self._no_drafter = listener, order.no_drafter
        self._named = None if order.drafter is None else find_origin(order.drafter)
        self._drafter: DrafterPull | None = None

    def prepare(
        self, source: str, model: Model, precision: Precision, target: Target, has: str | None
    ) -> None:
        """`has` is the source of the drafter that the model has already."""
        if self.adapter:
            size = adapter_size(self.adapter, model, precision, target)
            self._tell("adapter", self.adapter.source.name, 0, size)
        if self._named:
            if self._named.name != has:
                self._prepare_drafter(self._named, model, precision, target)
        elif source in PUBLISHED.values() and not (has or self._no_drafter):
            self._prepare_drafter(Origin(PUBLISHED_DRAFTER, False), model, precision, target)

    @property
    def wants_drafter(self) -> bool:
        return self._drafter is not None

    def add_drafter(self, bundle: Path) -> Manifest | None:
        """None if the usual drafter did not come. What came of it stays, to be resumed."""
        assert self._drafter
        try:
            with self._listener.progress("Pulling the drafter") as on_progress:
                return self._drafter.add_to(bundle, on_progress)
        except ExportError as error:
            message = f"{error} {bundle.name} is stored, and runs without the drafter."
            if self._named:
                raise ExportError(message) from error
            logging.getLogger("gemkiln").warning("%s", message)
            return None

    def _prepare_drafter(
        self, origin: Origin, model: Model, precision: Precision, target: Target
    ) -> None:
        try:
            drafter = DrafterPull(origin)
            size = drafter.size_for(model.text, precision, target)
        except ExportError as error:
            reason = str(error).rstrip(".")
            if self._named:
                raise ExportError(f"The drafter {origin.name} cannot be used: {reason}.") from error
            logging.getLogger("gemkiln").warning(
                "Going on without the drafter: %s. A later pull adds it.", reason
            )
            return
        self._drafter = drafter
        self._tell("drafter", origin.name, drafter.download_size, size)

    def _tell(self, kind: Extra, source: str, download: int, bundle: int) -> None:
        estimate = ExtraEstimate(kind=kind, source=source, download=download, bundle=bundle)
        self._listener.estimated_extra(estimate)


def base_of(adapter: Adapter) -> Origin:
    """The model that an adapter was trained on. One from the hub cannot name a folder here."""
    base, is_local = adapter.base or "", adapter.source.revision is None
    if is_local and base and os.path.isdir(user_path(base)):  # noqa: PTH112  (false if unreadable)
        return Origin(str(user_path(base).resolve()), True)
    if HUB_ID.fullmatch(base):
        return Origin(base, False, adapter.base_revision)
    fault = f"names its base as '{base}', which is not here" if base else "does not name its base"
    raise ExportError(f"The adapter {adapter.source.name} {fault}. {name_the_base(adapter)}")


def name_the_base(adapter: Adapter) -> str:
    command = f"gemkiln pull BASE --adapter {shlex.quote(adapter.source.name)} --name NAME"
    return f"To choose the base yourself, run: {command}"
