"""`gemkiln serve`"""

import gc
import re
from contextlib import AbstractContextManager, closing
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from gemkiln.api.appliance import DEFAULT_QUEUE, Appliance
from gemkiln.api.preparation.allocator import limit_arenas
from gemkiln.cli.choice import (
    CacheBitsOption,
    ContextOption,
    DeviceOption,
    MemoryOption,
    ModelArgument,
    SlotsOption,
    ThreadsOption,
    open_model,
)
from gemkiln.cli.console import say
from gemkiln.errors import GemkilnError
from gemkiln.paths import home

if TYPE_CHECKING:
    from fastapi import FastAPI

    from gemkiln.api.holder import ModelHolder


def serve(
    model: ModelArgument = None,
    host: Annotated[str, typer.Option(help="Any address but loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 7860,
    device: DeviceOption = "auto",
    context: ContextOption = None,
    api_key: Annotated[
        str | None,
        typer.Option(envvar="GEMKILN_API_KEY", help="The API's key, and the page's password."),
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="Another name of this server; repeatable.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="A page or app that may call the API; repeatable.")
    ] = None,
    default: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE", help="An option for API requests that lack it; repeatable."
        ),
    ] = None,
    alias: Annotated[
        list[str] | None, typer.Option(help="Another name of the model; repeatable.")
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Refuse a request's fields that have no effect.")
    ] = False,
    drain_seconds: Annotated[
        float, typer.Option(min=0, help="How long SIGTERM lets replies finish.")
    ] = 60,
    slots: SlotsOption = None,
    max_queue: Annotated[int, typer.Option(min=0, help="Requests that may wait.")] = DEFAULT_QUEUE,
    cache_bits: CacheBitsOption = None,
    memory_gb: MemoryOption = None,
    threads: ThreadsOption = None,
) -> None:
    """Serve the chat page and OpenAI's and Anthropic's protocols."""
    from gemkiln.api.holder import ModelHolder
    from gemkiln.server.access import Access
    from gemkiln.server.listener import Server, address, is_loopback, listen
    from gemkiln.server.policy import Policy, read_defaults
    from gemkiln.server.registry import announced
    from gemkiln.server.site import build_site

    limit_arenas()
    origins = tuple(origin.rstrip("/") for origin in allow_origin or ())
    if unusable := [origin for origin in origins if not re.fullmatch(r"[\w+.-]+://[^/*]+", origin)]:
        raise GemkilnError(
            f"{unusable[0]!r} is no origin. Give one such as https://example.org:8443."
        )
    policy = Policy(read_defaults(default or ()), tuple(alias or ()), strict)
    settings = {
        "context": context,
        "slots": slots,
        "cache_bits": cache_bits,
        "memory_gb": memory_gb,
        "max_queue": max_queue,
        "threads": threads,
    }
    with (
        # The port comes first, so that a clash does not wait for the model to load.
        listen(host, port, api_key) as listener,
        closing(ModelHolder(open_model(model, device, **settings), device, **settings)) as loaded,
        _page(loaded, api_key) as page,
    ):
        access = Access(api_key, is_loopback(listener), host, tuple(allow_host or ()), origins)
        loaded.while_loaded(lambda app: announced(listener, access.own_token, app.folder))
        running = Server(build_site(loaded, access, page, policy), drain_seconds)
        if note := policy.idle_default(loaded.appliance):
            say(note, "yellow")
        _introduce(loaded.appliance, address(listener))
        # A full collection holds the GIL, and would walk all that the libraries have imported.
        gc.collect()
        gc.freeze()
        running.run([listener])


def _page(holder: "ModelHolder", key: str | None) -> AbstractContextManager["FastAPI"]:
    from gemkiln_ui.site import page_site  # last, so that no refusal waits for Gradio's import

    return page_site(holder, home(), key)


def _introduce(appliance: Appliance, address: str) -> None:
    room = f"A context of {appliance.context:,} tokens for {appliance.slots} at once"
    uploads = appliance.preparation_memory
    more = f", and {decimal(uploads)} more under a load of large uploads" if uploads else ""
    say(f"{room}, in up to {decimal(appliance.planned_memory - uploads)} of memory{more}.", "dim")
    say(f"OpenAI clients take the base URL {address}/v1", "dim")
    say(f"Anthropic clients take {address}", "dim")
    say(f"Serving {appliance.name} at {address} (Ctrl-C stops it)")
