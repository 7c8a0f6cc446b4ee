"""`gemkiln fill`"""

import json
from typing import Annotated, Any

import typer

from gemkiln.chat.prompt.gaps import separated
from gemkiln.chat.request.options import read_options
from gemkiln.cli.choice import (
    ContextOption,
    DeviceOption,
    LocalOption,
    ModelArgument,
    ThreadsOption,
    served_or_opened,
)
from gemkiln.cli.console import JsonOption, printable, say
from gemkiln.cli.flags import with_option_flags
from gemkiln.cli.inputs import (
    EncodingOption,
    ImageOption,
    pictures_of,
    with_piped,
)
from gemkiln.options import FILL_OPTIONS


@with_option_flags(FILL_OPTIONS)
def fill(
    model: ModelArgument = None,
    text: Annotated[
        str | None, typer.Option(help="With a gap of three tokens as \\[___]. Default: piped text.")
    ] = None,
    prompt: Annotated[
        str | None, typer.Option("--prompt", "-p", help="The message that the text answers.")
    ] = None,
    image: ImageOption = None,
    encoding: EncodingOption = None,
    *,
    options: dict[str, Any],
    local: LocalOption = False,
    device: DeviceOption = "auto",
    context: ContextOption = None,
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Fill the gaps of a text together, and keep the rest as it is."""
    if text is None:
        text = (with_piped(None, wait=True, encoding=encoding) or "").rstrip("\r\n")
    read_options(options), separated(text)  # mistakes show before the model loads
    pictures = pictures_of(image)
    with served_or_opened(model, device, local, context=context, threads=threads) as appliance:
        filling = appliance.fill(text, prompt, pictures, **options)
    settled = filling.stats.canvases[0].settled
    if as_json:
        print(
            json.dumps({"text": filling.text, "gaps": filling.gaps, "settled": settled}, indent=1)
        )
    else:
        print(printable(filling.text))
    if not settled:
        say(
            "The gaps did not settle and may be garbled: allow more steps, or resize them.",
            "yellow",
        )
