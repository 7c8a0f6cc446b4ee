"""The Jinja templates beside this file."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from rich.filesize import decimal

# How a reply that did not finish is marked, by its state.
ENDINGS = {
    "running": "Interrupted",
    "stopped": "Stopped",
    "length": "Cut off at the token or context limit",
    "edited": "Edited",
}

_environment = Environment(
    loader=PackageLoader("gemkiln_ui", "rendering/html"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"


_environment.globals["ENDINGS"] = ENDINGS
_environment.filters.update(grouped="{:,}".format, bytes=decimal, counted=counted)


def render(template: str, **values: Any) -> str:
    return _environment.get_template(f"{template}.html").render(**values)
