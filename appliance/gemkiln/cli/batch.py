"""`gemkiln batch`"""

import json
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from gemkiln.api.appliance import Appliance
from gemkiln.api.batches import replies_in_order
from gemkiln.api.stream import Stream
from gemkiln.chat.request.options import read_options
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
from gemkiln.cli.console import progress_bar
from gemkiln.cli.flags import with_option_flags
from gemkiln.cli.inputs import (
    EncodingOption,
    text_file,
    with_piped,
)
from gemkiln.errors import GemkilnError, RequestError
from gemkiln.events import Reply
from gemkiln.options import CHAT_OPTIONS


@with_option_flags(CHAT_OPTIONS)
def batch(
    model: ModelArgument = None,
    source: Annotated[
        Path | None, typer.Option("--input", "-i", help="A prompt a line. Default: piped text.")
    ] = None,
    jsonl: Annotated[
        bool,
        typer.Option(
            "--jsonl", help="Each line is JSON: a prompt, or an object with one and its options."
        ),
    ] = False,
    encoding: EncodingOption = None,
    *,
    options: dict[str, Any],
    device: DeviceOption = "auto",
    context: ContextOption = None,
    slots: SlotsOption = None,
    cache_bits: CacheBitsOption = None,
    memory_gb: MemoryOption = None,
    threads: ThreadsOption = None,
) -> None:
    """Answer many prompts, several at once. Prints a line of JSON for each, in order."""
    read_options(options)  # mistakes show before the model loads
    text = (
        text_file(source, encoding)
        if source
        else with_piped(None, wait=True, encoding=encoding) or ""
    )
    lines = {n: line for n, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not lines:
        raise RequestError("There are no prompts. Pipe them in, or name a file with --input.")
    jsonl = jsonl or (source is not None and source.suffix.lower() == ".jsonl")
    settings = {
        "context": context,
        "slots": slots,
        "cache_bits": cache_bits,
        "memory_gb": memory_gb,
    }
    failed = 0
    with open_model(model, device, threads=threads, **settings) as appliance:
        starts = [partial(_start, appliance, line, jsonl, options) for line in lines.values()]
        with (
            progress_bar("Answering") as update,
            closing(replies_in_order(starts, appliance.slots)) as replies,
        ):
            update(0, len(lines))
            for done, (number, reply) in enumerate(zip(lines, replies, strict=True), 1):
                failed += isinstance(reply, GemkilnError)
                print(json.dumps({"line": number, **_fields(reply)}), flush=True)
                update(done, len(lines))
    if failed:
        raise GemkilnError(f"{failed} of {len(lines)} prompts failed. Their lines have an 'error'.")


def _start(appliance: Appliance, line: str, jsonl: bool, options: dict[str, Any]) -> Stream:
    try:
        given = json.loads(line) if jsonl else line
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The line is not valid JSON: {error}. Mend it.") from None
    fields = options | (given if isinstance(given, dict) else {"prompt": given})
    prompt, images = (
        fields.pop("prompt", None) or fields.pop("messages", None),
        fields.pop("images", None),
    )
    read_options(fields)  # or a name such as "self" would be Python's error and not ours
    return appliance.stream(prompt, images, **fields)


def _fields(reply: Reply | GemkilnError) -> dict[str, Any]:
    if isinstance(reply, GemkilnError):
        return {"error": str(reply)}
    fields = {name: value for name, value in asdict(reply).items() if not name.endswith("_ids")}
    return fields | {"stats": reply.stats.as_json()}
