"""What a SOURCE names: one of Google's models, a folder, or a repository on the hub."""

import os
import re
from dataclasses import dataclass

from gemkiln.errors import ExportError
from gemkiln.paths import user_path

HUB_ID = re.compile(r"(?!.*(--|\.\.|\.git$))\w[\w.-]*/\w([\w.-]{0,94}\w)?")
PUBLISHED = {
    "diffusiongemma": "google/diffusiongemma-26B-A4B-it",
    "gemma4": "google/gemma-4-26B-A4B-it",
}
PUBLISHED_DRAFTER = "google/gemma-4-26B-A4B-it-assistant"


@dataclass(frozen=True)
class Origin:
    """`name` is an absolute path if `on_disk`, and otherwise a hub id."""

    name: str
    on_disk: bool
    revision: str | None = None


def find_origin(source: str) -> Origin:
    if source in PUBLISHED:
        return Origin(PUBLISHED[source], False)
    if source and os.path.exists(user_path(source)):  # noqa: PTH110  (false if unreadable)
        return Origin(str(user_path(source).resolve()), True)
    if HUB_ID.fullmatch(source):
        return Origin(source, False)
    raise ExportError(
        f"There is no model '{source}' to pull. Name {', '.join(PUBLISHED)}, a Hugging Face id, "
        "or a checkpoint's folder."
    )
