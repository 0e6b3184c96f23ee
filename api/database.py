"""`open` and `Database`: the public methods, each of which calls `recorder`, `schema` or `analysis`."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from .notebook import database_html, episode_html, run_html
from .schema.episode import Episode
from .schema.errors import Error, naming_extras, suggest
from .schema.run import Run, created_run
from .schema.storage.catalog import Catalog
from .schema.storage.files import retry_if_removed
from .schema.storage.folder import DatabaseFolder
from .schema.storage.snapshot import Snapshot

if TYPE_CHECKING:
    from concurrent.futures import Executor

    import duckdb

    from .analysis.sql.engine import Engine
    from .recorder.copying import Bound
    from .recorder.options import RecordOptions
    from .recorder.policies.interface import Policy
    from .schema.write.writer import Writer

Episodes = str | Run | Episode | Iterable[Episode]  # Text is a run's name or id.

# `schema` may not import this folder, so its classes learn here how to show themselves in a notebook.
Run._repr_html_, Episode._repr_html_ = run_html, episode_html  # type: ignore[attr-defined]


def open(path: str | os.PathLike[str], *, index: str | None = None, read_only: bool = False) -> "Database":
    """Open the database in a folder, or at `s3://bucket/prefix`. Nothing is created until the first write.

    Args:
        index: A `postgresql://` URL to keep the index at, in place of the folder's own `index.sqlite`.
        read_only: Write nothing in the folder. The index goes to the user's cache directory.
    """
    return Database(path, index=index, read_only=read_only)


class Database:
    """A folder of recorded runs. Get one from `rollbook.open`."""

    def __init__(self, path: str | os.PathLike[str], *, index: str | None = None, read_only: bool = False) -> None:
        self._folder = DatabaseFolder(path, read_only)
        self._catalog = Catalog(self._folder, index)
        self._engine: Engine | None = None
        self._read_only = read_only
        if read_only:
            self._folder.require()
        else:
            self._folder.exists()

    @property
    def path(self) -> Path | str:
        """The folder, or the text of an `s3://` URL."""
        return self._folder.path

    def record(
        self,
        env: Any,
        policy: "Policy",
        *,
        episodes: int = 1,
        seed: int | None = None,
        seeds: Iterable[Any] | None = None,
        reset_options: Mapping[Any, Any] | Sequence[Mapping[Any, Any] | None] | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        frames: bool | int = False,
        scene: bool | None = None,
        max_steps: int | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        gamma: float = 0.99,
        labels: Mapping[str, Sequence[str]] | None = None,
        constants: Mapping[str, Any] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        sweep: str | None = None,
        checkpoint_step: int | None = None,
        num_envs: int = 1,
        autoreset: str | None = None,
        workers: int = 1,
        executor: "Executor | None" = None,
        part: tuple[int, int] | None = None,
        resume: bool = False,
        flush_every: float = 30.0,
        progress: bool | None = None,
    ) -> Run:
        """Run a policy in an environment, and store every step as a new run.

        Ctrl-C, SIGTERM or an exception keeps every finished episode, and is then raised as usual.

        Args:
            env: A Gymnasium id, an environment (plain, PettingZoo or an array simulator), or a function that makes one.
            policy: "random", or a function from an observation to an action or a `Decision`. If it has
                a parameter named `context`, that gets a `Context`. See also `batched` and `TorchPolicy`.
                For several agents: one policy for all, a dict of policies by agent, or a `joint` one.
            seed: Episode i is reset with `seed + i`. By default one is drawn, and stored.
            seeds: In place of `seed` and `episodes`, the seed of each episode: a list, or what a query returned.
            reset_options: The `options` of `env.reset`: one dict, or a list with one for each episode.
            name: By default the environment's name and the start of the run's id.
            tags: Your own metadata for the run. In SQL they are `tags.lr` and so on.
            frames: Store rendered frames: True for every episode, or N for the first N.
            scene: Store the simulator's shapes and their poses, from which any view can be drawn later. By default
                it is stored where the simulator has one. True refuses one that has none, and False stores none.
            max_steps: Truncate episodes at this length. The environment's own limit still applies.
            env_kwargs: Passed to `gymnasium.make`, or to the function that makes the environment.
            gamma: The discount of `discounted_return`.
            labels: Names for a column's choices, such as `{"probs": ["left", "right"]}`.
            constants: Arrays to store once for the run.
            checkpoint: The file that the policy came from. Its path and SHA-256 are stored.
            sweep, checkpoint_step: Make the run one point of a learning curve, from your own training loop. Its name
                is then `SWEEP/STEP` by default. Give every point the same seed.
            num_envs: How many environments step together, so that a batched policy decides for all.
            autoreset: "same_step", "next_step" or "disabled", for an array simulator that rollbook does not know.
            workers: How many local processes share the episodes. With `executor`, how many it has.
            executor: A `concurrent.futures.Executor`, such as Dask's, to record the episodes in.
            part: (i, n) records every n-th episode from the i-th, so that n machines make one run.
            resume: Record only what the run of this name lacks, and start it if it is absent.
            flush_every: The most seconds that a finished episode waits before it is safely on disk.
            progress: Whether to show a progress bar, by default only in a terminal or a notebook.
        """
        options = check_record_options(locals())
        from .recorder.record import record

        return created_run(self._catalog, record(self._catalog, env, policy, options))

    def sweep(
        self,
        env: Any,
        load: Callable[[Path], "Policy"],
        checkpoints: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        *,
        name: str,
        **record_options: Any,
    ) -> list[Run]:
        """Record a run named `NAME/STEP` for each checkpoint, in numeric order and on the same seeds.

        A checkpoint that fails is named in a `DataWarning`, and the others are recorded.

        Args:
            load: A function from a checkpoint's path to its policy.
            checkpoints: A pattern such as "incremental/model_ep{step}.pt", or a list of paths. Other fields, as in
                "logs/{method}/{seed}/model_{step}.zip", become tags, and give a sweep `NAME/ppo/1` for each training.
            record_options: Those of `record`, for every run.
        """
        from .recorder.sweep import sweep

        options = check_sweep_options("sweep", name, record_options)
        return [created_run(self._catalog, run) for run in sweep(self._catalog, env, load, checkpoints, options)]

    def grid(
        self, env: Any, policy: "Policy", settings: Mapping[str, Iterable[Any]], *, name: str, **record_options: Any
    ) -> list[Run]:
        """Record a run named `NAME/KEY=VALUE,...` for each combination of settings, all on the same seeds.

        A combination that fails is named in a `DataWarning`, and the others are recorded.

        Args:
            settings: Values for arguments of the environment, or of the function that makes it, such as
                `{"wind_power": [0, 10], "gravity": [-5, -10]}`. They also become the runs' tags.
            record_options: Those of `record`, for every run.
        """
        from .recorder.sweep import grid

        checkpoint = record_options.pop("checkpoint", None)
        (options := check_sweep_options("grid", name, record_options)).checkpoint = checkpoint
        return [created_run(self._catalog, run) for run in grid(self._catalog, env, policy, settings, options)]

    def wrap(
        self,
        env: Any,
        *,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        frames: bool | int = False,
        scene: bool | None = None,
        policy: str | None = None,
        gamma: float = 0.99,
        labels: Mapping[str, Sequence[str]] | None = None,
        constants: Mapping[str, Any] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        flush_every: float = 30.0,
        autoreset: str | None = None,
        subset: int | None = None,
    ) -> Any:
        """An environment that records whatever your own loop does with it. Close it when you are done.

        `env.log(probs=...)` adds outputs to the step that follows, and `env.run` is the run so far.
        `policy` is a name to show. `subset=64` stores only the first 64 sub-environments of an array simulator.
        The rest are as in `record`.
        """
        from .recorder.wrappers.wrap import wrap

        about: dict[str, Any] = {"name": name, "tags": tags, "policy": policy, "gamma": gamma, "labels": labels}
        return wrap(
            self._catalog, env, frames, constants, flush_every, autoreset, subset, scene, checkpoint=checkpoint, **about
        )

    def derive(
        self,
        run: str | Run,
        policy: "Policy",
        *,
        name: str,
        checkpoint: str | os.PathLike[str] | None = None,
        num_envs: int = 1,
        workers: int = 1,
        executor: "Executor | None" = None,
        progress: bool | None = None,
    ) -> Run:
        """Ask a policy what it would do in a run's stored states, with no environment.

        Its action and outputs become the columns `derived.NAME.action`, `derived.NAME.probs` and so on.
        Repeating it fills only the episodes that lack them.

        Args:
            num_envs: How many episodes are processed together, as one batch for a batched policy.
            workers: How many local processes share the episodes.
            executor: Other processes to use in their place, as in `record`.
        """
        from .recorder.derive import derive

        found = Run(self._catalog, self._find_run(run).id)
        derive(self._folder, found, policy, name, checkpoint, num_envs, workers, executor, progress)
        return found

    def add_columns(
        self,
        episodes: Episodes,
        fn: Callable[[Episode], Mapping[str, Any]],
        *,
        name: str,
        overwrite: bool = False,
        workers: int = 1,
        executor: "Executor | None" = None,
        progress: bool | None = None,
    ) -> None:
        """Store what a function computes from each whole episode as the columns `derived.NAME.*`.

        `fn` gets an episode, or each agent's track, and returns a dict of arrays with a row for each step. If it fails,
        nothing is stored. The same function may later add the values of more episodes.

        Args:
            overwrite: Replace what these episodes' runs have under this name, once the new values are whole.
            workers, executor: As in `record`.
        """
        from .recorder.columns import add_columns

        add_columns(self._catalog, self._resolved(episodes), fn, name, overwrite, workers, executor, progress)

    def delete_columns(self, run: str | Run, name: str) -> None:
        """Delete a run's columns `derived.NAME.*`. Neither a merge nor a copy brings them back."""
        from .schema.maintenance.columns import delete_columns

        delete_columns(self._catalog, self._find_run(run), name)

    def render(
        self,
        episodes: Episodes,
        env: Any = None,
        *,
        env_kwargs: Mapping[str, Any] | None = None,
        overwrite: bool = False,
        progress: bool | None = None,
    ) -> None:
        """Add frames to episodes that have none, by replaying their actions.

        It refuses an episode in which a replayed observation differs from the stored one.

        Args:
            env: As in `record`. By default it is made from the run's id and arguments, without your wrappers.
            env_kwargs: Other arguments to make it with, such as a `camera_name`.
            overwrite: Also replace the frames of episodes that have some.
        """
        from .recorder.render import render

        render(self._catalog, self._resolved(episodes), env, env_kwargs, overwrite, progress)

    def add_scene(
        self,
        episodes: Episodes,
        model: Any,
        *,
        qpos: str | Callable[[Episode], Any] | None = None,
        poses: str | Callable[[Episode], Any] | None = None,
        bodies: Sequence[str] | None = None,
        overwrite: bool = False,
        progress: bool | None = None,
    ) -> None:
        """Give episodes a scene to draw, from a model and either `qpos` or `poses`.

        Each of those is a column's name, or a function of the episode. Its row t is the state of observation t, and
        the final state may be left out.

        Args:
            model: An MJCF or URDF file, or an `MjModel`.
            qpos: The model's joint positions, as [rows, nq].
            poses: Each body's position and then its quaternion with w first, as [rows, bodies, 7].
            bodies: The names of the bodies in `poses`, by default all of the model's. The others follow their parents.
            overwrite: Also replace the scenes of episodes that have one.
        """
        with naming_extras("add_scene"):
            from .recorder.scenes.add_scene import add_scene

        add_scene(self._catalog, self._resolved(episodes), model, qpos, poses, bodies, overwrite, progress)

    def branch(
        self,
        episode: Episode,
        step: int | Iterable[int],
        policy: "Policy",
        *,
        action: Any = None,
        env: Any = None,
        episodes: int = 1,
        seed: int | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        frames: bool | int = False,
        scene: bool | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        num_envs: int = 1,
        workers: int = 1,
        progress: bool | None = None,
    ) -> Run:
        """Replay an episode's actions before `step`, let `policy` play on, and store the whole as a new run.

        The policy is shown the replayed steps, so that its memory is right. A replay that differs from the stored
        episode is refused, and leaves no run. Arguments that are not listed here are as in `record`.

        Args:
            step: A step, or a list of them. Then each episode is annotated with its `branch_step`.
            action: The action to take at `step`, in place of the policy's. In a parallel game, a dict by agent.
            env: As in `render`.
            episodes: How many times to play on from each step.
            seed: Episode i's policy is seeded with `seed + i`. The environment always has the parent's seed.
        """
        from .recorder.branch import branch

        made = branch(
            self._catalog,
            episode,
            step,
            policy,
            action=action,
            env=env,
            episodes=episodes,
            seed=seed,
            name=name,
            tags=tags,
            frames=frames,
            scene=scene,
            checkpoint=checkpoint,
            num_envs=num_envs,
            workers=workers,
            progress=progress,
        )
        return created_run(self._catalog, made)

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
    ) -> "Writer":
        """Start a run for episodes made elsewhere: `with db.writer("sim") as writer: writer.add_episode(...)`.

        `env` and `policy` are names to show, and `fps` is the rate of the frames. The rest are as in `record`.
        """
        from .schema.write.writer import Writer

        about = {"name": name, "env": env, "policy": policy, "tags": tags, "gamma": gamma, "fps": fps, "labels": labels}
        return Writer(self._catalog, constants, flush_every, checkpoint=checkpoint, **about)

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
        """The finished episodes that match. `where` and `order_by` are SQL over `outcomes` and `settings`."""
        return self._select(None, where, order_by, limit, params)

    @retry_if_removed
    def sql(
        self,
        query: str,
        params: Any = None,
        *,
        runs: str | Run | Iterable[str | Run] | None = None,
        tables: Mapping[str, Any] | None = None,
    ) -> "duckdb.DuckDBPyRelation":
        """Query the runs, episodes and steps. The relation covers the episodes present now, and lasts until `close`.

        The tables are runs, episodes, agent_episodes, interrupted_episodes, steps, outcomes, settings and notes.

        Args:
            params: Values for the query's `?` or `$name` placeholders.
            runs: Leave every other run out of the tables.
            tables: Your own tables to join, by name: DataFrames, Arrow tables or relations.
        """
        return self._sql_engine().query(query, params, self._find_runs(runs), tables)

    def verify(self) -> list[str]:
        """Read every stored byte, and return a sentence for each problem. The list is empty if there is none."""
        from .schema.maintenance.verify import verify

        return verify(self._catalog)

    def merge(self, other: "Database | str | os.PathLike[str]") -> None:
        """Copy in what another database has and this one lacks. The other is left unchanged."""
        from .schema.maintenance.merge import merge

        merge(self._catalog, other.path if isinstance(other, Database) else other)

    def compact(self) -> None:
        """Rewrite each run into few files, and free the space of deleted episodes."""
        from .schema.maintenance.compact import compact

        compact(self._catalog)

    def delete(self, run_or_episodes: str | Run | Episode | Iterable[Run | Episode]) -> None:
        """Delete a run, or some episodes. Neither a merge nor a resume brings them back."""
        from .schema.maintenance.delete import delete

        delete(self._catalog, run_or_episodes)

    def rename(self, run: str | Run, name: str) -> None:
        """Give a run another name."""
        from .schema.maintenance.tags import rename

        rename(self._catalog, self._find_run(run), name)

    def tag(self, run: str | Run, /, **tags: Any) -> None:
        """Add or change a run's tags. A value of None removes the tag."""
        from .schema.maintenance.tags import tag

        tag(self._catalog, self._find_run(run), tags)

    def note(self, episode: Episode, text: str | None, *, step: int | None = None) -> None:
        """Write a note on an episode, or on one of its steps. The SQL table `notes` lists them.

        It replaces the note that was there, and `text=None` removes that.
        """
        from .schema.maintenance.notes import note

        note(self._catalog, episode, text, step)

    def annotate(self, episodes: Any, /, **values: Any) -> None:
        """Store numbers, bools or texts on episodes. Each name becomes a column of the table `outcomes`.

        The latest value counts, and None removes one. `success` takes the place of what the environment reported.
        If anything is wrong, nothing is stored.

        Args:
            episodes: A run, an episode, or a list of episodes. Or a query, a relation or a DataFrame, with `run` or
                `run_id`, `episode`, and a column for each value.
            values: Each a constant, a list with one for each episode, or a function of the episode.
        """
        from .schema.maintenance.annotations import annotate_episodes, annotate_table

        if isinstance(episodes, str):
            episodes = self.run(episodes) if values or " " not in episodes else self.sql(episodes)
        if not isinstance(episodes, Mapping) and not hasattr(type(episodes), "__arrow_c_stream__"):
            return annotate_episodes(self._catalog, episodes, values)
        from .analysis.sql.engine import as_table, sql_errors
        from .analysis.sql.origins import runs_meant

        with sql_errors():
            rows = as_table(episodes, "a table of annotations")
        annotate_table(self._catalog, rows, values, lambda keys: runs_meant(episodes, keys, self._catalog))

    def copy(
        self,
        episodes: Episodes,
        *,
        name: str,
        start: "Bound" = None,
        stop: "Bound" = None,
        progress: bool | None = None,
    ) -> Run:
        """Store these episodes, or a slice of each, as a new run. They are numbered in the order given.

        Frames, scenes, derived columns, annotations and notes come along, and `success` becomes an annotation. An
        episode that is cut at its end is truncated, and one cut at its start has no seed.

        Args:
            start, stop: As in a slice. Each is a number, an annotation's name, or a function of the episode.
        """
        from .recorder.copying import copy_episodes

        return copy_episodes(self._catalog, self._resolved(episodes), name, (start, stop), self._successes, progress)

    def import_(self, source: str | os.PathLike[str], *, name: str | None = None, progress: bool | None = None) -> Run:
        """Store a dataset as a new run: Minari, LeRobot, robomimic, ManiSkill, imitation, d3rlpy or flat D4RL-style.

        The format is told from the files. What is left out, or wrong in the dataset, is named in a `DataWarning`.
        """
        from .analysis.exchange.importing import import_run

        return created_run(self._catalog, import_run(self._folder, source, name, progress))

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        format: str,
        where: str | None = None,
        order_by: str | None = None,
        limit: int | None = None,
        params: Any = None,
        columns: Mapping[str, str] | None = None,
        overwrite: bool = False,
        progress: bool | None = None,
    ) -> Path:
        """Write the episodes that `episodes` would select as "lerobot", "lerobot2", "robomimic", "minari", "d4rl",
        "parquet", "csv" or "npz".

        What the format cannot hold is listed in a `DataWarning`.

        Args:
            columns: A stored column to write in place of the reward or the action: `{"reward": "derived.v1.r"}`.
        """
        from .analysis.exchange.exporting import export

        episodes = self.episodes(where, order_by=order_by, limit=limit, params=params)
        return export(episodes, path, format, overwrite, progress, columns)

    def close(self) -> None:
        """Release open files and the memory of queries. Relations made earlier stop working."""
        if self._engine is not None:
            self._engine.close()
            self._engine = None
        self._catalog.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        # The index is only a cache, and its URL may hold a password, so it is not pickled.
        return functools.partial(open, read_only=self._read_only), (self.path,)

    def __repr__(self) -> str:
        return f"<rollbook database at {self.path}>"

    def _repr_html_(self) -> str:
        return database_html(str(self.path), self.runs() if self._folder.exists() else [])

    def _resolved(self, episodes: Episodes) -> Run | Episode | Iterable[Episode]:
        return self.run(episodes) if isinstance(episodes, str) else episodes

    def _successes(self, run: Run) -> dict[int, bool | None]:
        return dict(self.sql("select episode, success from outcomes", runs=run).fetchall())

    def _find_run(self, run: str | Run) -> Snapshot:
        return self._catalog.get(run.id) if isinstance(run, Run) else self._catalog.find(run)

    def _find_runs(self, runs: str | Run | Iterable[str | Run] | None) -> list[Snapshot]:
        if runs is None:
            return self._catalog.all()
        wanted = runs if isinstance(runs, Iterable) and not isinstance(runs, str | Run) else [runs]
        found = self._catalog.find_each([run.id if isinstance(run, Run) else run for run in wanted])
        return list({run.id: run for run in found}.values())

    @retry_if_removed
    def _select(
        self, run: str | None, where: str | None, order_by: str | None, limit: int | None, params: Any = None
    ) -> Sequence[Episode]:
        """As `episodes`, within one run if it is given, so that no other run is read."""
        from .analysis.sql.selection import select

        runs = self._find_runs(run)
        return select(self._sql_engine(), self._catalog, runs, where, order_by, limit, params)

    def _sql_engine(self) -> "Engine":
        from .analysis.sql.engine import Engine

        if self._engine is None:
            self._engine = Engine(self._catalog)
        return self._engine


_RECORD_DEFAULTS = Database.record.__kwdefaults__ or {}


def check_record_options(arguments: Mapping[str, Any]) -> "RecordOptions":
    """Check the keyword arguments of `Database.record` that are among `arguments`. The others take their defaults."""
    from .recorder.options import RecordOptions

    return RecordOptions({key: arguments.get(key, default) for key, default in _RECORD_DEFAULTS.items()})


def check_sweep_options(caller: str, name: str, arguments: Mapping[str, Any]) -> "RecordOptions":
    """Check the options of `Database.record` for a caller that names each run and its checkpoint itself."""
    own = ("name", "checkpoint", "sweep", "checkpoint_step")
    known = [key for key in _RECORD_DEFAULTS if key not in own]
    for key in arguments.keys() - known:
        cure = "It names each run, and its step, itself." if key in own else suggest(key, known, "options")
        raise Error(f"{caller} has no option {key!r}. {cure}")
    return check_record_options({**arguments, "name": name})
