"""The flags that choose episodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from ..schema.errors import Error
from .options import WhereOption

if TYPE_CHECKING:
    from ..database import Database
    from ..schema.episode import Episode

# For the commands that work on one run, which take it as an argument or as a flag.
OptionalRunArgument = Annotated[str | None, typer.Argument(metavar="RUN", help="A run's name or id.")]
SameAsRunOption = Annotated[str | None, typer.Option(help="The same as RUN.")]
EpisodeNumberOption = Annotated[int, typer.Option(metavar="N", help="The episode's number in the run.")]


@dataclass
class Selection:
    """The flags of the commands that work on any number of episodes."""

    run: Annotated[str | None, typer.Option(help="Only episodes of this run.")] = None
    episode: Annotated[int | None, typer.Option(metavar="N", help="Only the episode with this number.")] = None
    where: WhereOption = None
    order_by: Annotated[str | None, typer.Option(metavar="SQL", help='An order, such as "total_reward desc".')] = None
    limit: Annotated[int | None, typer.Option(help="At most this many episodes.")] = None

    def episodes(self, db: "Database") -> Sequence["Episode"]:
        """The episodes that the flags select. It is an error if there are none."""
        number, where = self.episode, self.where
        if self.run is not None and number is not None:
            number = db.run(self.run)[number].index  # If the run lacks it, the error says which episodes it has.
        if number is not None:
            where = f"episode = {number} AND (\n{where or 'true'}\n)"
        found = db._select(self.run, where, self.order_by, self.limit)
        if not found:
            raise Error("no finished episode matches. `rollbook ls` lists the runs.")
        return found


def one_run(command: str, argument: str | None, flag: str | None) -> str:
    """The run that RUN or --run names."""
    given = {argument, flag} - {None}
    if len(given) != 1:
        raise Error(f"{command} takes one run. Name it after DB, or with --run.")
    return str(given.pop())
