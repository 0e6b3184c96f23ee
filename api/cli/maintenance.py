"""The commands that maintain a database: verify, merge, compact, rm, rename and tag."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from ..schema.errors import Error, listing, suggest, warn
from ..schema.runtime.terminal import printable
from .options import DatabaseArgument, WhereOption, expand_wildcards, names, open_database, parse_pairs
from .printing import cell_text, counted

if TYPE_CHECKING:
    from ..database import Database
    from ..schema.episode import Episode

RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A run's name or id.")]


def verify(database: DatabaseArgument) -> None:
    """Read every stored byte, and list what is damaged. The exit status is 1 if anything is."""
    with open_database(database) as db:
        problems = db.verify()
        for problem in problems:
            print(printable(problem))
        if problems:
            raise Error(f"found {counted(len(problems), 'problem')} in {db.path}.")
        print(f"No problems in {counted(len(_episode_numbers(db)), 'run')}: {_files(db)}.")


def merge(
    database: DatabaseArgument,
    others: Annotated[list[str], typer.Argument(metavar="OTHER", help="The databases to copy from.")],
) -> None:
    """Copy into DB what other databases have and it lacks, their deletions too. They are left unchanged.

    Example: `rollbook merge lab node1/lab node2/lab`
    """
    others = expand_wildcards(others)
    with open_database(database) as db:
        for other in others:
            with open_database(other) as source:
                source._folder.require()
        for other in others:
            before = _episode_numbers(db)
            db.merge(other)
            after = _episode_numbers(db)
            added = sum(len(numbers - before.get(run_id, set())) for run_id, numbers in after.items())
            lost = sum(len(numbers - after.get(run_id, set())) for run_id, numbers in before.items())
            report = f"added {counted(added, 'episode')} and {counted(len(after.keys() - before.keys()), 'run')}"
            deleted = f", and removed {counted(lost, 'episode')} that it had deleted" if lost else ""
            print(f"{printable(other)}: {report}{deleted}.")


def compact(database: DatabaseArgument) -> None:
    """Rewrite each run into few files, free the space of deleted episodes, and clear temporary files."""
    with open_database(database) as db:
        db._folder.require()
        before = _files(db)
        db.compact()
        print(f"{before} before, {_files(db)} now.")


def rm(
    database: DatabaseArgument,
    named: Annotated[list[str] | None, typer.Argument(metavar="RUN", help="Runs, by name or id.")] = None,
    run: Annotated[list[str] | None, typer.Option("--run", "--runs", metavar="RUN", help="The same as RUN.")] = None,
    episode: Annotated[
        list[int] | None, typer.Option(metavar="N", help="Only this episode of the run. May be repeated.")
    ] = None,
    where: WhereOption = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Delete runs, or some episodes, for good. It says what it would remove, and asks.

    Examples: `rollbook rm lab baseline`, `rollbook rm lab baseline --episode 3`,
    `rollbook rm lab --where "length < 2"`
    """
    wanted = [*(named or ()), *(run or ())]
    if where is not None and (episode or not where.strip()):
        raise Error("--where takes a condition, and cannot go with --episode.")
    if not wanted and where is None:
        raise Error("say what to delete: a run's name, with --episode for some of its episodes, or --where.")
    if episode and len(wanted) > 1:
        raise Error("--episode needs exactly one run.")
    with open_database(database) as db:
        runs = list(dict.fromkeys(db.run(name) for name in wanted))
        episodes = None
        if episode:
            interrupted = {found.index: found for found in runs[0].interrupted}
            episodes = list(dict.fromkeys(interrupted.get(number) or runs[0][number] for number in episode))
        elif where is not None:
            episodes = [found for found in db.episodes(where) if not runs or found.run in runs]
            if not episodes:
                print("No episode matches, so nothing was deleted.")
                return
        if episodes is None:
            lines = [f"the whole run {found.name!r}: {counted(len(found), 'episode')}" for found in runs]
        else:
            lines = _describe_by_run(episodes)
        print("To delete:", *(f"  {printable(line)}" for line in lines), sep="\n", flush=True)
        if not yes:
            print("Delete for good? [y/N] ", end="", file=sys.stderr, flush=True)
            answer = sys.stdin.readline()
            print(end="" if answer and sys.stdin.isatty() else "\n", file=sys.stderr)
            if answer.strip().lower() not in ("y", "yes"):
                raise Error("nothing was deleted. Answer y, or give --yes.")
        db.delete(runs if episodes is None else episodes)
        print("Deleted." if episodes is None else "Deleted. `rollbook compact` frees the space.")


def rename(
    database: DatabaseArgument,
    run: RunArgument,
    name: Annotated[str, typer.Argument(metavar="NAME", help="Its new name.")],
) -> None:
    """Give a run another name."""
    with open_database(database) as db:
        db.rename(run, name)
    print(f"Renamed {run!r} to {name!r}.")


def tag(
    database: DatabaseArgument,
    run: RunArgument,
    tags: Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Tags to add or change.")] = None,
    remove: Annotated[list[str] | None, typer.Option(metavar="KEY", help="A tag to remove. May be repeated.")] = None,
) -> None:
    """Add, change or remove a run's tags, and print them all.

    Example: `rollbook tag lab baseline lr=3e-4 note="first try" --remove draft`
    """
    given, removed = parse_pairs("tag", tags), names(remove) or []
    if both := [key for key in removed if key in given]:
        raise Error(f"{listing(both)} is both set and removed. Leave out one of the two.")
    changes = given | dict.fromkeys(removed)
    with open_database(database) as db:
        found = db.run(run)
        if absent := [key for key in removed if key not in found.tags]:
            warn(f"--remove has no effect on {listing(absent)}. {suggest(absent[0], found.tags, 'tags')}")
        if changes:
            db.tag(found, **changes)
        print(cell_text(found.tags))


def _describe_by_run(episodes: list["Episode"]) -> list[str]:
    numbers: dict[str, list[int]] = {}
    for episode in episodes:
        numbers.setdefault(episode.run.name, []).append(episode.index)
    return [f"{counted(len(found), 'episode')} of run {name!r}: {listing(found)}" for name, found in numbers.items()]


def _episode_numbers(db: "Database") -> dict[str, set[int]]:
    """The numbers of the finished episodes, by run id."""
    return {run.id: set(run.numbers.tolist()) for run in db._catalog.snapshots() if run.exists}


def _files(db: "Database") -> str:
    """How many HDF5 files the runs have, and their size."""
    sizes = [key.size for run in db._folder.contents(db._folder.run_ids()) for key in run.keys]
    return f"{counted(len(sizes), 'file')} of {decimal(sum(sizes))}"


COMMANDS = (verify, merge, compact, rm, rename, tag)
