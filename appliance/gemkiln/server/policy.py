"""What the owner sets for all clients: default options, the model's names, and strictness."""

import json
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any
from urllib.parse import quote

from gemkiln.api.appliance import Appliance
from gemkiln.bundle.manifest import read_manifest
from gemkiln.chat.request.options import read_options
from gemkiln.errors import GemkilnError, RequestError
from gemkiln.options import OPTIONS, use_of
from gemkiln.server.errors import Refusal
from gemkiln.server.protocols.protocol import Json, Order, ReplyOrder

# For clients that are set up before the model is known.
ANY_MODEL = "gemkiln"
IGNORED_HEADER = "Gemkiln-Ignored"
# Clients choose the names, so the header and the log are bounded.
MOST_NAMES, LONGEST_NAME, MOST_LOGGED = 32, 64, 256


@dataclass(frozen=True)
class Policy:
    defaults: Mapping[str, Any] = field(default_factory=dict)
    aliases: tuple[str, ...] = ()
    strict: bool = False
    _logged: set[str] = field(default_factory=set, init=False)

    def check_model(self, name: str | None, appliance: Appliance) -> None:
        known = (ANY_MODEL, appliance.name, *self.aliases)
        if name and name not in known and not _is_called(name, appliance):
            message = (
                f"This server has no model {name!r:.80}. Use {appliance.name!r}, or start it "
                "with that name as an --alias."
            )
            raise Refusal(404, message, "model_not_found", "model")

    def idle_default(self, appliance: Appliance) -> str | None:
        """Why a default has no effect on a plain chat with this model, if one has none."""
        try:
            read_options(self.defaults).for_model(appliance.modes)
        except RequestError as error:
            return f"--default {error.param} holds only for requests that it suits: {error}"
        return None

    def settle(self, order: Order[Any], appliance: Appliance) -> Json:
        """Takes from `order` the options that its mode has no use for, and returns its defaults."""
        defaults = dict(order.fallbacks if isinstance(order, ReplyOrder) else {}) | {
            name: value for name, value in self.defaults.items() if name in order.allowed
        }
        if defaults.get("mode") not in appliance.modes:
            defaults.pop("mode", None)
        mode = (defaults | order.options).get("mode", appliance.modes[0])
        for name, value in list(order.options.items()):
            declared = OPTIONS[name]
            if use_of(declared).mode not in (None, mode) and not self.strict:
                del order.options[name]
                if value != declared.default:
                    order.ignored.append(order.spellings[name])
        self._report(order)
        return {name: value for name, value in defaults.items() if name not in order.options}

    def _report(self, order: Order[Any]) -> None:
        if order.ignored and self.strict:
            name = order.ignored[0][:LONGEST_NAME]
            message = f"{name} has no effect here, and this server is strict. Leave it out."
            raise Refusal(400, message, "unsupported_parameter", name)
        names = list(dict.fromkeys(order.ignored))
        order.ignored = [quote(n, errors="replace")[:LONGEST_NAME] for n in names[:MOST_NAMES]]
        order.ignored += ["..."] * (len(names) > MOST_NAMES)
        for name in order.ignored:
            if name not in self._logged and len(self._logged) < MOST_LOGGED:
                self._logged.add(name)
                logging.getLogger("gemkiln").warning(
                    "A client sent %s, which has no effect here and is ignored.", name
                )


def read_defaults(settings: Iterable[str]) -> Json:
    """Each is NAME=VALUE, where the value is JSON or else plain text."""
    defaults: Json = {}
    for setting in settings:
        name, has_value, text = setting.partition("=")
        if not has_value:
            raise GemkilnError(f"--default {setting} has no value. Give NAME=VALUE.")
        try:
            value = json.loads(text)
        except ValueError:
            value = text
        defaults[name.replace("-", "_")] = value
    try:
        read_options(defaults)
    except RequestError as error:
        raise GemkilnError(f"--default cannot be used. {error}") from None
    return defaults


def _is_called(name: str, appliance: Appliance) -> bool:
    """By its own name or its hub id. Of a model exported from a folder, the owner is unknown."""
    name, source = name.casefold(), read_manifest(appliance.folder).source.name.casefold()
    if name in (appliance.name.casefold(), source):
        return True
    own_names = (appliance.name.casefold(), PurePath(source).name)
    return PurePath(source).is_absolute() and name.partition("/")[2] in own_names
