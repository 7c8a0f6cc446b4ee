"""`gemkiln pull` from start to end: what the store has, what it lacks, and what fits here."""

import shlex
from functools import partial
from pathlib import Path

from huggingface_hub import constants

from gemkiln.backends.choice import usual_target
from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.manifest import Manifest, Target
from gemkiln.errors import ExportError
from gemkiln.scheduler.memory.fitting import least_plan, room_for
from gemkiln.store.last_used import default_model, remember
from gemkiln.store.names import discard_unfinished_pull, place_for, unfinished_pull
from gemkiln.store.opening import open_bundle
from gemkiln_export.add_adapter import add_adapter, find_adapter
from gemkiln_export.disk import free_space
from gemkiln_export.hub.names import PUBLISHED, Origin, find_origin
from gemkiln_export.hub.repository import Repository, UnreachableError
from gemkiln_export.pull.extras import Extras, base_of, name_the_base
from gemkiln_export.pull.order import Estimate, Listener, Order, Outcome
from gemkiln_export.pull.precision import usual_precision
from gemkiln_export.pull.pull import Needs, Pull
from gemkiln_export.pull.reach import Folder, holds_adapter, reach
from gemkiln_export.pull.stored import same_model, sound, stored_base


class _DryRunError(Exception):
    """Ends a dry run where the weights would be fetched."""


def store_model(order: Order, listener: Listener) -> Outcome:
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
        self._order, self._listener, self._extras = order, listener, Extras(order, listener)
        self._origin = find_origin(order.source)
        own_name = order.source if order.source in PUBLISHED else Path(self._origin.name).name
        self.destination = place_for(order.name or own_name.lower())
        self._is_approved = False

    def run(self) -> Outcome:
        written = self._complete_stored() if self.destination.exists() else self._store_new()
        if self._extras.wants_drafter and not (
            written := self._extras.add_drafter(self.destination)
        ):
            return Outcome(self.destination, None, unfinished=True)
        discard_unfinished_pull(self.destination)
        return Outcome(self.destination, written)

    def _complete_stored(self) -> Manifest | None:
        """Adds only the extras that the stored model lacks. A damaged one counts as none."""
        stored, wanted = (
            same_model(self.destination, self._origin, self._order),
            self._order.adapter,
        )
        if self._origin.name != stored.source.name:
            wanted = self._only_adapter()
        self._listener.already_stored(self.destination, stored)
        # A folder is read anew, since training may have gone on.
        if wanted is not None and not (
            stored.adapter
            and stored.adapter.source.revision
            and stored.adapter.source.name == wanted
            and sound(self.destination, adapter=True)
        ):
            self._extras.adapter = find_adapter(wanted)
        base = sound(self.destination, drafter=True) or open_bundle(
            self.destination, with_drafter=False, with_adapter=False
        )
        return self._build_on(base)

    def _store_new(self) -> Manifest | None:
        if self._order.adapter is not None:
            self._extras.adapter = find_adapter(self._order.adapter)
            return self._store_with_adapter(self._origin)
        place = self._reach(self._origin)
        if not holds_adapter(place):
            return self._pull(self._origin, place)
        self._extras.adapter = adapter = find_adapter(self._origin.name)
        base = base_of(adapter)
        try:
            return self._store_with_adapter(base)
        except ExportError as error:
            if self._is_approved:
                raise
            raise ExportError(
                f"{adapter.source.name} is an adapter for {base.name}. {error} "
                f"{name_the_base(adapter)}"
            ) from error

    def _store_with_adapter(self, origin: Origin) -> Manifest | None:
        target, earlier_default = self._order.target or usual_target(), default_model()
        if not (base := stored_base(origin, self._order, target)):
            place = self._reach(origin)
            if self._order.adapter is not None and holds_adapter(place):
                self._only_adapter()
            return self._pull(origin, place)
        self._listener.sharing(base.folder, self.destination)
        manifest = self._build_on(base)
        remember(self.destination if target == usual_target() else earlier_default)
        return manifest

    def _only_adapter(self) -> str:
        if self._order.adapter is not None:
            raise ExportError(
                f"{self._origin.name} is itself an adapter, and a model takes only one. "
                "Leave out --adapter, or name the base model."
            )
        return self._origin.name

    def _build_on(self, base: Bundle) -> Manifest | None:
        stored = base.manifest
        has = stored.drafter.source.name if stored.drafter else None
        self._extras.prepare(stored.source.name, base.model, stored.precision, stored.target, has)
        self._approve()
        if not self._extras.adapter:
            return None
        with self._listener.progress("Exporting the adapter") as update:
            return add_adapter(
                base.folder,
                self._extras.adapter,
                lambda done, total: update(done, total, "Exporting the adapter"),
                self.destination,
            )

    def _pull(self, origin: Origin, place: Repository | Folder) -> Manifest:
        order, earlier_default, runs_here = self._order, default_model(), False
        target = order.target or usual_target()

        def approve(needs: Needs) -> None:
            nonlocal runs_here
            estimate = self._estimate(origin, needs, target)
            self._listener.estimated(estimate)
            runs_here = estimate.runs_here
            if not (runs_here or order.target or order.precision or order.dry_run):
                raise ExportError(
                    "This machine has too little memory to run it. To prepare it for another "
                    "machine all the same, add --precision q4."
                )
            self._extras.prepare(origin.name, needs.model, needs.precision, target, None)
            self._approve()

        usual = partial(usual_precision, target=target, destination=self.destination)
        with self._listener.progress("Pulling") as on_progress:
            manifest = Pull(
                self.destination,
                order.precision or usual,
                order.template,
                approve,
                on_progress,
                target,
                self._extras.adapter,
            ).run(place)
        remember(self.destination if runs_here else earlier_default)
        return manifest

    def _approve(self) -> None:
        if self._order.dry_run:
            raise _DryRunError
        self._is_approved = True

    def _reach(self, origin: Origin) -> Repository | Folder:
        try:
            return reach(origin)
        except UnreachableError as error:
            raise ExportError(
                f"Cannot reach {constants.ENDPOINT}: {error}. Check the network, or bring the "
                f"checkpoint on a disk: run `hf download {origin.name} --local-dir DIR` on a "
                f"machine that is online, and `gemkiln pull DIR --name "
                f"{shlex.quote(self.destination.name)}` here."
            ) from error

    def _estimate(self, origin: Origin, needs: Needs, target: Target) -> Estimate:
        plan, memory = room_for(least_plan(needs.model, needs.bundle, needs.precision, target))
        return Estimate(
            source=origin.name,
            destination=self.destination,
            precision=needs.precision,
            target=target,
            download=needs.download,
            disk=needs.disk,
            disk_free=free_space(self.destination),
            bundle=needs.bundle,
            memory=plan.model_total,
            memory_here=memory.total if memory else None,
        )
