"""What `pull` and `import` tell the page that started them: typed values, one a line of JSON."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Literal

from pydantic import TypeAdapter, ValidationError

# Set by the page. Reports then go to standard output, in place of messages and a progress bar.
VARIABLE = "GEMKILN_REPORTS"


@dataclass(frozen=True, kw_only=True)
class Advance:
    """`done` and `total` are bytes."""

    kind: Literal["advance"] = "advance"
    stage: str
    done: int
    total: int


@dataclass(frozen=True, kw_only=True)
class Notice:
    kind: Literal["notice"] = "notice"
    text: str


@dataclass(frozen=True, kw_only=True)
class Stored:
    """The store now has a model of this name."""

    kind: Literal["stored"] = "stored"
    name: str


Report = Advance | Notice | Stored


def are_wanted() -> bool:
    return bool(os.environ.get(VARIABLE))


def send(report: Report) -> None:
    if are_wanted():
        print(_codec().dump_json(report, ensure_ascii=True).decode(), flush=True)


def receive(lines: Iterable[bytes]) -> Iterator[Report]:
    for line in lines:
        with suppress(ValidationError):  # a library's own output, or a line that a kill cut short
            yield _codec().validate_json(line)


@cache
def _codec() -> TypeAdapter[Report]:
    return TypeAdapter(Report)
