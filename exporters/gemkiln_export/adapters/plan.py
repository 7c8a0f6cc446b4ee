"""Plans the files that an adapter adds to a bundle: its weights, and graphs that use them."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gemkiln.bundle import manifest as files
from gemkiln.bundle.manifest import FORMAT_VERSION, AdapterEntry, Manifest, Source, Target
from gemkiln.bundle.model import Model
from gemkiln.errors import ExportError
from gemkiln_export.adapters.checkpoint import Adapter
from gemkiln_export.adapters.cpu_editor import CpuEditor
from gemkiln_export.adapters.cuda_editor import CudaEditor
from gemkiln_export.adapters.editor import GraphEditor
from gemkiln_export.adapters.fitting import fit
from gemkiln_export.hub.names import HUB_ID
from gemkiln_export.plan import Plan, checksums
from gemkiln_export.weights.file import WeightFile

EDITORS: dict[Target, type[GraphEditor]] = {"cpu": CpuEditor, "cuda": CudaEditor}


@dataclass(frozen=True)
class AdapterPlan(Plan):
    adapter: Adapter
    entry: AdapterEntry

    def warn(self, base: Source) -> None:
        """Of what fits, and may yet be a mistake. Only hub ids can be compared."""
        name, trained_on, log = (
            self.adapter.source.name,
            self.adapter.base,
            logging.getLogger("gemkiln"),
        )
        if not self.regions:
            log.warning("Warning: the adapter %s changes nothing here. Was it trained?", name)
        ids = {(given or "").lower() for given in (trained_on, base.name)}
        if len(ids) > 1 and all(map(HUB_ID.fullmatch, ids)):
            log.warning(
                "Warning: the adapter %s was trained on %s. It suits %s only if that is a release "
                "of the same weights.",
                *(name, trained_on, base.name),
            )

    def added_to(self, manifest: Manifest, written_in: Path) -> Manifest:
        return manifest.model_copy(
            update={
                "format_version": FORMAT_VERSION,
                "adapter": self.entry,
                "files": manifest.files | checksums(written_in, self.documents),
            }
        )


def plan_adapter(
    adapter: Adapter, model: Model, target: Target, graphs: Mapping[str, bytes], folder: Path
) -> AdapterPlan:
    """`graphs` are the bundle's, by file name, and `folder` is where its weights will be."""
    weights, file = fit(adapter, model), WeightFile(files.ADAPTER_WEIGHTS_FILE)
    changed = {name for name, weight in weights.items() if weight.updates}
    documents, left = {file.name: b""}, set(changed)  # the file exists even if it has no region
    for name in filter(graphs.__contains__, files.ADAPTED_GRAPHS):
        editor = EDITORS[target](graphs[name], model, weights, file, folder)
        documents[files.ADAPTED_GRAPHS[name]] = editor.adapted()
        left -= editor.applied
    if left:
        target_name = next(iter(weights[min(left)].updates.values())).target
        raise ExportError(
            f"The adapter {adapter.source.name} adapts {target_name}, which gemkiln does not "
            "implement. Train it on the linear layers and the experts only."
        )
    has_experts = any(len(weights[name].shape) == 3 for name in changed)
    entry = AdapterEntry(source=adapter.source, adapts_experts=has_experts)
    return AdapterPlan(documents, tuple(file.regions), adapter, entry)
