"""The commands that print what is stored: ls, show and sql."""

import json
import sys
from typing import Annotated, Any

import typer

from ..analysis.exchange.rows import json_ready
from ..schema.errors import Error, warn
from ..schema.runtime.terminal import printable
from .options import DatabaseArgument, Format, FormatOption, RunsOption, open_database
from .printing import MOST_TABLE_ROWS, cell_text, print_rows, printing
from .selection import SameAsRunOption


def ls(database: DatabaseArgument, format: FormatOption = Format.table) -> None:
    """List the runs, oldest first."""
    from ..analysis.run_details import RunRow, list_runs

    with open_database(database) as db:
        runs = list_runs(db._catalog)
    rows = [
        (*row, f"{created:%Y-%m-%d %H:%M}" if format is Format.table else created.isoformat()) for *row, created in runs
    ]
    print_rows(RunRow._fields, rows, format)


def show(
    database: DatabaseArgument,
    name: Annotated[str | None, typer.Argument(metavar="RUN", help="A run's name or id. By default, all.")] = None,
    run: SameAsRunOption = None,
    episode: Annotated[int | None, typer.Option(metavar="N", help="Describe this episode of the run.")] = None,
    format: Annotated[Format, typer.Option(metavar="table|json", help="How to print.")] = Format.table,
) -> None:
    """Describe a run: how it was made, and the columns that it holds.

    Example: `rollbook show lab baseline`
    """
    from ..analysis.run_details import episode_details, run_details

    if format is Format.csv:
        raise Error("show prints a table or json, not csv.")
    if name and run and name != run:
        warn(f"show takes one run, so --run {run!r} has no effect beside {name!r}. Leave out one of the two.")
    with open_database(database) as db:
        wanted = name or run
        runs = [db.run(wanted)] if wanted else db.runs()
        described = [run_details(found) if episode is None else episode_details(found[episode]) for found in runs]
    with printing():
        if format is Format.json:
            print(json.dumps(json_ready(described[0] if wanted else described), indent=2))
            return
        for position, details in enumerate(described):
            if position:
                print()
            _print_details(details, format)


def _print_details(details: dict[str, Any], format: Format) -> None:
    """Print a line for each entry that is not empty, and then the table of columns."""
    columns = details.pop("columns")
    for agent, spaces in details.pop("spaces", {}).items():
        details |= {f"{agent} {kind} space".strip(): space["text"] for kind, space in spaces.items()}
    for agent, policy_facts in details.pop("policy_facts", {}).items():
        details[f"{agent} policy facts".strip()] = policy_facts
    details["wrappers"] = [f"{w['name']} {cell_text(w['kwargs'] or '')}".strip() for w in details.get("wrappers", ())]
    shown = {printable(key): value for key, value in details.items() if value not in (None, {}, [])}
    for key, value in shown.items():
        print(f"{key:{max(map(len, shown))}}  {cell_text(value)}")
    if columns:
        print()
        print_rows(list(columns[0]), [list(column.values()) for column in columns], format)


def sql(
    database: DatabaseArgument,
    query: Annotated[str, typer.Argument(metavar="QUERY", help="DuckDB SQL, or - to read it from standard input.")],
    runs: RunsOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Query the runs, episodes and steps with SQL.

    The tables are runs, episodes, agent_episodes, interrupted_episodes, steps, outcomes, settings and notes.

    Example: `rollbook sql lab "select run, avg(total_reward) from episodes group by run"`

    To list a table's columns: `rollbook sql lab "describe steps"`
    """
    from ..analysis.sql.engine import first_rows, sql_errors

    with open_database(database) as db, sql_errors():
        relation = db.sql(sys.stdin.buffer.read().decode("utf-8-sig", "replace") if query == "-" else query, runs=runs)
        if relation is not None:  # A statement such as COPY has no result.
            rows = first_rows(relation, MOST_TABLE_ROWS + 1) if format is Format.table else relation.iter_rows()
            print_rows(relation.columns, rows, format)


COMMANDS = (ls, show, sql)
