"""The commands that summarise and plot returns, scores and a policy's outputs: stats and plot."""

import enum
from collections.abc import Iterable
from typing import Annotated, Any

import typer

from .. import analysis
from ..schema.errors import Error, warn
from ..schema.runtime.terminal import printable
from .options import Format, FormatOption, OverwriteOption, RunsOption, SizeOption, is_given, parse_pairs, parse_size
from .printing import print_arrow
from .scores import Flags, open_source, open_sources, parse_options, parse_visitation

TableKind = enum.StrEnum(
    "TableKind",
    "summary aggregate profile improvement paired difference needed predictors paper diagnostics actions clusters",
)
PlotKind = enum.StrEnum(
    "PlotKind", "curve returns summary aggregate profile improvement paired difference grid visitation"
)

_BOOTSTRAP_FLAGS = {"by", "unit", "confidence", "resamples", "seed", "interval"}
_DIAGNOSTIC_FLAGS = {"column", "against", "gamma"}
_ESTIMATE_FLAGS = {"value", "decimal", "restores"} | _DIAGNOSTIC_FLAGS | _BOOTSTRAP_FLAGS
_UNPAIRED_FLAGS = {"value", "decimal", "restores", "by", "unit", "baseline", "confidence"} | _DIAGNOSTIC_FLAGS
_AFFECTED_MEASURES = {"against": ["kl"], "gamma": ["realised_return", "value_bias", "value_rmse"]}

# The flags that each kind accepts, beyond the common ones. Any other is refused, since it would be ignored.
_FLAGS = {
    "summary": _ESTIMATE_FLAGS,
    "aggregate": _ESTIMATE_FLAGS | {"task", "reference"},
    "profile": _ESTIMATE_FLAGS | {"task", "reference", "thresholds"},
    "improvement": _ESTIMATE_FLAGS | {"task", "reference", "baseline"},
    "paired": _ESTIMATE_FLAGS | {"baseline"},
    "difference": _UNPAIRED_FLAGS,
    "needed": _UNPAIRED_FLAGS | {"detect", "power"},
    "predictors": {"value", "column", "until", "count", "seed"},
    "grid": {"value", "decimal", "restores", "unit", "x", "y"} | _DIAGNOSTIC_FLAGS,
    "paper": _ESTIMATE_FLAGS | {"task", "reference", "spread"},
    "diagnostics": _DIAGNOSTIC_FLAGS | _BOOTSTRAP_FLAGS,
    "actions": set(),
    "clusters": {"column", "count"},
    "curve": _ESTIMATE_FLAGS | {"x", "task", "bins"},
    "returns": {"value", "decimal", "restores", "by", "unit"} | _DIAGNOSTIC_FLAGS,
    "visitation": {"x", "y", "color", "reduce", "bins", "xlim", "ylim", "cmap"},
}
_REQUIRED = {"needed": ("baseline", "detect"), "grid": ("x", "y")}


def _text_option(help: str, metavar: str = "COLUMN") -> Any:
    return typer.Option(metavar=metavar, help=help)


SourceArgument = Annotated[
    str, typer.Argument(metavar="DB", help="A database's folder, or scores: a table, a log, a folder or a pattern.")
]
LogsArgument = Annotated[
    list[str] | None, typer.Argument(metavar="LOGS", help="More tables or logs. A curve may show them beside DB.")
]
ValueOption = Annotated[
    str | None,
    _text_option(
        "What to measure. By default total_reward, or score in a file. May be success, success_once, "
        "reported_return, or a diagnostic such as entropy. For predictors, success or SQL that gives 0 or 1."
    ),
]
ByOption = Annotated[
    list[str] | None,
    _text_option(
        "Group by this, such as tags.lr. By default run, sweep for a curve, or method in a file. May be repeated."
    ),
]
UnitOption = Annotated[
    list[str] | None,
    _text_option("The independent repeats, such as run, whose rows are averaged first. For paired: seed."),
]
TaskOption = Annotated[
    str | None, _text_option("The tasks of a suite, such as env or game. A curve has a panel for each.")
]
ReferenceOption = Annotated[
    str | None, _text_option("A table of the task, the score that maps to 0, and the score that maps to 1.", "FILE")
]
BaselineOption = Annotated[str | None, _text_option("The run or method that the others are compared with.", "NAME")]
ThresholdsOption = Annotated[str | None, _text_option("The scores of a profile, as 0,0.5,1 or as 0:2:0.05.", "LIST")]
WhereOption = Annotated[
    str | None, _text_option('A condition on episodes or on the file, such as "length > 100".', "SQL")
]
ColumnOption = Annotated[
    str | None, _text_option("The stored output that diagnostics read, such as derived.new.probs. For predictors: A,B.")
]
AgainstOption = Annotated[str | None, _text_option("The stored output that the diagnostic kl compares with.")]
GammaOption = Annotated[
    float | None, typer.Option(help="The critic's discount. By default, the checkpoint's or the run's.")
]
DecimalOption = Annotated[str | None, _text_option("The decimal mark of a CSV file, where it is ambiguous.", ".|,")]
RestoresOption = Annotated[
    bool | None, typer.Option(help="Take every fall in a log's step for a restored job, or keep every row.")
]
ConfidenceOption = Annotated[float | None, typer.Option(help="The level of the intervals. By default, 0.95.")]
ResamplesOption = Annotated[int | None, typer.Option(help="For --interval percentile. By default, 10,000.")]
SeedOption = Annotated[int | None, typer.Option(help="For --interval percentile, and predictors. By default, 0.")]
IntervalOption = Annotated[
    str | None,
    _text_option(
        "By default calibrated. percentile is rliable's bootstrap, which is too narrow with few runs.",
        "calibrated|percentile",
    ),
]


def stats(
    context: typer.Context,
    database: SourceArgument,
    logs: LogsArgument = None,
    kind: Annotated[
        TableKind | None,
        typer.Option(help="By default summary; with --task, aggregate; with --baseline, a comparison."),
    ] = None,
    value: ValueOption = None,
    by: ByOption = None,
    unit: UnitOption = None,
    task: TaskOption = None,
    reference: ReferenceOption = None,
    baseline: BaselineOption = None,
    thresholds: ThresholdsOption = None,
    runs: RunsOption = None,
    where: WhereOption = None,
    column: ColumnOption = None,
    against: AgainstOption = None,
    gamma: GammaOption = None,
    count: Annotated[int | None, typer.Option(help="How many clusters to list, by default 5, or predictors.")] = None,
    until: Annotated[int | None, typer.Option(metavar="N", help="For predictors: also use the first N steps.")] = None,
    detect: Annotated[float | None, typer.Option(help="For needed: the difference from --baseline to find.")] = None,
    power: Annotated[float | None, typer.Option(help="For needed: the chance of finding it. By default, 0.8.")] = None,
    decimal: DecimalOption = None,
    restores: RestoresOption = None,
    confidence: ConfidenceOption = None,
    resamples: ResamplesOption = None,
    seed: SeedOption = None,
    interval: IntervalOption = None,
    spread: Annotated[
        str | None, _text_option("For paper: what follows each mean. By default, its interval.", "interval|std")
    ] = None,
    format: FormatOption = Format.table,
    digits: Annotated[
        int | None, typer.Option(min=0, max=17, help="Digits after the point, in table, markdown and latex.")
    ] = None,
) -> None:
    """Summarise or compare returns and scores, with intervals, or diagnose a policy.

    Example: `rollbook stats lab --by tags.algorithm --unit run`

    Over a suite of tasks: `rollbook stats scores.csv --task game --reference human.csv --format latex`

    Methods by tasks, as LaTeX: `rollbook stats scores.csv --kind paper --task game`

    Two runs on their shared seeds: `rollbook stats lab --runs new --runs old --baseline old`

    What tells failure in advance: `rollbook stats lab --kind predictors --value "total_reward < 0" --until 20`
    """
    name, flags = _kind_and_flags(locals(), TableKind, "summary")
    if digits is not None and format in (Format.csv, Format.json):
        raise Error(f"--format {format} keeps every digit. Leave out --digits.")
    from ..analysis.stats.kinds import compute_table, grouped_rows
    from ..analysis.stats.results import read_metadata

    with open_source([database, *(logs or [])], runs, where, flags) as source:
        options = parse_options(flags)
        if name == "paper":
            text = analysis.paper_table(
                **grouped_rows(source, options),
                task=flags["task"],
                format=str(format) if is_given(context, "format") else "latex",
                spread="interval" if spread is None else spread,
                digits=digits,
                reference=options.reference,
                **options.bootstrap,
            )
            print(text, end="")
            return
        table = compute_table(name, source, options)
    print_arrow(table, format, read_metadata(table, "note"), digits)


def plot(
    database: SourceArgument,
    output: Annotated[str, typer.Option("--output", "-o", metavar="PATH", help="A .png, .svg or .pdf file.")],
    logs: LogsArgument = None,
    kind: Annotated[
        PlotKind | None,
        typer.Option(help="By default curve; with --y, visitation; with --task or --baseline and no --x, as in stats."),
    ] = None,
    value: ValueOption = None,
    by: ByOption = None,
    unit: UnitOption = None,
    task: TaskOption = None,
    reference: ReferenceOption = None,
    baseline: BaselineOption = None,
    thresholds: ThresholdsOption = None,
    x: Annotated[
        str | None,
        _text_option(
            "A curve's column, by default checkpoint_step. For visitation, SQL over steps. For grid, a setting.", "SQL"
        ),
    ] = None,
    y: Annotated[
        str | None,
        _text_option(
            'For visitation: SQL over steps or episodes, such as "observation[2]". For grid, a setting.', "SQL"
        ),
    ] = None,
    color: Annotated[str | None, _text_option("Colour cells by this, in place of the count.", "SQL")] = None,
    reduce: Annotated[str | None, _text_option("How a cell's colours become one.", "mean|median|min|max|mode")] = None,
    bins: Annotated[
        str | None, _text_option("The points on a curve's grid, or for visitation the cells, as 40 or as 40,20.", "N")
    ] = None,
    xlim: Annotated[str | None, _text_option("The values of x to show.", "LOW,HIGH")] = None,
    ylim: Annotated[str | None, _text_option("The values of y to show.", "LOW,HIGH")] = None,
    cmap: Annotated[str | None, _text_option("A matplotlib colour map.", "NAME")] = None,
    runs: RunsOption = None,
    where: WhereOption = None,
    column: ColumnOption = None,
    against: AgainstOption = None,
    gamma: GammaOption = None,
    decimal: DecimalOption = None,
    restores: RestoresOption = None,
    confidence: ConfidenceOption = None,
    resamples: ResamplesOption = None,
    seed: SeedOption = None,
    interval: IntervalOption = None,
    size: SizeOption = None,
    colors: Annotated[
        list[str] | None, _text_option("A group's colour, such as ppo=tab:blue. May be repeated.", "NAME=COLOUR")
    ] = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Draw learning curves, return distributions, intervals, performance profiles or state-visitation maps.

    Example: `rollbook plot lab --by tags.algorithm --unit sweep -o curve.pdf`

    Beside other people's logs: `rollbook plot lab "logs/{method}/{seed}/progress.csv" -o curve.pdf`

    States visited: `rollbook plot lab --runs ppo --x "observation[1]" --y "observation[2]" -o states.png`

    Over two settings: `rollbook plot lab --kind grid --x wind_power --y gravity --value success -o grid.png`
    """
    name, flags = _kind_and_flags(locals(), PlotKind, "curve" if y is None else "visitation")
    from ..analysis.plots.figures import checked_output_path
    from ..analysis.plots.kinds import Output, draw_curves, draw_grid, draw_scores, draw_visitation

    if colors and name in ("visitation", "grid"):
        raise Error(
            f"--colors is for the groups of a figure, and --kind {name} has none.{' Use --cmap.' * (name != 'grid')}"
        )
    path, inches = checked_output_path(output, overwrite, name), parse_size(size)
    figure = Output(path=path, size=inches, colors=parse_pairs("--colors", colors), overwrite=overwrite)
    locations = [database, *(logs or [])]
    if name == "curve":
        with open_sources(locations, runs, where, flags) as sources:
            draw_curves(sources, parse_options(flags), x, figure)
    else:
        with open_source(locations, runs, where, flags) as source:
            if name == "visitation":
                draw_visitation(source, path=path, size=inches, overwrite=overwrite, **parse_visitation(flags))
            elif name == "grid":
                draw_grid(source, parse_options(flags), flags["x"], flags["y"], figure)
            else:
                draw_scores(name, source, parse_options(flags), figure)
    print(printable(str(path)))


def _kind_and_flags(arguments: Flags, kinds: Iterable[str], default: str) -> tuple[str, Flags]:
    """The kind that a command's arguments ask for, and the flags that were given, checked against that kind."""
    known = sorted(set().union(*_FLAGS.values()))
    flags = {name: arguments[name] for name in known if arguments.get(name) is not None}
    kind = str(arguments["kind"] or _implied_kind(flags, default))
    for flag in flags:
        if flag not in _FLAGS[kind]:
            accepting = ", ".join(other for other in kinds if flag in _FLAGS[other])
            raise Error(f"--{flag} has no meaning for --kind {kind}. It is for: {accepting}.")
    if "task" not in flags and (kind in ("aggregate", "profile", "paper") or "reference" in flags):
        raise Error(f"--kind {kind} needs --task: the column that names each score's task, such as env.")
    if lacking := [f"--{flag}" for flag in _REQUIRED.get(kind, ()) if flag not in flags]:
        raise Error(f"--kind {kind} needs {' and '.join(lacking)}.")
    measured = {flags[name].lower() for name in ("value", "x") if name in flags}
    for flag, affected in _AFFECTED_MEASURES.items():
        if flag in flags and kind != "diagnostics" and measured.isdisjoint(affected):
            warn(f"--{flag} changes only {', '.join(affected)}. Name one with --value, or leave it out.")
    return kind, flags


def _implied_kind(flags: Flags, default: str) -> str:
    """The kind to use when --kind is not given."""
    if "thresholds" in flags:
        return "profile"
    if "detect" in flags or "until" in flags:
        return "needed" if "detect" in flags else "predictors"
    if default == "curve" and ("x" in flags or "bins" in flags):
        return default
    if "task" in flags:
        return "improvement" if "baseline" in flags else "aggregate"
    return "paired" if "baseline" in flags else default


COMMANDS = (stats, plot)
