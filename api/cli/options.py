"""Arguments that several commands share, and how their text is read."""

import enum
import json
import os
import re
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..schema.errors import Error

if TYPE_CHECKING:
    from ..database import Database


class Format(enum.StrEnum):
    table = "table"
    csv = "csv"
    json = "json"
    markdown = "markdown"
    latex = "latex"


DatabaseArgument = Annotated[str, typer.Argument(metavar="DB", help="The database's folder.")]
FormatOption = Annotated[Format, typer.Option("--format", help="How to print. csv and json keep every digit.")]
RunsOption = Annotated[
    list[str] | None, typer.Option("--runs", "--run", metavar="RUN", help="Only this run. May be repeated.")
]
WhereOption = Annotated[
    str | None, typer.Option(metavar="SQL", help='A condition on the table episodes, such as "length > 100".')
]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace a file that exists.")]
ProgressOption = Annotated[
    bool | None, typer.Option(help="Show a progress bar. By default, only in a terminal.", show_default=False)
]


def open_database(path: str) -> "Database":
    from ..database import open

    return open(path, index=os.environ.get("ROLLBOOK_INDEX") or None)  # Not a flag, which would show its password.


def settings(flag: str, items: list[str] | None) -> dict[str, Any]:
    """KEY=VALUE pairs or JSON objects as one dict. A value is JSON if it can be, and otherwise text."""
    found: dict[str, Any] = {}
    for item in items or ():
        key, equals, text = item.partition("=")
        if isinstance(whole := _value(item), dict):
            found |= whole
        elif key.strip() and equals and not key.startswith("{"):
            found[key.strip()] = _value(text)
        else:
            raise Error(f"{flag} takes KEY=VALUE or a JSON object, not {item!r}.")
    return found


def _value(text: str) -> Any:
    # As text, Python's spelling "False" would be true.
    python = {"True": True, "False": False, "None": None}
    if re.fullmatch(r"(?=.{7})\d+e\d+", text):  # A short commit hash, and no number that anyone would write.
        return text
    try:
        return python[text] if text in python else json.loads(text)
    except ValueError:
        try:
            return float(text) if text.lstrip("+-").startswith(".") else text
        except ValueError:
            return text


def names(items: list[str] | None) -> list[str] | None:
    """The names in a flag that may be repeated, or hold several with commas between."""
    return [name.strip() for item in items for name in item.split(",")] if items else None
