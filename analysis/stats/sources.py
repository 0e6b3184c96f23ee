"""Where `rollbook stats` and `rollbook plot` get their rows: a database's episodes, or tables of scores and logs."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol, TypedDict

import numpy as np
import pyarrow as pa

from ...schema.errors import Error, NotFound, suggest
from ...schema.run import Run
from ...schema.storage.snapshot import Snapshot
from ..logs.csv_reader import CsvReader
from ..logs.reading import read_files
from ..sql.engine import sql_errors
from ..sql.outcomes import joined_with, named_columns
from .batches import Part
from .columns import Relation, relation_of
from .diagnostics import MEASURES, diagnostics


class Queryable(Protocol):
    """What is needed of a `Database`, which `analysis` may not import."""

    def sql(
        self, query: str, *, runs: Sequence[str] | None = None, tables: Mapping[str, pa.Table] | None = None
    ) -> Relation: ...

    def run(self, name_or_id: str) -> Run: ...

    def runs(self) -> list[Run]: ...

    def _find_runs(self, runs: Sequence[str] | None) -> list[Snapshot]: ...


class DiagnosticOptions(TypedDict):
    """The keyword arguments of `diagnostics`."""

    column: str | None
    against: str | None
    gamma: float | None


def _condition_sql(where: str | None) -> str:
    return f"(\n{where or 'true'}\n)"  # On lines of its own, in case it ends in a comment.


@dataclass(frozen=True)
class ScoreFiles:
    """Tables of scores and logs, as `read_scores` finds them, filtered by the SQL condition `where`."""

    default_value: ClassVar[str] = "score"
    default_by: ClassVar[str] = "method"

    paths: Sequence[str]
    where: str | None
    decimal: str | None
    restores: bool | None = None

    def rows(self, numbers: Sequence[str], labels: Sequence[str]) -> Relation:
        """The matching rows. `numbers` and `labels` are the columns that will be used."""
        table = read_files(self.paths, CsvReader(self.decimal, numbers, labels, self.restores))
        known = {column.partition(".")[0].lower() for column in table.column_names}  # A label may be a struct's field.
        for name in labels:
            if name.partition(".")[0].lower() not in known:
                advice = f"{suggest(name, table.column_names, 'columns')} Name yours with --by, --unit or --task."
                raise NotFound(f"{self.paths[0]} has no column {name!r}. {advice}")
        with sql_errors():
            return relation_of(table).filter(_condition_sql(self.where))


@dataclass(frozen=True)
class RecordedEpisodes:
    """The episodes of a database that match `runs` and `where`, with a row for each agent in each."""

    default_value: ClassVar[str] = "total_reward"
    default_by: ClassVar[str] = "run"

    db: Queryable
    runs: Sequence[str] | None
    where: str | None
    diagnostic_options: DiagnosticOptions
    diagnose: bool = False  # Whether a diagnostic's name means that, even if an annotation has it.

    def rows(self, numbers: Sequence[str], labels: Sequence[str]) -> Relation:
        """The matching rows of `agent_episodes`, joined with their `diagnostics` if `numbers` names one of those.

        So are the outcomes, annotations and settings that a column or `where` names. They are the same for every agent.
        """
        chosen = self._select(*numbers, *labels)
        annotated = {name.lower() for name in named_columns(self._snapshots, *numbers) if not self.diagnose}
        if not set(MEASURES) & {name.lower() for name in numbers} - annotated:
            if given := [name for name, setting in self.diagnostic_options.items() if setting is not None]:
                raise Error(f"--{given[0]} is for the diagnostics: {', '.join(MEASURES)}. Name one with --value.")
            return self.db.sql(chosen, runs=self.runs)
        measured = diagnostics(self.episodes(), **self.diagnostic_options)
        measured = measured.select(["run_id", "episode", "agent", *MEASURES])
        measured = measured.drop_columns(list(annotated.intersection(MEASURES)))
        own = f"COLUMNS(lambda name: lower(name) NOT IN {measured.column_names[3:]})"
        query = f"FROM (SELECT {own} FROM ({chosen})) JOIN measured USING (run_id, episode, agent)"
        return self.db.sql(query, runs=self.runs, tables={"measured": measured})

    def steps(self) -> Relation:
        return self.db.sql(f"FROM steps SEMI JOIN ({self._select()}) USING (run_id, episode, agent)", runs=self.runs)

    def episodes(self) -> list[Part]:
        """The matching rows, for each agent of each run."""
        query = (
            f"SELECT run_id, agent, list(episode) AS numbers FROM ({self._select()}) "
            "GROUP BY run_id, run, agent ORDER BY min(sweep), min(checkpoint_step), run, agent"
        )
        with sql_errors():
            matches = self.db.sql(query, runs=self.runs).to_arrow_table()
        if not len(matches):
            raise Error("no finished episode matches. `rollbook ls` lists the runs.")
        runs = {run.id: run for run in (map(self.db.run, self.runs) if self.runs else self.db.runs())}
        return [
            Part(runs[str(run)], numbers.values.to_numpy(), np.full(len(numbers), place), str(agent) or None)
            for place, (run, agent, numbers) in enumerate(zip(*matches.columns, strict=True))
        ]

    @functools.cached_property
    def _snapshots(self) -> list[Snapshot]:
        return self.db._find_runs(self.runs)

    def _select(self, *columns: str) -> str:
        """A query for the matching rows, which has these columns."""
        table = joined_with("agent_episodes", named_columns(self._snapshots, *columns, self.where))
        return f"FROM {table} AS episodes WHERE {_condition_sql(self.where)}"


Source = ScoreFiles | RecordedEpisodes


def require_episodes(source: Source, kind: str) -> RecordedEpisodes:
    """Refuse a file of scores, for a kind of table or figure that needs steps."""
    if not isinstance(source, RecordedEpisodes):
        raise Error(f"--kind {kind} reads the steps of a database, and a table of scores has none.")
    return source
