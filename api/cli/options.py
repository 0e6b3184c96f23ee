"""Arguments that several commands share, and how their text is read."""

import dataclasses
import enum
import functools
import glob
import inspect
import json
import os
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..schema.errors import Error, warn

if TYPE_CHECKING:
    from ..database import Database


class Format(enum.StrEnum):
    table = "table"
    csv = "csv"
    json = "json"
    markdown = "markdown"
    latex = "latex"


DatabaseArgument = Annotated[str, typer.Argument(metavar="DB", help="The database's folder, or its s3:// URL.")]
FormatOption = Annotated[Format, typer.Option("--format", help="How to print. csv and json keep every digit.")]
RunsOption = Annotated[
    list[str] | None, typer.Option("--runs", "--run", metavar="RUN", help="Only this run. May be repeated.")
]
WhereOption = Annotated[
    str | None, typer.Option(metavar="SQL", help='A condition on outcomes and settings, such as "length > 100".')
]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace a file that exists.")]
SizeOption = Annotated[
    str | None, typer.Option(metavar="WIDTH,HEIGHT", help="The figure's size in inches, such as 3.25,2.2.")
]
LayoutOption = Annotated[
    str | None,
    typer.Option(help="The observation's axes, if ambiguous: chw or hwc for colours, shw or hws for stacked frames."),
]
ProgressOption = Annotated[
    bool | None, typer.Option(help="Show a progress bar. By default, only in a terminal.", show_default=False)
]


def expand_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each field of its dataclass parameters, so that commands can share a group of flags."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, type] = {}
    for parameter in inspect.signature(command).parameters.values():
        if isinstance(parameter.annotation, type) and dataclasses.is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            parameters += inspect.signature(parameter.annotation).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def expanded(**flags: object) -> None:
        for name, group in groups.items():
            flags[name] = group(**{field.name: flags.pop(field.name) for field in dataclasses.fields(group)})
        command(**flags)

    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    expanded.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded


def is_given(context: typer.Context, name: str) -> bool:
    """Whether a flag was on the command line, even if with its default value."""
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def open_database(path: str) -> "Database":
    from ..database import open

    # The index is not a flag, because a flag would show its password in the list of processes.
    return open(path, index=os.environ.get("ROLLBOOK_INDEX") or None)


def expand_wildcards(paths: list[str]) -> list[str]:
    """The paths that arguments with `*` or `?` stand for. Windows' shells leave that to the program."""
    if sys.platform != "win32":
        return paths
    patterns = (os.path.expanduser(path).replace("[", "[[]") for path in paths)
    return [found for path, each in zip(paths, patterns, strict=True) for found in sorted(glob.glob(each)) or [path]]


def parse_pairs(flag: str, items: list[str] | None) -> dict[str, Any]:
    """KEY=VALUE pairs or JSON objects as one dict. A value is JSON if it can be, and otherwise text."""
    found: dict[str, Any] = {}
    for item in items or ():
        key, equals, text = item.partition("=")
        if isinstance(whole := parse_value(item), dict):
            new = whole
        elif key.strip() and equals and not key.startswith("{"):
            new = {key.strip(): parse_value(text)}
        else:
            raise Error(f"{flag} takes KEY=VALUE or a JSON object, not {item!r}.")
        for name in new:
            if name in found and repr(found[name]) != repr(new[name]):
                warn(f"{flag} was given {name!r} twice. Only the last counts: leave out the rest.")
        found |= new
    return found


def parse_value(text: str) -> Any:
    # Python's spellings count too: kept as text, "False" would be truthy.
    python = {"True": True, "False": False, "None": None}
    if re.fullmatch(r"(?=.{7})\d+e\d+", text):  # A short commit hash such as 1234e56, which JSON reads as a float.
        return text
    try:
        return python[text] if text in python else json.loads(text)
    except ValueError:
        try:
            return float(text) if text.lstrip("+-").startswith(".") else text
        except ValueError:
            return text


def parse_size(text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    try:
        width, height = map(float, re.split("[,x]", text))
    except ValueError:
        raise Error(f"--size takes a width and a height in inches, such as 3.25,2.2, not {text!r}.") from None
    return width, height


def column_names(items: list[str] | None) -> list[str]:
    """Split at commas, but not at one inside brackets."""
    return [name.strip() for item in items or () for name in re.split(r",(?![^\[]*\])", item) if name.strip()]


def names(items: list[str] | None) -> list[str] | None:
    """The names in a flag that may be repeated, or hold several with commas between."""
    return [name.strip() for item in items for name in item.split(",")] if items else None
