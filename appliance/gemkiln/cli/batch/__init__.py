"""`gemkiln batch`"""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext
from functools import partial
from itertools import islice, tee
from pathlib import Path
from typing import Annotated, Any

import typer

from gemkiln.api.batches import replies_in_order
from gemkiln.chat.request.options import read_options
from gemkiln.cli.batch.entries import Entry, read_entries, with_schema
from gemkiln.cli.batch.orders import Json, Model, order_for
from gemkiln.cli.batch.output import resumed
from gemkiln.cli.choice import (
    CacheBitsOption,
    ContextOption,
    DeviceOption,
    LocalOption,
    MemoryOption,
    ModelArgument,
    SlotsOption,
    ThreadsOption,
    served_or_opened,
)
from gemkiln.cli.console import progress_bar, say
from gemkiln.cli.flags import with_option_flags
from gemkiln.cli.inputs import EncodingOption, SchemaOption, json_file, text_file, with_piped
from gemkiln.errors import ClosedError, GemkilnError
from gemkiln.options import CHAT_OPTIONS
from gemkiln.paths import user_path


@with_option_flags(CHAT_OPTIONS)
def batch(
    model: ModelArgument = None,
    source: Annotated[
        Path | None,
        typer.Option("--input", "-i", help="A prompt a line, or JSON. Default: piped text."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A file for the replies. A stopped batch goes on."),
    ] = None,
    jsonl: Annotated[
        bool,
        typer.Option(
            "--jsonl", help="Each line is JSON: a prompt, or an object with one and its options."
        ),
    ] = False,
    schema: SchemaOption = None,
    encoding: EncodingOption = None,
    *,
    options: dict[str, Any],
    local: LocalOption = False,
    device: DeviceOption = "auto",
    context: ContextOption = None,
    slots: SlotsOption = None,
    cache_bits: CacheBitsOption = None,
    memory_gb: MemoryOption = None,
    threads: ThreadsOption = None,
) -> None:
    """Answer many prompts, several at once. Gives a line of JSON for each, in order."""
    if schema:
        options["schema"] = json_file(schema, encoding)
    read_options(options)  # mistakes show before the model loads
    text = text_file(source, encoding) if source else with_piped(None, wait=True, encoding=encoding)
    entries = read_entries(text or "", source.suffix.lower() if source else None, jsonl=jsonl)
    if schema:
        entries = [with_schema(entry, options["schema"]) for entry in entries]
    settings = {"cache_bits": cache_bits, "memory_gb": memory_gb, "threads": threads}
    failed = 0
    with resumed(user_path(output), entries) if output else nullcontext() as file:
        left = file.left if file else entries
        if done := len(entries) - len(left):
            say(f"{done} of {len(entries)} prompts are already answered in {output}.", "dim")
        if not left:
            return
        with (
            served_or_opened(
                model, device, local, context=context, slots=slots, **settings
            ) as used,
            progress_bar("Answering") as update,
        ):
            update(done, len(entries))
            for count, (entry, row) in enumerate(_rows(left, used, options), done + 1):
                failed += bool(row.get("error"))
                if file:
                    file.add(entry, row)
                else:
                    print(json.dumps(row), flush=True)
                update(count, len(entries))
    if failed:
        raise GemkilnError(
            f"{failed} of {len(entries)} prompts failed. Their lines have an 'error'."
        )


def _rows(entries: Sequence[Entry], model: Model, defaults: Json) -> Iterator[tuple[Entry, Json]]:
    """A closed model or a stopped server ends the batch, since every later entry would fail."""
    started, answered = tee(order_for(entry, model, defaults) for entry in entries)
    starts = (partial(order.start, n) for order in started for n in range(order.choices))
    with closing(replies_in_order(starts, model.slots)) as replies:
        for order in answered:
            outcomes = list(islice(replies, order.choices))
            if closed := next((e for e in outcomes if isinstance(e, ClosedError)), None):
                raise closed
            yield order.entry, order.row(outcomes)
