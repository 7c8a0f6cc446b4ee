"""`gemkiln read`"""

import json
from dataclasses import asdict
from typing import Annotated, Any

import typer

from gemkiln.chat.prompt.questions import read_questions
from gemkiln.chat.request.options import read_options
from gemkiln.cli.choice import (
    ContextOption,
    DeviceOption,
    LocalOption,
    ModelArgument,
    ThreadsOption,
    served_or_opened,
)
from gemkiln.cli.console import JsonOption, print_table, printable
from gemkiln.cli.flags import with_option_flags
from gemkiln.cli.inputs import (
    EncodingOption,
    ImageOption,
    pictures_of,
    with_piped,
)
from gemkiln.errors import RequestError
from gemkiln.options import READ_OPTIONS


@with_option_flags(READ_OPTIONS)
def read(
    question: Annotated[
        list[str],
        typer.Option("--question", "-q", help="Such as 'Is it spam? | yes | no'; repeatable."),
    ],
    model: ModelArgument = None,
    text: Annotated[
        str | None, typer.Option(help="What they are about, after any piped text.")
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
    """Answer multiple-choice questions in one step, with each label's probability."""
    questions = {}
    for typed in question:
        asked, *labels = map(str.strip, typed.split("|"))
        if len(labels) < 2 or asked in questions:
            raise RequestError(
                f"The question {typed!r} has too few labels or is asked twice. "
                "Write each once, as 'Is it spam? | yes | no'."
            )
        questions[asked] = labels
    read_options(options), read_questions(questions)  # mistakes show before the model loads
    pictures = pictures_of(image)
    text = with_piped(text, wait=text is None and not pictures, encoding=encoding) or ""
    with served_or_opened(model, device, local, context=context, threads=threads) as appliance:
        answers = appliance.read(text, questions, pictures, **options).answers
    if as_json:
        print(json.dumps([asdict(answer) for answer in answers], indent=1))
        return
    for answer in answers:
        print(printable(answer.question))
        ranked = sorted(answer.probabilities.items(), key=lambda item: -item[1])
        print_table([[f"{probability:8.1%}", label] for label, probability in ranked])
