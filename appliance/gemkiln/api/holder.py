"""The one model that a server has loaded, which the page may swap for another."""

import gc
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Any

from gemkiln.api.appliance import Appliance
from gemkiln.api.preparation.stage import Stage
from gemkiln.backends.machine import Memory, measure_memory
from gemkiln.errors import GemkilnError
from gemkiln.events import Load
from gemkiln.store.catalogue import list_models
from gemkiln.store.last_used import remember
from gemkiln.store.names import STARTER, find_model, remove_model
from gemkiln.store.opening import open_bundle

# Gives a context that stays entered for as long as that model is loaded.
LoadHook = Callable[[Appliance], AbstractContextManager[object]]


class NoModelError(GemkilnError):
    """The server is between two models."""

    code = "model_not_loaded"


class ModelHolder:
    """Owns the served appliance. `device` and `settings` are for those that it opens later."""

    def __init__(self, appliance: Appliance, device: str = "auto", **settings: Any) -> None:
        self._appliance: Appliance | None = appliance
        # Of the newest model, so that the server has one between two models too.
        self.stage: Stage = appliance._stage
        self._device, self._settings = device, settings
        self._absence = ""
        self._hooks: list[LoadHook] = []
        self._entered_hooks = ExitStack()
        self._switching = threading.Lock()
        self._closed = False

    @property
    def appliance(self) -> Appliance:
        if (appliance := self._appliance) is None:
            raise NoModelError(self._absence)
        return appliance

    @property
    def load(self) -> Load:
        return appliance.load if (appliance := self._appliance) else Load(running=0, waiting=0)

    @property
    def slots(self) -> int:
        return appliance.slots if (appliance := self._appliance) else 0

    def while_loaded(self, hook: LoadHook) -> None:
        """Enters `hook` for as long as each model is loaded."""
        self._hooks.append(hook)
        self._entered_hooks.enter_context(hook(self.appliance))

    def memory(self) -> Memory:
        return measure_memory()

    def models(self) -> list[dict[str, Any]]:
        return [entry | {"loaded": self._has_loaded(entry["name"])} for entry in list_models()]

    def remove(self, name: str) -> None:
        if self._has_loaded(name):
            raise GemkilnError(f"{name} is loaded. Switch to another model first.")
        remove_model(name)

    def switch(self, name: str) -> None:
        """Two models do not fit, so the old one goes first, and comes back if the new one fails."""
        if name not in [entry["name"] for entry in list_models()]:
            raise GemkilnError(f"There is no model {name!r:.80}. Choose one from the list.")
        if not self._switching.acquire(blocking=False):
            raise GemkilnError("Another model is being loaded. Wait for it.")
        try:
            open_bundle(name)  # a damaged one must not cost the one that works
            earlier = self._appliance and self._appliance.folder
            self._unload(f"{name} is being loaded. Try again in a moment.")
            try:
                self._load(name)
            except GemkilnError:
                self._absence = "No model is loaded. Choose one in the page's Models tab."
                if earlier:
                    with suppress(GemkilnError):
                        self._load(earlier)
                raise
            remember(STARTER if name == STARTER else find_model(name))
        finally:
            self._switching.release()

    def close(self) -> None:
        self._closed = True
        self._entered_hooks.close()
        if appliance := self._appliance:
            appliance.close()

    def _has_loaded(self, name: str) -> bool:
        appliance = self._appliance
        if appliance is None or name == STARTER:
            return bool(appliance and appliance.name == STARTER)
        with suppress(GemkilnError, OSError):
            return find_model(name).samefile(appliance.folder)
        return False

    def _unload(self, absence: str) -> None:
        appliance, self._absence, self._appliance = self._appliance, absence, None
        self._entered_hooks.close()
        if appliance:
            appliance.close()
        was_frozen = gc.get_freeze_count()  # by `gemkiln serve`, with the model among the rest
        gc.unfreeze()
        gc.collect()  # the next plan is made from the memory that is available
        if was_frozen:
            gc.freeze()

    def _load(self, model: str | Path) -> None:
        settings = dict(self._settings)
        if context := settings.get("context"):
            settings["context"] = min(context, open_bundle(model).model.text.max_context)
        self._appliance = appliance = Appliance(model, self._device, **settings)
        self.stage = appliance._stage
        for hook in self._hooks:
            self._entered_hooks.enter_context(hook(appliance))
        if self._closed:
            self.close()
