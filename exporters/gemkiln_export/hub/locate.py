"""Finds the folder of a SOURCE, downloading it if it is a Hugging Face id."""

import os
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub import errors as hub_errors

from gemkiln.bundle.manifest import Source
from gemkiln.errors import ExportError
from gemkiln.paths import user_path
from gemkiln_export.checkpoint.folder import CheckKind, check_layout, refuse_gguf
from gemkiln_export.checkpoint.schemes import SETTINGS
from gemkiln_export.checkpoint.tensors import ADAPTER_CONFIG_FILE, adapter_as_model
from gemkiln_export.disk import require_space
from gemkiln_export.families import family_in
from gemkiln_export.hub.names import HUB_ID
from gemkiln_export.hub.refusals import explain

EVERYTHING = ["*config.json", "tokenizer.json", "chat_template.jinja", "model*.safetensors*"]


# Called before weights are fetched, with the folder that holds the config and the bytes to come.
BeforeDownload = Callable[[Path, int], None]


def locate(
    source: str,
    before_download: BeforeDownload = lambda *_: None,
    check_kind: CheckKind = family_in,
) -> tuple[Path, Source]:
    path = user_path(source)
    if source and os.path.exists(path):  # noqa: PTH110  (false, not an error, if unreadable)
        return path, Source(name=str(path.resolve()))
    if not HUB_ID.fullmatch(source):
        raise ExportError(
            f"'{source}' does not exist. Name a checkpoint's folder, or a Hugging Face id such as "
            "google/diffusiongemma-26B-A4B-it."
        )
    try:
        folder = _download(source, before_download, check_kind)
    except ExportError:
        raise
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise ExportError(f"Cannot download {source}: {explain(error)}") from error
    return folder, Source(name=source, revision=folder.name)


def _download(repo: str, before_download: BeforeDownload, check_kind: CheckKind) -> Path:
    def snapshot(patterns: list[str], **options: Any) -> Any:
        return huggingface_hub.snapshot_download(repo, allow_patterns=patterns, **options)

    # The config comes first, to refuse the wrong model before its weights are fetched.
    folder = Path(snapshot(list(SETTINGS)))
    if not (folder / "config.json").exists():
        refuse_gguf(repo, listed := huggingface_hub.list_repo_files(repo))
        if ADAPTER_CONFIG_FILE in listed:
            raise adapter_as_model(repo)
        raise ExportError(f"{repo} has no config.json. Name a whole checkpoint.")
    check_layout(folder, repo, check_kind)
    try:
        files = snapshot(EVERYTHING, revision=folder.name, dry_run=True)
    except hub_errors.DryRunError:
        return folder  # no network: what the cache holds is checked like any other folder
    sizes = [file.file_size or 0 for file in files if file.will_download]
    has_xet = find_spec("hf_xet") and not constants.HF_HUB_DISABLE_XET
    if max(sizes, default=0) > constants.MAX_HTTP_DOWNLOAD_SIZE and not has_xet:
        raise ExportError(
            f"{repo} has a file above 50 GB, which the hub's client downloads only through Xet. "
            f"Install hf_xet and unset HF_HUB_DISABLE_XET, or run `gemkiln pull {repo}`, which "
            "fetches it by range."
        )
    if size := sum(sizes):
        require_space(folder, size, "The download")
        before_download(folder, size)
    return Path(snapshot(EVERYTHING, revision=folder.name))
