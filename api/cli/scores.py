"""Parses the flags of `stats` and `plot` into what `analysis` takes: a source of rows, and options."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ..schema.errors import Error, listing, warn
from .options import column_names, names, open_database

if TYPE_CHECKING:
    from ..analysis.stats.kinds import Options
    from ..analysis.stats.sources import Source

Flags = Mapping[str, Any]  # The flags that were given, by name, with the values that Typer parsed.
_Number = TypeVar("_Number", int, float, Decimal)


@contextlib.contextmanager
def open_source(
    locations: Sequence[str], runs: list[str] | None, where: str | None, flags: Flags
) -> Iterator["Source"]:
    """Open the command's arguments, which are a database, or tables of scores and logs."""
    with open_sources(locations, runs, where, flags) as sources:
        if len(sources) > 1:
            raise Error("only learning curves take a database and logs together. Give one or the other.")
        yield sources[0]


@contextlib.contextmanager
def open_sources(
    locations: Sequence[str], runs: list[str] | None, where: str | None, flags: Flags
) -> Iterator[list["Source"]]:
    """The database among the command's arguments, then its files. With both, `where` is for the database."""
    from ..analysis.logs.files import PARQUET_ENDINGS
    from ..analysis.stats.sources import DiagnosticOptions, RecordedEpisodes, ScoreFiles

    diagnostic = DiagnosticOptions(column=flags.get("column"), against=flags.get("against"), gamma=flags.get("gamma"))
    databases = list(filter(_is_database, locations))
    files = [location for location in locations if location not in databases]
    tables = [*files, flags["reference"]] if "reference" in flags else files
    if "decimal" in flags and all(name.lower().endswith(PARQUET_ENDINGS) for name in tables):
        warn("--decimal is for CSV files, and none is read here. Leave it out.")
    if "restores" in flags and not files:
        raise Error("--restores and --no-restores are for logs, and none is read here. Leave the flag out.")
    if len(databases) > 1:
        raise Error(f"{listing(databases)} are not logs, and only one database can be read. Join them with merge.")
    if not databases:
        if given := [name for name, setting in {"runs": runs, **diagnostic}.items() if setting is not None]:
            raise Error(f"--{given[0]} needs a database, and {files[0]} is a table. Choose its rows with --where.")
        yield [ScoreFiles(files, where, flags.get("decimal"), flags.get("restores"))]
        return
    with open_database(databases[0]) as db:
        logs = [ScoreFiles(files, None, flags.get("decimal"), flags.get("restores"))] if files else []
        yield [RecordedEpisodes(db, runs, where, diagnostic), *logs]


def _is_database(location: str) -> bool:
    from ..analysis.logs.paths import names_scores
    from ..schema.storage.folder import MARKER, RUNS

    path = Path(location).expanduser()
    # TensorBoard's folder is often called runs too, so that name alone does not make a database.
    return (path / MARKER).is_file() or any(path.glob(f"{RUNS}/*/*.h5")) or not names_scores(location)


def parse_options(flags: Flags) -> "Options":
    """The options of every kind but visitation. Reads the file that --reference names."""
    from ..analysis.logs.reading import read_reference
    from ..analysis.stats.kinds import BootstrapOptions, Options

    bootstrap = BootstrapOptions()
    for name in ("confidence", "resamples", "seed", "interval"):
        if name in flags:
            bootstrap[name] = flags[name]
    reference = read_reference(flags["reference"], flags.get("decimal")) if "reference" in flags else None
    return Options(
        value=flags.get("value"),
        by=names(flags.get("by")),
        unit=names(flags.get("unit")),
        task=flags.get("task"),
        reference=reference,
        baseline=flags.get("baseline"),
        thresholds=_parse_thresholds(flags["thresholds"]) if "thresholds" in flags else None,
        count=flags.get("count"),
        detect=flags.get("detect"),
        power=flags.get("power", Options.power),
        columns=column_names([flags["column"]]) if "column" in flags else None,
        until=flags.get("until", Options.until),
        bins=_parse_bins(flags["bins"]) if "bins" in flags else None,
        bootstrap=bootstrap,
    )


def parse_visitation(flags: Flags) -> Flags:
    """The keyword arguments of `visitation_map`."""
    if "x" not in flags or "y" not in flags:
        raise Error('--kind visitation needs --x and --y, such as --x "observation[1]" --y "observation[2]".')
    arguments = dict(flags)
    for flag in ("bins", "xlim", "ylim"):
        if flag in flags:
            numbers = _parse_numbers(flag, flags[flag], int if flag == "bins" else float)
            arguments[flag] = numbers[0] if len(numbers) == 1 else tuple(numbers)
    return arguments


def _parse_numbers(flag: str, text: str, parse: Callable[[str], _Number], separator: str = ",") -> list[_Number]:
    with contextlib.suppress(ValueError, ArithmeticError):
        numbers = [parse(part) for part in text.split(separator)]
        if all(map(math.isfinite, numbers)):
            return numbers
    raise Error(f"--{flag} takes numbers with {separator!r} between them, not {text!r}.")


def _parse_bins(text: str) -> int:
    if not text.strip().isdecimal():
        raise Error(f"--bins takes one whole number for a curve, not {text!r}.")
    return int(text)


def _parse_thresholds(text: str) -> list[float]:
    """Parse a list such as 0,0.5,1, or a range such as 0:2:0.05."""
    if ":" not in text:
        return _parse_numbers("thresholds", text, float)
    parts = _parse_numbers("thresholds", text, Decimal, ":")  # Decimal, so that three steps of 0.1 reach 0.3 exactly.
    if len(parts) != 3 or parts[2] <= 0 or not 0 <= (parts[1] - parts[0]) / parts[2] <= 10_000:
        raise Error(f"--thresholds takes FIRST:LAST:STEP, rising in at most 10,000 steps, not {text!r}.")
    first, last, step = parts
    return [float(first + number * step) for number in range(int((last - first) / step) + 1)]
