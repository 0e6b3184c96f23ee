"""The command line. A command parses its flags, calls the public API and prints."""

import io
import os
import sys
import warnings
from typing import Annotated, Any

import typer

from .. import __version__
from ..schema.errors import DataWarning, Error, naming_extras
from ..schema.runtime.terminal import printable
from . import branch, diff, drawing, exchange, findings, maintenance, reading, recording, statistics, web
from .options import expand_flag_groups
from .printing import printing
from .repeated_flags import Command

app = typer.Typer(
    help="Record a policy once, then query it with SQL and draw it, without the environment.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _group in (recording, reading, statistics, diff, branch, findings, drawing, web, maintenance, exchange):
    for _command in _group.COMMANDS:
        app.command(_command.__name__.removesuffix("_"), cls=Command)(expand_flag_groups(_command))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"rollbook {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def _print_message(kind: str, *messages: object) -> None:
    lines = "\n".join(map(str, messages)).split("\n")
    print(f"{kind}:", "\n".join(map(printable, lines)), file=sys.stderr)


def main() -> None:
    """Run a command. rollbook's errors and warnings go to stderr as plain messages, each warning once."""
    show_other = warnings.showwarning
    shown = set()

    def show_warning(message: Warning | str, category: type[Warning], *details: Any) -> None:
        if not issubclass(category, DataWarning):
            show_other(message, category, *details)
        elif str(message) not in shown:
            shown.add(str(message))
            _print_message("warning", message)

    warnings.showwarning = show_warning  # type: ignore[assignment]
    sys.stdout = sys.stdout or io.StringIO()  # It is None if it was closed.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A file or a pipe gets the same bytes on every system.
        chosen = sys.stdout.isatty() or os.environ.get("PYTHONIOENCODING")
        sys.stdout.reconfigure(encoding=None if chosen else "utf-8", errors="backslashreplace", newline="\n")
    try:
        try:
            with naming_extras("this command"):
                # On Windows, Typer would expand *, ~ and %NAME% in every argument, even in a query or a run's name.
                app(prog_name="rollbook", windows_expand_args=False)
        finally:
            with printing():
                sys.stdout.flush()
    except Error as error:
        _print_message("error", error, *getattr(error, "__notes__", ()))
        sys.exit(1)
