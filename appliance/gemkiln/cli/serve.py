"""`gemkiln serve`"""

from typing import Annotated

import typer
from rich.filesize import decimal

from gemkiln import starter
from gemkiln.appliance import DEFAULT_QUEUE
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
from gemkiln.store import STARTER


def serve(
    model: ModelArgument = None,
    host: Annotated[str, typer.Option(help="Any address but loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 7860,
    device: DeviceOption = "auto",
    context: ContextOption = None,
    api_key: Annotated[str | None, typer.Option(help="The page's password.")] = None,
    slots: SlotsOption = None,
    max_queue: Annotated[int, typer.Option(min=0, help="Requests that may wait.")] = DEFAULT_QUEUE,
    cache_bits: CacheBitsOption = None,
    memory_gb: MemoryOption = None,
    threads: ThreadsOption = None,
) -> None:
    """Serve the chat page."""
    from gemkiln_ui import server

    settings = {
        "context": context,
        "slots": slots,
        "cache_bits": cache_bits,
        "memory_gb": memory_gb,
    }
    with (
        # The port comes first, so that a clash does not wait for the model to load.
        server.listen(host, port, api_key) as listener,
        server.private_uploads(),
        open_model(model, device, max_queue=max_queue, threads=threads, **settings) as appliance,
    ):
        notice = starter.NOTICE if appliance.name == STARTER else ""
        site = server.build_site(appliance, notice, api_key)
        room = f"A context of {appliance.context:,} tokens for {appliance.slots} at once"
        say(f"{room}, in up to {decimal(appliance.planned_memory)} of memory.", "dim")
        say(f"Serving {appliance.name} at {server.address(listener)} (Ctrl-C stops it)")
        server.run(site, listener)
