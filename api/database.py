"""`open` and `Database`: a thin skin over the recorder, the schema and the analyzers."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from .schema.catalog import Catalog
from .schema.description import describe_run
from .schema.episode import Episode
from .schema.errors import Error
from .schema.folder import Folder
from .schema.run import Run
from .schema.sink import RunSink
from .schema.snapshot import Snapshot
from .schema.writer import Writer

if TYPE_CHECKING:
    import duckdb

    from .analysis.sql import Engine


def open(path: str | os.PathLike[str], *, index: str | None = None, read_only: bool = False) -> "Database":
    """Open the database in a folder. Nothing is created until the first write.

    Args:
        index: A SQLAlchemy URL to keep the index at, in place of the folder's own `index.sqlite`.
        read_only: Write nothing in the folder. The index and cache go to the user's cache directory.
    """
    return Database(path, index=index, read_only=read_only)


class Database:
    """A folder of recorded runs. Get one from `rollbook.open`."""

    def __init__(self, path: str | os.PathLike[str], *, index: str | None = None, read_only: bool = False) -> None:
        self._folder = Folder(path, read_only)
        self._catalog = Catalog(self._folder, index)
        self._engine: Engine | None = None
        if read_only:
            self._folder.require()
        else:
            self._folder.exists()

    @property
    def path(self) -> Path:
        return self._folder.path

    def record(
        self,
        env: Any,
        policy: Any,
        *,
        episodes: int = 1,
        seed: int | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        frames: bool | int = False,
        max_steps: int | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        gamma: float = 0.99,
        labels: Mapping[str, Sequence[str]] | None = None,
        constants: Mapping[str, Any] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        num_envs: int = 1,
        flush_every: float = 30.0,
        progress: bool | None = None,
    ) -> Run:
        """Run a policy in an environment, and store every step as a new run.

        Ctrl-C or an exception keeps every finished episode, and is then raised as usual.

        Args:
            env: A Gymnasium id, an environment, or a function that makes one.
            policy: "random", or a function from an observation to an action or a `Decision`. If it has
                a parameter named `context`, that gets a `Context`. See also `batched` and `TorchPolicy`.
            seed: Episode i is reset with `seed + i`. By default one is drawn, and stored.
            name: By default the environment's name and the start of the run's id.
            tags: Your own facts about the run. In SQL they are `tags.lr` and so on.
            frames: Store rendered frames: True for every episode, or N for the first N.
            max_steps: Truncate episodes at this length. The environment's own limit still applies.
            env_kwargs: Passed to `gymnasium.make`, or to the function that makes the environment.
            gamma: The discount of `discounted_return`.
            labels: Names for a column's choices, such as `{"probs": ["left", "right"]}`.
            constants: Arrays to store once for the run.
            checkpoint: The file that the policy came from. Its path and SHA-256 are stored.
            num_envs: How many environments step together, so that a batched policy decides for all.
            flush_every: The most seconds that a finished episode waits before it is safely on disk.
            progress: Whether to show a progress bar, by default only in a terminal or a notebook.
        """
        from .recorder.record import record

        run = record(
            self._folder,
            env,
            policy,
            episodes=episodes,
            seed=seed,
            name=name,
            tags=tags,
            frames=frames,
            max_steps=max_steps,
            env_kwargs=env_kwargs,
            gamma=gamma,
            labels=labels,
            constants=constants,
            checkpoint=checkpoint,
            num_envs=num_envs,
            flush_every=flush_every,
            progress=progress,
        )
        return self._written(run)

    def writer(
        self,
        name: str | None = None,
        *,
        env: str | None = None,
        policy: str | None = None,
        tags: Mapping[str, Any] | None = None,
        gamma: float = 0.99,
        fps: float | None = None,
        labels: Mapping[str, Sequence[str]] | None = None,
        constants: Mapping[str, Any] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        flush_every: float = 30.0,
    ) -> Writer:
        """Start a run for episodes made elsewhere: `with db.writer("sim") as writer: writer.add_episode(...)`.

        `env` and `policy` are names to show, and `fps` is the rate of the frames. The rest are as in `record`.
        """
        if not isinstance(env, str | None) or not isinstance(policy, str | None):
            raise Error("a writer's env and policy are names to show, given as text.")
        facts = describe_run(
            name=name,
            env=env,
            policy=policy,
            tags=tags,
            gamma=gamma,
            fps=fps,
            labels=labels,
            checkpoint=checkpoint,
        )
        return Writer(RunSink(self._folder, facts, constants, flush_every), self._written(facts))

    def runs(self) -> list[Run]:
        """Every run, oldest first."""
        return [Run(self._catalog, run.id) for run in self._catalog.all()]

    def run(self, name_or_id: str) -> Run:
        """The run with this name, this id, or an id that starts with these six or more characters."""
        return Run(self._catalog, self._catalog.find(name_or_id).id)

    def episodes(
        self,
        where: str | None = None,
        *,
        order_by: str | None = None,
        limit: int | None = None,
        params: Any = None,
    ) -> Sequence[Episode]:
        """The finished episodes that match. `where` and `order_by` are SQL over the table `episodes`."""
        from .analysis.selection import select

        runs = self._catalog.all()
        return select(self._sql_engine(), self._catalog, runs, where, order_by, limit, params)

    def sql(
        self,
        query: str,
        params: Any = None,
        *,
        runs: str | Run | Iterable[str | Run] | None = None,
        tables: Mapping[str, Any] | None = None,
    ) -> "duckdb.DuckDBPyRelation":
        """Query the tables `runs`, `episodes`, `agent_episodes`, `interrupted_episodes` and `steps`.

        The relation covers the episodes present now, and is valid until `close`.

        Args:
            params: Values for the query's `?` or `$name` placeholders.
            runs: Leave every other run out of the tables.
            tables: Your own tables to join, by name: DataFrames, Arrow tables or relations.
        """
        scope = self._scope(runs)
        return self._sql_engine().query(query, params, scope, tables)

    def close(self) -> None:
        """Let go of open files and of the memory of queries. Relations made earlier stop working."""
        if self._engine is not None:
            self._engine.close()
            self._engine = None
        self._catalog.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<rollbook database at {self.path}>"

    def _written(self, run: Mapping[str, Any]) -> Run:
        self._catalog.names[run["id"]] = run["name"]
        return Run(self._catalog, run["id"])

    def _scope(self, runs: str | Run | Iterable[str | Run] | None) -> list[Snapshot]:
        if runs is None:
            return self._catalog.all()
        self._folder.require()
        wanted = [runs] if isinstance(runs, str | Run) else runs
        found = [self._catalog.find(run.id if isinstance(run, Run) else run) for run in wanted]
        return list({run.id: run for run in found}.values())

    def _sql_engine(self) -> "Engine":
        from .analysis.sql import Engine

        if self._engine is None:
            self._engine = Engine(self._catalog)
        return self._engine
