"""The kinds of figure of scores that `rollbook plot` draws. For each: which rows it takes, and what draws them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

from ...schema.errors import Error, NotFound
from ..logs.column_names import LOG_FILE
from ..sql.engine import sql_errors
from ..stats.kinds import Options, compute_table, grouped_rows
from ..stats.log_biases import training_run_columns
from ..stats.sources import RecordedEpisodes, Source, require_episodes
from .colours import Colors
from .curve_rows import DEFAULT_BY, DEFAULT_VALUE, DEFAULT_X
from .curves import learning_curve
from .figures import Size
from .scores import interval_plot, profile_plot, return_distribution
from .setting_grid import grid_plot
from .visitation import visitation_map


class Output(TypedDict):
    """The keyword arguments that every figure of scores takes."""

    path: Path | None
    size: Size
    colors: Colors
    overwrite: bool


def draw_curves(sources: Sequence[Source], options: Options, x: str | None, output: Output) -> None:
    """Save the learning curves of a database, of logs, or of both. `x` is their column."""
    x = DEFAULT_X if x is None else x
    settings: dict[str, Any] = {"x": x, "task": options.task, "bins": options.bins, **options.bootstrap, **output}
    if len(sources) == 1:
        default_by = DEFAULT_BY if isinstance(sources[0], RecordedEpisodes) else None
        rows = grouped_rows(sources[0], replace(options, task=options.task or None), x=x, default_by=default_by)
        learning_curve(**rows, **settings)
    else:
        value, by = options.value or DEFAULT_VALUE, [name for name in options.by or [DEFAULT_BY] if name]
        tables = [source.rows([value, x], []) for source in sources]
        learning_curve(tables, value=value, by=by, unit=options.unit, **settings)


def draw_grid(source: Source, options: Options, x: str, y: str, output: Output) -> None:
    """Save the grid of a value over two settings."""
    arguments = "env_kwargs" if isinstance(source, RecordedEpisodes) else None  # Naming them brings them into the rows.
    rows = grouped_rows(source, replace(options, by=[x, y], task=arguments))
    if rows["by"] != [x, y] and len(rows["rows"].project("agent").distinct()) > 1:
        raise Error("a grid shows one agent's values. Choose it with --where \"agent = 'NAME'\".")
    path, size, overwrite = output["path"], output["size"], output["overwrite"]
    grid_plot(rows["rows"], path, x=x, y=y, value=rows["value"], unit=rows["unit"], size=size, overwrite=overwrite)


def draw_visitation(source: Source, **arguments: Any) -> None:
    """Save a map of the steps, or of the episodes if the expressions name their columns, such as tags."""
    episodes = require_episodes(source, "visitation")
    try:
        visitation_map(episodes.steps(), **arguments)
    except NotFound as of_steps:
        rows = episodes.rows([], [arguments[name] for name in ("x", "y", "color") if name in arguments])
        try:
            visitation_map(rows, **arguments)
        except NotFound:
            raise NotFound(f"{of_steps} --x, --y and --color must all be of steps, or all of episodes.") from None


def draw_scores(kind: str, source: Source, options: Options, output: Output) -> None:
    """Save the figure for one value of `--kind`, other than curve, grid and visitation."""
    match kind:
        case "returns":
            rows = grouped_rows(source, options)
            if rows["unit"] is None and LOG_FILE in rows["rows"].columns:  # As in the tables of `rollbook stats`.
                with sql_errors():
                    rows["unit"] = training_run_columns(rows["rows"], rows["by"])
            return_distribution(**rows, **output)
        case "profile":
            profile_plot(compute_table(kind, source, options), **output)
        case _:
            interval_plot(compute_table(kind, source, options), **output)
