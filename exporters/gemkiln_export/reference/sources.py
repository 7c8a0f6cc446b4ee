"""Checks that a checkpoint and an adapter can be what a bundle was made from."""

from pathlib import Path

from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.manifest import TEMPLATE_FILE, TOKENIZER_FILE
from gemkiln.errors import GemkilnError
from gemkiln_export.adapters.fitting import fit
from gemkiln_export.add_adapter import find_adapter
from gemkiln_export.hub.locate import locate
from gemkiln_export.reading import read_checkpoint


def matching_checkpoint(bundle: Bundle, source: str, template: Path | None) -> Path:
    folder, origin = locate(source)
    checkpoint = read_checkpoint(folder, origin, template=template)
    for part in ("text", "vision"):
        ours, theirs = getattr(bundle.model, part), getattr(checkpoint.model, part)
        ours, theirs = dict(ours or ()), dict(theirs or ())
        if differing := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
            raise GemkilnError(
                f"{source} is another model: its {part} settings differ in {', '.join(differing)}. "
                f"This bundle was made from {bundle.manifest.source.name}."
            )
    # The replay takes the bundle's prompt ids, so it would not notice these.
    for name, content in (
        (TOKENIZER_FILE, checkpoint.tokenizer),
        (TEMPLATE_FILE, checkpoint.template.encode()),
    ):
        if (bundle.folder / name).read_bytes() != content:
            raise GemkilnError(
                f"{source} has another {name} than the bundle. Export it again, "
                "or name the --template that it was exported with."
            )
    return folder


def matching_adapter(bundle: Bundle, source: str | None) -> Path | None:
    entry = bundle.manifest.adapter
    if source is None:
        if entry:
            raise GemkilnError(
                f"This bundle has the adapter {entry.source.name}. Name it with --adapter."
            )
        return None
    if not entry:
        raise GemkilnError(
            "This bundle has no adapter. Leave out --adapter, or add it first with "
            f"`gemkiln export {bundle.folder} --adapter {source}`."
        )
    adapter = find_adapter(source)
    fit(adapter, bundle.model)
    return adapter.folder
