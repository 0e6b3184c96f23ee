"""The commands that store what you find about episodes: note, annotate and columns."""

import collections
from typing import Annotated

import typer

from ..schema.errors import Error, listing, warn
from ..schema.runtime.terminal import printable
from .options import DatabaseArgument, ProgressOption, open_database, parse_pairs
from .policies import load_function
from .printing import counted, reporting_interrupts
from .record_flags import WorkersOption
from .selection import EpisodeNumberOption, OptionalRunArgument, SameAsRunOption, Selection, one_run


def note(
    database: DatabaseArgument,
    named: OptionalRunArgument = None,
    text: Annotated[
        str | None, typer.Argument(metavar="TEXT", help="The note. It replaces the one that is there.")
    ] = None,
    run: SameAsRunOption = None,
    *,
    episode: EpisodeNumberOption,
    step: Annotated[int | None, typer.Option(metavar="STEP", help="A step of the episode, counted from 0.")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the note.")] = False,
) -> None:
    """Write or remove a note on an episode or one of its steps, and print the episode's notes.

    Example: `rollbook note lab baseline --episode 3 --step 41 "turns too late"`
    """
    if run is not None and text is None:  # With --run, the one argument after DB is the text.
        named, text = None, named
    if remove and text is not None:
        raise Error("give a note's text or --remove, not both.")
    with open_database(database) as db:
        found = db.run(one_run("note", named, run))
        noted = next((one for one in found.interrupted if one.index == episode), None) or found[episode]
        if remove and all(one["step"] != step for one in noted._notes()):
            place = noted._title() if step is None else f"step {step} of {noted._title()}"
            warn(f"--remove has no effect, since there is no note on {place}. Check --episode and --step.")
        if remove or text is not None:
            db.note(noted, text, step=step)
        notes = [one for one in noted._notes() if step is None or one["step"] == step]
        for one in notes:
            print("episode:" if one["step"] is None else f"step {one['step']}:", printable(one["text"]))
        if not notes:
            print("No notes.")


def annotate(
    database: DatabaseArgument,
    selection: Selection,
    values: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Numbers, bools or texts. null removes one.")
    ] = None,
    sql: Annotated[
        str | None, typer.Option(metavar="QUERY", help="A query of run, episode, and a column for each annotation.")
    ] = None,
) -> None:
    """Store values on episodes, as columns that every condition, order and statistic can use.

    Example: `rollbook annotate lab kind=crash --where "total_reward < -100"`

    From the steps: `rollbook annotate lab --sql "select run, episode, min(reward) as worst from steps group by all"`
    """
    from ..analysis.sql.engine import sql_errors

    given = parse_pairs("annotate", values)
    if sql is not None and selection != Selection():
        raise Error("--sql chooses the episodes itself. Put the other flags' conditions into the query.")
    if lists := [key for key, value in given.items() if isinstance(value, list)]:
        raise Error(f"{listing(lists)} is a list, and an annotation is a number, a bool or text.")
    with open_database(database) as db, sql_errors():
        episodes = selection.episodes(db) if sql is None else db.sql(sql).to_arrow_table()
        db.annotate(episodes, **given)
    print(f"Annotated {counted(len(episodes), 'episode')}.")


def columns(
    database: DatabaseArgument,
    selection: Selection,
    name: Annotated[str, typer.Option(help="The columns are derived.NAME.*.")],
    function: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.py:NAME", help="A function from an episode to a dict of arrays, with a row for each step."
        ),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace what the runs have under this name.")] = False,
    delete: Annotated[
        bool, typer.Option("--delete", help="Delete these columns from the chosen episodes' runs.")
    ] = False,
    workers: WorkersOption = 1,
    progress: ProgressOption = None,
) -> None:
    """Store what a function computes from each episode as new columns, or delete derived columns.

    Example: `rollbook columns lab --run ppo --function rewards.py:relabel --name v1`
    """
    if delete == (function is not None):
        raise Error("columns takes either --function or --delete.")
    with open_database(database) as db, reporting_interrupts():
        chosen = selection.episodes(db)
        if function is not None:
            compute = load_function("--function", function)
            db.add_columns(chosen, compute, name=name, overwrite=overwrite, workers=workers, progress=progress)
            print(printable(f"derived.{name} is stored for {counted(len(chosen), 'episode')}"))
            return
        counts = collections.Counter(episode.run for episode in chosen)
        if any(count < len(run) for run, count in counts.items()):
            raise Error("--delete deletes the columns of whole runs. Choose them with --run alone.")
        having = [run for run in counts if f"derived.{name.removeprefix('derived.')}" in run._current_snapshot().added]
        for run in having or counts:
            db.delete_columns(run, name)
            print(printable(f"{run.name}: derived.{name} is deleted"))


COMMANDS = (note, annotate, columns)
