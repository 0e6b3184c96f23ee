"""What commands print: rows as a table, CSV, JSON, Markdown or LaTeX, and the lines that report on a job."""

import contextlib
import decimal
import errno
import itertools
import json
import os
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import typer

from ..analysis import markup
from ..analysis.exchange.rows import json_ready, unmixed, write_csv_rows
from ..schema.errors import Error
from ..schema.runtime.terminal import printable
from .options import Format

if TYPE_CHECKING:
    import pyarrow as pa

    from ..schema.run import Run

MOST_TABLE_ROWS = 1000
_NUMBERS = (int, float, decimal.Decimal)


@contextlib.contextmanager
def printing() -> Iterator[None]:
    """For a block that only prints. If standard output fails, as on a full disk, the command ends with one message."""
    try:
        yield
        sys.stdout.flush()
    except OSError as error:
        with open(os.devnull, "w") as nowhere:  # Otherwise Python would try to write the rest at exit, and fail again.
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        if error.errno in (errno.EPIPE, errno.EINVAL):  # As under `| head`. Windows gives the second.
            sys.exit(1)
        raise Error(f"cannot write to standard output: {error.strerror}. What was printed is incomplete.") from None


@printing()
def print_rows(
    columns: Sequence[str], rows: Iterable[Sequence[Any]], format: Format, note: str = "", decimals: int | None = None
) -> None:
    """Print a table. The note goes below the rows. With CSV and JSON, it goes to stderr."""
    if format is Format.table:
        _print_table(columns, rows, decimals)
    elif format is Format.markdown:
        _print_markdown(columns, list(rows), decimals)
    elif format is Format.latex:
        _print_latex(columns, list(rows), decimals)
    elif format is Format.csv:
        write_csv_rows(sys.stdout, columns, rows)
    else:
        keys: list[str] = []
        for i, name in enumerate(columns):
            while name in keys or (name != columns[i] and name in columns):
                name += f"_{i}"
            keys.append(name)
        opening = "["
        for row in rows:
            print(opening, json.dumps(dict(zip(keys, map(json_ready, row), strict=True))), sep="\n", end="")
            opening = ","
        print("[]" if opening == "[" else "\n]")
    if note := printable(note):
        if format in (Format.csv, Format.json):
            print("note:", note, file=sys.stderr)
        elif format is Format.latex:
            print(f"\n{markup.latex_note(note)}")
        else:
            print(f"\n{markup.markdown_text(note) if format is Format.markdown else textwrap.fill(note, 100)}")


def print_arrow(table: "pa.Table", format: Format, note: str = "", decimals: int | None = None) -> None:
    rows = zip(*(cells.to_pylist() for cells in table.columns), strict=True)
    print_rows(table.column_names, rows, format, note, decimals)


@contextlib.contextmanager
def reporting_interrupts() -> Iterator[None]:
    """On Ctrl-C or SIGTERM, say which episodes were kept, and exit with the status that a shell expects."""
    from ..schema.runtime.signals import Terminated

    try:
        yield
    except KeyboardInterrupt as interrupt:
        print("Interrupted.", *map(printable, getattr(interrupt, "__notes__", ())), file=sys.stderr)
        raise typer.Exit(143 if isinstance(interrupt, Terminated) else 130) from None


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def run_summary(run: "Run") -> str:
    """One line on a run that has just been recorded or imported."""
    from ..schema.layout import known_returns

    snapshot = run._current_snapshot()
    rows = snapshot.finished.rows
    done = counted(len(rows), "episode") if snapshot.complete else f"{len(rows):,} of {snapshot.planned:,} episodes"
    line = f"{printable(run.name)}: {done}, {counted(rows['length'].sum(), 'step')}"
    if not len(returns := known_returns(rows)):
        return f"{line}, no rewards" if len(rows) else line
    some = f" in the {len(returns):,} that have rewards" if len(returns) < len(rows) else ""
    return f"{line}, mean return {cell_text(float(returns.mean()))}{some}"


def cell_text(value: Any, decimals: int | None = None) -> str:
    """A value for people to read: floats have six significant digits, or else `decimals` places."""
    if isinstance(value := unmixed(value), float):
        if decimals is not None:
            return f"{value:z.{decimals}f}"
        return f"{value:.0f}" if 1e6 <= abs(value) < 1e15 else f"{value:.6g}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{printable(str(key))}: {cell_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(cell_text, value))}]"
    return "NULL" if value is None else str(value).lower() if isinstance(value, bool) else printable(str(value))


def _print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]], decimals: int | None) -> None:
    """Columns are as wide as their cells: a number that is wrapped or cut would be misread."""
    from rich.cells import cell_len

    shown = list(itertools.islice(rows, MOST_TABLE_ROWS + 1))
    lines = [[cell_text(cell, decimals) for cell in row] for row in (columns, *shown[:MOST_TABLE_ROWS])]
    widths = [max(cell_len(line[i]) for line in lines) for i in range(len(columns))]
    numeric = _numeric(columns, shown)
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        pads = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = [pad + cell if right else cell + pad for cell, pad, right in zip(line, pads, numeric, strict=True)]
        print("  ".join(cells).rstrip())
    if len(shown) > MOST_TABLE_ROWS:
        print(f"(only the first {MOST_TABLE_ROWS:,} rows: --format csv or json prints them all)")


def _numeric(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> list[bool]:
    return [any(type(unmixed(row[i])) in _NUMBERS for row in rows) for i in range(len(columns))]


def _print_markdown(columns: Sequence[str], rows: Sequence[Sequence[Any]], decimals: int | None) -> None:
    lines = [
        ["" if cell is None else markup.markdown_text(cell_text(cell, decimals)) for cell in row]
        for row in (columns, *rows)
    ]
    print(markup.markdown_table(lines, _numeric(columns, rows)))


def _latex_cell(value: Any, decimals: int | None) -> str:
    if (value := unmixed(value)) is None:
        return "--"
    text = cell_text(value, decimals)
    return markup.latex_number(text) if type(value) in _NUMBERS else markup.latex_text(text)


def _print_latex(columns: Sequence[str], rows: Sequence[Sequence[Any]], decimals: int | None) -> None:
    header, *body = ([_latex_cell(cell, decimals) for cell in row] for row in (columns, *rows))
    print(markup.latex_table([[header], body], _numeric(columns, rows)))
