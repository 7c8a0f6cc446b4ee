"""`export` of a source that is already a bundle: changes its drafter or its adapter."""

import os
import shlex
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from gemkiln.bundle.manifest import MANIFEST_FILE, Manifest, Precision, Target, read_manifest
from gemkiln.errors import BundleError, ExportError
from gemkiln.paths import user_path
from gemkiln.store.names import STARTER, find_model
from gemkiln.store.opening import open_bundle
from gemkiln_export.add_adapter import add_adapter, find_adapter, remove_adapter
from gemkiln_export.add_drafter import add_drafter, find_drafter, remove_drafter
from gemkiln_export.drafters.checkpoint import check_fit
from gemkiln_export.plan import OnProgress


@dataclass(frozen=True)
class Amendment:
    """`drafter` and `adapter` are sources. `output` is the folder that the command names."""

    drafter: str | None
    adapter: str | None
    no_adapter: bool
    output: Path | None
    no_drafter: bool = False

    def find_bundle(self, source: str) -> Path | None:
        """The bundle to change, or None if `source` is a checkpoint to export to `output`."""
        if self.no_adapter and self.adapter is not None:
            raise ExportError("--adapter and --no-adapter contradict each other. Give one.")
        if self.no_drafter and self.drafter is not None:
            raise ExportError("--drafter and --no-drafter contradict each other. Give one.")
        if not self._flags:
            return None
        bundle = self._bundle_at(source)
        if not bundle and self.output and (self.output / MANIFEST_FILE).exists():
            command = shlex.join(["gemkiln", "export", str(self.output), *self._flags])
            raise ExportError(f"{self.output} already exists. To change it, run: {command}")
        return bundle

    def check_options(
        self,
        bundle: Path,
        precision: Precision | None,
        target: Target | None,
        template: Path | None,
    ) -> None:
        if precision or template or target not in (None, read_manifest(bundle).target):
            raise ExportError(
                f"{bundle} is a bundle, and keeps its own precision, target and template. "
                "Leave out --precision, --target and --template."
            )
        if self.adapter is None and self.output and self.output.resolve() != bundle.resolve():
            raise ExportError(f"{bundle} is a bundle, and is changed where it is. Leave out -o.")

    def apply(self, bundle: Path, on_progress: OnProgress) -> Manifest:
        """Both sources are read and checked before anything changes."""
        adapter = None if self.adapter is None else find_adapter(self.adapter)
        drafter = None if self.drafter is None else find_drafter(self.drafter)
        if drafter:
            text = open_bundle(bundle, with_drafter=False, with_adapter=False).model.text
            check_fit(drafter.model, drafter.source.name, text)
        if adapter:
            add_adapter(bundle, adapter, on_progress, self.output)
        elif self.no_adapter:
            remove_adapter(bundle)
        if drafter:
            add_drafter(self.output or bundle, drafter, on_progress)
        elif self.no_drafter:
            remove_drafter(self.output or bundle)
        return read_manifest(self.output or bundle)

    @property
    def _flags(self) -> list[str]:
        given = {"--drafter": self.drafter, "--adapter": self.adapter}
        words = [
            word for flag, value in given.items() if value is not None for word in (flag, value)
        ]
        return words + ["--no-adapter"] * self.no_adapter + ["--no-drafter"] * self.no_drafter

    def _bundle_at(self, source: str) -> Path | None:
        if os.path.exists(user_path(source) / "config.json"):  # noqa: PTH110  (false if unreadable)
            return None  # a checkpoint, even if a stored model has its name
        if source == STARTER:
            raise ExportError(
                "The starter has its own drafter, and takes no adapter. Name another bundle."
            )
        must_exist = self.output is None and "/" not in source
        with nullcontext() if must_exist else suppress(BundleError, OSError):
            if ((folder := find_model(source)) / MANIFEST_FILE).exists():
                return folder
        return None
