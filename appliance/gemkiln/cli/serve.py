"""`gemkiln serve`"""

from typing import Annotated

import typer

from gemkiln.appliance import Appliance
from gemkiln.cli.console import say
from gemkiln.cli.models import (
    ContextOption,
    DeviceOption,
    ModelArgument,
    ThreadsOption,
    choose_model,
)


def serve(
    model: ModelArgument = None,
    host: Annotated[str, typer.Option(help="Any address but loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 7860,
    device: DeviceOption = "auto",
    context: ContextOption = None,
    api_key: Annotated[str | None, typer.Option(help="The page's password.")] = None,
    threads: ThreadsOption = None,
) -> None:
    """Serve the chat page."""
    from gemkiln_ui import server

    # The port comes first, so that a clash does not wait for the model to load.
    with server.listen(host, port, api_key) as listener, server.private_uploads():
        bundle, notice = choose_model(model)
        with Appliance(bundle, device, context=context, threads=threads) as appliance:
            site = server.build_site(appliance, notice, api_key)
            say(f"Serving {appliance.name} at {server.address(listener)} (Ctrl-C stops it)")
            server.run(site, listener)
