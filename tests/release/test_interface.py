"""Everything that a release offered is still offered. interface.txt lists it, one fact on each line.

Lines are only ever added to that file, never changed or removed. Run as a script, this prints the current lines
that the file lacks, or with --all every current line:

    python tests/release/test_interface.py >> tests/release/interface.txt

A new name, optional argument, command or flag leaves every line true. A new required argument changes a `requires`
line, and a new column changes its table's count. Only public names are used here.
"""

import contextlib
import enum
import inspect
import sys
import tempfile
import tomllib
from pathlib import Path

import gymnasium as gym
import numpy as np
import typer.main
from mpe2 import simple_adversary_v3

import rollbook
import rollbook.cli
from rollbook import analysis

LISTED = Path(__file__).with_name("interface.txt")
PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"
DUNDERS = ("call", "contains", "enter", "eq", "exit", "getitem", "getitems", "hash", "iter", "len")
NOT_MADE_BY_USERS = ("Context", "DataWarning", "Episode", "Error", "Run", "Writer")
TYPED_BY_THE_DATA = ("env_kwargs", "wrappers", "policy_options", "versions")  # Columns of `settings`.
EXTRAS_FOR_TESTS = ("simulators",)
TABLES = ("runs", "episodes", "agent_episodes", "interrupted_episodes", "steps", "outcomes", "settings", "notes")


def arguments(name, function):
    required = []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        line = f"{name}({parameter.name}) is {parameter.kind.description}"
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            line += f", position {position}"
        if parameter.default is not parameter.empty:
            line += f", default {parameter.default!r}"
        elif parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            required.append(parameter.name)
        yield line
    yield f"{name} requires {', '.join(sorted(required)) or 'nothing'}"


def names():
    for module in (rollbook, analysis):
        for name in sorted(module.__all__):
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            yield f"{full} is a {'class' if inspect.isclass(value) else 'function' if callable(value) else 'module'}"
            if callable(value) and name not in NOT_MADE_BY_USERS:
                yield from arguments(full, value)
    for kind in (rollbook.Error, rollbook.DataWarning):
        for base in kind.__mro__[1:-1]:
            if base.__module__ == "builtins":
                yield f"rollbook.{kind.__name__} is a subclass of {base.__name__}"
    yield f"rollbook.__version__ is a {type(rollbook.__version__).__name__}"
    yield f"rollbook.cli.app is a {type(rollbook.cli.app).__name__}"
    yield from arguments("rollbook.cli.main", rollbook.cli.main)


def members(owner, instance, only=None):
    for name in only or [name for name in dir(instance) if not name.startswith("_")]:
        if inspect.ismethod(value := getattr(instance, name)):
            yield f"{owner}.{name} is a method"
            yield from arguments(f"{owner}.{name}", value)
        else:
            yield f"{owner}.{name} is an attribute"
    for name in [] if only else [f"__{name}__" for name in DUNDERS]:
        if any(vars(base).get(name) for base in type(instance).__mro__[:-1]):
            yield f"{owner} supports {name}"
            if name == "__call__":
                yield from arguments(f"{owner}.{name}", instance)


def objects(db, run, context):
    with db.writer("written") as writer:
        policy = rollbook.TorchPolicy(abs, output="action")
        dataset = rollbook.TorchDataset(run, "action")
        panels = [getattr(analysis, kind)("probs") for kind in ("Picture", "Mask", "Heatmap", "Line", "Text")]
        for instance in (db, run, run[0], writer, context, rollbook.Decision(0), policy, dataset, *panels):
            yield from members(type(instance).__name__, instance)
    for kind, env in {
        "plain": gym.make("CartPole-v1"),
        "vector": gym.make_vec("CartPole-v1", 2, "sync"),
        "parallel": simple_adversary_v3.parallel_env(),
        "turn-based": simple_adversary_v3.env(),
    }.items():
        with contextlib.closing(db.wrap(env, name=kind)) as wrapped:
            yield from members(f"wrap({kind})", wrapped, only=("log", "run"))


def command_line(name, command, parent=None):
    yield f"{name} is a command"
    required, position = [], 0
    context = command.make_context(name, [], parent=parent, resilient_parsing=True)
    for parameter in command.get_params(context):
        default = parameter.default.value if isinstance(parameter.default, enum.Enum) else parameter.default
        facts = ["required" if parameter.required else f"default {default!r}"]
        facts += ["multiple"] * (parameter.multiple or parameter.nargs == -1)
        facts += [f"{parameter.nargs} values"] * (parameter.nargs > 1)
        if parameter.param_type_name == "argument":
            spellings = {f"argument {position}": "positional"}
            position += 1
        else:
            spellings = dict.fromkeys(parameter.opts, "a switch" if parameter.is_flag else "a flag with a value")
            spellings |= dict.fromkeys(parameter.secondary_opts, "a switch that turns off")
        described = getattr(parameter, "type_descriptor", None) or parameter.type  # It depends on typer's version.
        for spelling, kind in spellings.items():
            yield f"{name} {spelling} is {', '.join([kind, *facts])}"
            for choice in getattr(described, "choices", None) or ():
                yield f"{name} {spelling} accepts {getattr(choice, 'value', choice)}"
        if parameter.required:
            required.append(next(iter(spellings)))
    yield f"{name} requires {', '.join(sorted(required)) or 'nothing'}"
    for word, inner in sorted(getattr(command, "commands", {}).items()):
        yield from command_line(f"{name} {word}", inner, context)


def columns(table, names, types):
    yield f"{table} has {len(names)} columns"
    for position, (name, kind) in enumerate(zip(names, types, strict=True)):
        yield f"{table} column {position} is {name}" + ("" if name in TYPED_BY_THE_DATA else f" {kind}")


def tables(db, run):
    for name in TABLES:
        relation = db.sql(f"from {name}")
        yield from columns(f"table {name}", relation.columns, relation.types)
    episodes = db.sql("from episodes")
    scores = {"method": np.repeat(["a", "b"], 8), "task": np.tile([0, 1], 8), "score": np.arange(16) / 16}
    suite = {"by": "method", "task": "task", "resamples": 100}
    for name, table in {
        "summary": analysis.summary(episodes, resamples=100),
        "aggregate": analysis.aggregate(scores, "score", **suite),
        "performance_profile": analysis.performance_profile(scores, "score", **suite),
        "probability_of_improvement": analysis.probability_of_improvement(scores, "score", **suite),
        "paired_difference": analysis.paired_difference(episodes, baseline=run.name, resamples=100),
        "diff": analysis.diff(run, run),
        "diagnostics": analysis.diagnostics(run),
        "action_use": analysis.action_use(run),
        "top_clusters": analysis.top_clusters(run[0]["probs"]),
    }.items():
        yield from columns(f"result of {name}", table.schema.names, table.schema.types)


def current_lines(folder):
    contexts = []

    def policy(observation, context):
        contexts.append(context)
        return rollbook.Decision(int(context.rng.integers(2)), probs=[0.5, 0.5], value=1.0)

    def native(observations, context):
        contexts.append(context)
        return np.zeros(len(observations), int)

    lines = [*names(), *command_line("$ rollbook", typer.main.get_command(rollbook.cli.app))]
    with rollbook.open(Path(folder) / "lab") as db:
        run, _ = (db.record("CartPole-v1", policy, episodes=3, seed=0, name=name, tags={"lr": 0.5}) for name in "ab")
        lines += tables(db, run)
        lines += objects(db, run, contexts[0])
        db.record(gym.make_vec("CartPole-v1", 2), rollbook.batched(native, native=True), seed=0)
        lines += members("native context", contexts[-1])
        lines += [f"run.provenance has {key}" for key in sorted(run.provenance)]
    project = tomllib.loads(PYPROJECT.read_text(encoding="utf-8"))["project"]
    extras = [name for name in project["optional-dependencies"] if name not in EXTRAS_FOR_TESTS]
    return lines + [f"rollbook[{name}] is an extra" for name in extras]


def test_every_listed_line_is_still_offered(tmp_path):
    listed, current = LISTED.read_text(encoding="utf-8").splitlines(), set(current_lines(tmp_path))
    missing = "\n".join(line for line in listed if line not in current)
    assert listed
    assert not missing, f"no longer offered:\n{missing}"


if __name__ == "__main__":
    known = [] if "--all" in sys.argv else LISTED.read_text(encoding="utf-8").splitlines()
    with tempfile.TemporaryDirectory() as folder:
        sys.stdout.writelines(f"{line}\n" for line in current_lines(folder) if line not in known)
