"""The arguments that choose a model, and opening the one that they choose."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from gemkiln.api.appliance import Appliance
from gemkiln.backends.choice import usual_target
from gemkiln.cli.console import say
from gemkiln.server.client import RemoteAppliance
from gemkiln.store import starter
from gemkiln.store.last_used import default_model, remember
from gemkiln.store.names import STARTER, find_model
from gemkiln.store.opening import open_bundle

ModelArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="[MODEL]",
        help="A bundle folder, a name in the model store, or starter. Default: the last one used.",
        show_default=False,
    ),
]
LocalOption = Annotated[
    bool, typer.Option("--local", help="Load the model even if a server has it.")
]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu or cuda.")]
ContextOption = Annotated[
    int | None, typer.Option(min=1, help="Most tokens of prompt plus reply. Default: what fits.")
]
SlotsOption = Annotated[
    int | None, typer.Option(min=1, help="Requests that run at once. Default: up to 4, as fit.")
]
CacheBitsOption = Annotated[
    int | None, typer.Option(help="8 about halves a bf16 KV cache, for a little accuracy.")
]
MemoryOption = Annotated[
    float | None, typer.Option(help="Memory to plan with. Default: what is available.")
]
ThreadsOption = Annotated[int | None, typer.Option(min=1, help="Default: one for each core.")]


def choose_model(model: str | None) -> str | Path:
    chosen = default_model() if model is None else model
    if chosen == STARTER:
        say(starter.NOTICE, "yellow")
    return chosen


def open_model(model: str | None, device: str, **settings: Any) -> Appliance:
    """A model that was named, and loads, is the default from then on."""
    appliance = Appliance(choose_model(model), device, **settings)
    if device == "auto":
        say(appliance.device_reason, "dim")
    _remember(model)
    return appliance


def served_or_opened(
    model: str | None, device: str, local: bool, **settings: Any
) -> AbstractContextManager[Appliance | RemoteAppliance]:
    """A server has chosen its own device and settings, so naming any loads the model here.

    A command that has no `slots` to choose makes one request at a time.
    """
    here = local or device != "auto" or any(value is not None for value in settings.values())
    if served := None if here else _served_model(model):
        return nullcontext(served)
    return open_model(model, device, **{"slots": 1} | settings)


def _served_model(model: str | None) -> RemoteAppliance | None:
    """The model in a server of this user's, if one has it loaded."""
    chosen = default_model() if model is None else model
    served = RemoteAppliance.find(open_bundle(chosen, starter_target=usual_target()))
    if served:
        choose_model(model)  # for its notice
        say(f"Using the server on port {served.port}, which has this model loaded.", "dim")
        _remember(model)
    return served


def _remember(model: str | None) -> None:
    if model is not None:
        remember(STARTER if model == STARTER else find_model(model))
