"""`gemkiln pull` from start to end: what the store has, what it lacks, and what fits here."""

import logging
from contextlib import suppress
from pathlib import Path

from gemkiln.backends.choice import NAMES, usual_target
from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.manifest import Manifest, Precision, Target
from gemkiln.bundle.model import Model
from gemkiln.errors import BundleError, ExportError
from gemkiln.scheduler.memory.fitting import least_plan, room_for
from gemkiln.store.last_used import default_model, remember
from gemkiln.store.names import discard_unfinished_pull, place_for, unfinished_pull
from gemkiln.store.opening import open_bundle
from gemkiln_export.disk import free_space
from gemkiln_export.hub.names import PUBLISHED, PUBLISHED_DRAFTER, Origin, find_origin
from gemkiln_export.pull.drafter import DrafterPull
from gemkiln_export.pull.order import Estimate, ExtraEstimate, Listener, Order, Outcome
from gemkiln_export.pull.pull import Needs, Pull


class _DryRunError(Exception):
    """Ends a dry run where the weights would be fetched."""


def store_model(order: Order, listener: Listener) -> Outcome:
    if order.no_drafter and order.drafter is not None:
        raise ExportError("--drafter and --no-drafter contradict each other. Give one.")
    storing = _Storing(order, listener)
    try:
        return storing.run()
    except _DryRunError:
        return Outcome(storing.destination, None)
    except KeyboardInterrupt:
        if unfinished_pull(storing.destination).exists():
            listener.stopped()
        raise


class _Storing:
    def __init__(self, order: Order, listener: Listener) -> None:
        self._order, self._listener = order, listener
        self._origin = find_origin(order.source)
        own_name = order.source if order.source in PUBLISHED else Path(self._origin.name).name
        self.destination = place_for(order.name or own_name.lower())
        self._drafter: DrafterPull | None = None
        self._drafter_origin: Origin | None = None
        if order.drafter is not None:
            self._drafter_origin = find_origin(order.drafter)
        elif self._origin.name in PUBLISHED.values() and not order.no_drafter:
            self._drafter_origin = Origin(PUBLISHED_DRAFTER, False)

    def run(self) -> Outcome:
        written = self._complete_stored() if self.destination.exists() else self._pull_model()
        if self._drafter:
            try:
                with self._listener.progress("Pulling the drafter") as on_progress:
                    written = self._drafter.add_to(self.destination, on_progress)
            except ExportError as error:
                message = (
                    f"{error} {self.destination.name} is stored, and runs without the drafter."
                )
                if self._order.drafter is not None:
                    raise ExportError(message) from error
                _warn(message)
                return Outcome(self.destination, None, unfinished=True)
        discard_unfinished_pull(self.destination)
        return Outcome(self.destination, written)

    def _pull_model(self) -> Manifest:
        order, earlier_default, runs_here = self._order, default_model(), False
        target = order.target or usual_target()

        def approve(needs: Needs) -> None:
            nonlocal runs_here
            estimate = self._estimate(needs, target)
            self._listener.estimated(estimate)
            runs_here = estimate.runs_here
            if not (runs_here or order.target or order.precision or order.dry_run):
                raise ExportError(
                    "This machine has too little memory to run it. To prepare it for another "
                    "machine all the same, add --precision q4."
                )
            self._prepare_extras(needs.model, needs.precision, target)

        with self._listener.progress("Pulling") as on_progress:
            precision = order.precision or "q4"
            work = Pull(self.destination, precision, order.template, approve, on_progress, target)
            source = self._origin.name
            manifest = work.from_folder(source) if self._origin.on_disk else work.from_hub(source)
        remember(self.destination if runs_here else earlier_default)
        return manifest

    def _estimate(self, needs: Needs, target: Target) -> Estimate:
        plan, memory = room_for(least_plan(needs.model, needs.bundle, needs.precision, target))
        return Estimate(
            source=self._origin.name,
            destination=self.destination,
            precision=needs.precision,
            target=target,
            download=needs.download,
            disk=needs.disk,
            disk_free=free_space(self.destination),
            bundle=needs.bundle,
            memory=plan.total,
            memory_here=memory.total if memory else None,
        )

    def _complete_stored(self) -> Manifest | None:
        """Prepares only the extras that the stored model lacks."""
        stored = _same_model(self.destination, self._origin, self._order)
        manifest, wanted = stored.manifest, self._drafter_origin
        self._listener.already_stored(self.destination, manifest)
        if (
            wanted
            and manifest.drafter
            and (self._order.drafter is None or manifest.drafter.source.name == wanted.name)
        ):
            self._drafter_origin = None
        self._prepare_extras(stored.model, manifest.precision, manifest.target)
        return None

    def _prepare_extras(self, model: Model, precision: Precision, target: Target) -> None:
        if self._drafter_origin:
            self._prepare_drafter(self._drafter_origin, model, precision, target)
        if self._order.dry_run:
            raise _DryRunError

    def _prepare_drafter(
        self, origin: Origin, model: Model, precision: Precision, target: Target
    ) -> None:
        """A model is worth having without its usual drafter, so that one's absence only warns."""
        try:
            drafter = DrafterPull(origin)
            size = drafter.size_for(model.text, precision, target)
        except ExportError as error:
            reason = str(error).rstrip(".")
            if self._order.drafter is not None:
                raise ExportError(f"The drafter {origin.name} cannot be used: {reason}.") from error
            _warn(f"Going on without the drafter: {reason}. A later pull adds it.")
            return
        self._drafter = drafter
        self._listener.estimated_extra(
            ExtraEstimate(
                kind="drafter", source=origin.name, download=drafter.download_size, bundle=size
            )
        )


def _same_model(folder: Path, origin: Origin, order: Order) -> Bundle:
    """The stored bundle, unless it differs from what is asked for."""
    remedy = f"Remove it with `gemkiln rm {folder.name}`, or give this one another --name."
    try:
        bundle = open_bundle(folder, with_drafter=False)
    except BundleError as error:
        raise ExportError(f"{folder} is in the way, and is not a sound bundle. {remedy}") from error
    stored = bundle.manifest
    described = f"{folder.name} is already stored, from {stored.source.name} at {stored.precision}."
    if order.target not in (None, stored.target):
        raise ExportError(f"{described} It is for {NAMES[stored.target]}. {remedy}")
    if (
        stored.source.name != origin.name
        or order.precision not in (None, stored.precision)
        or order.template
    ):
        raise ExportError(f"{described} {remedy}")
    with suppress(BundleError):  # a damaged drafter counts as none, and so is fetched again
        return open_bundle(folder)
    return bundle


def _warn(message: str) -> None:
    logging.getLogger("gemkiln").warning("%s", message)
