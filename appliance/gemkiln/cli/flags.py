"""Gives a command a flag for each request option that is declared to have one."""

import functools
import inspect
from collections.abc import Callable, Collection
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from gemkiln.options import OPTIONS, use_of

Command = Callable[..., None]


def with_option_flags(names: Collection[str]) -> Callable[[Command], Command]:
    """The flags take the place of the command's `options`, which gets those that were given."""
    flags = {name: _flag(name, OPTIONS[name]) for name in names if use_of(OPTIONS[name]).flag}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            given = {name: arguments.pop(name) for name in flags}
            chosen = {name: v for name, v in given.items() if v is not flags[name].default}
            command(**arguments, options=chosen)

        parameters = [
            parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
            for own in inspect.signature(command).parameters.values()
            for parameter in (flags.values() if own.name == "options" else [own])
        ]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    is_switch = field.annotation is bool
    shown = str(field.default) if field.default and not field.default_factory else False
    option = typer.Option(f"--{name.replace('_', '-')}", help=field.description, show_default=shown)
    kind = bool if is_switch else _flag_type(field.annotation) | None
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=False if is_switch else None,
        annotation=Annotated[kind, option],
    )


def _flag_type(annotation: Any) -> Any:
    """One that Typer can parse. The option's own check follows, and converts any text."""
    is_union = get_origin(annotation) in (Union, UnionType)
    kinds = [k for k in get_args(annotation) if k is not NoneType] if is_union else [annotation]
    if len(kinds) > 1:
        return str
    is_choice_of_numbers = get_origin(kinds[0]) is Literal and type(get_args(kinds[0])[0]) is int
    return int if is_choice_of_numbers else kinds[0]
