"""The commands that run a policy or an environment: record, sweep, grid, derive and render."""

import math
import os
import re
from typing import Annotated

import typer

from ..schema.errors import Error, warn
from ..schema.runtime.terminal import printable
from .options import DatabaseArgument, ProgressOption, expand_wildcards, open_database, parse_pairs, parse_value
from .policies import (
    FUNCTION_HELP,
    POLICY_HELP,
    CheckpointOption,
    EnvArgument,
    EnvOption,
    PolicyFactory,
    Sb3Flags,
    env_source,
)
from .printing import counted, reporting_interrupts, run_summary
from .record_flags import RecordFlags, WorkersOption
from .selection import Selection


def record(
    database: DatabaseArgument,
    env: EnvArgument,
    policy: Annotated[str, typer.Option(help=POLICY_HELP)] = "random",
    name: Annotated[str | None, typer.Option(help="A name for the run, new to this database.")] = None,
    checkpoint: CheckpointOption = None,
    sweep: Annotated[str | None, typer.Option(help="Make the run a point of this sweep's learning curve.")] = None,
    checkpoint_step: Annotated[int | None, typer.Option(help="The training step of the policy, for --sweep.")] = None,
    *,
    flags: RecordFlags,
    sb3: Sb3Flags,
) -> None:
    """Run a policy in an environment, and store every step as a new run.

    Example: `rollbook record lab CartPole-v1 --policy agent.zip --episodes 20 --seed 0 --name ppo --frames`
    """
    options = flags.arguments()
    options.update(name=name, sweep=sweep, checkpoint_step=checkpoint_step)
    from ..database import check_record_options
    from ..schema.description import check_checkpoint
    from ..schema.write.new_run import check_new_name

    with open_database(database) as db, reporting_interrupts():
        # Check the arguments before loading the policy, which may be slow.
        checked = check_record_options(options)
        check_new_name(db._folder, None if checked.joins else checked.name)
        check_checkpoint(checkpoint)
        source = env_source(env)
        with PolicyFactory(policy, lambda: source, options["env_kwargs"], sb3) as factory:
            print(run_summary(db.record(source, factory.make(checkpoint), checkpoint=checkpoint, **options)))


def sweep(
    database: DatabaseArgument,
    env: EnvArgument,
    name: Annotated[str, typer.Option(help="The runs are named NAME/STEP.")],
    paths: Annotated[list[str] | None, typer.Argument(metavar="CHECKPOINTS", help="As --checkpoints.")] = None,
    checkpoints: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="A pattern such as 'model_{step}.pt', or files.")
    ] = None,
    policy: Annotated[
        str | None, typer.Option(help=f"{FUNCTION_HELP} Leave it out for Stable-Baselines3 zips.")
    ] = None,
    *,
    flags: RecordFlags,
    sb3: Sb3Flags,
) -> None:
    """Record a run for each checkpoint, all on the same seeds. A broken one is named, and the rest go on.

    Example: `rollbook sweep lab CartPole-v1 'logs/model_{step}_steps.zip' --name ppo --episodes 20`

    Other fields become tags, and give each training a sweep of its own: `'logs/{method}/{seed}/model_{step}.zip'`
    """
    options = flags.arguments()
    from ..recorder.checkpoints import find_checkpoints
    from ..schema.path_patterns import fields_in

    given = expand_wildcards([*(checkpoints or ()), *(paths or ())])
    if not given:
        raise Error("sweep needs checkpoints: a pattern such as 'model_{step}.pt', or files.")
    is_pattern = re.search(r"\{step\}|\*", given[0]) or (fields_in(given[0]) and not os.path.exists(given[0]))
    chosen = given[0] if len(given) == 1 and is_pattern else given
    found = find_checkpoints(chosen)
    with open_database(database) as db, reporting_interrupts():
        source = env_source(env)
        with PolicyFactory(policy, lambda: source, options["env_kwargs"], sb3) as factory:
            factory.check_can_sweep([checkpoint.path for checkpoint in found])
            runs = db.sweep(source, lambda path: factory.make(str(path)), chosen, name=name, **options)
        for run in runs:
            print(run_summary(run))
    if len(runs) < len(found):
        raise Error(f"{len(found) - len(runs)} of {len(found)} checkpoints failed. Fix them, and add --resume.")


def grid(
    database: DatabaseArgument,
    env: EnvArgument,
    settings: Annotated[
        list[str], typer.Argument(metavar="KEY=A,B...", help="An argument of the environment, and its values.")
    ],
    name: Annotated[str, typer.Option(help="The runs are named NAME/KEY=VALUE,...")],
    policy: Annotated[str, typer.Option(help=POLICY_HELP)] = "random",
    checkpoint: CheckpointOption = None,
    *,
    flags: RecordFlags,
    sb3: Sb3Flags,
) -> None:
    """Record a run for each combination of the environment's settings, all on the same seeds.

    Example: `rollbook grid lab LunarLander-v3 gravity=-5,-10 enable_wind=false,true --name wind`
    """
    options, values = flags.arguments(), parse_pairs("a setting", settings)
    for key, own in values.items():
        if not isinstance(own, list):
            values[key] = list(map(parse_value, own.split(","))) if isinstance(own, str) else [own]
    with open_database(database) as db, reporting_interrupts():
        source, first = env_source(env), {key: own[0] for key, own in values.items() if own}
        with PolicyFactory(policy, lambda: source, options["env_kwargs"] | first, sb3) as factory:
            runs = db.grid(source, factory.make(checkpoint), values, name=name, checkpoint=checkpoint, **options)
        for run in runs:
            print(run_summary(run))
    if failed := math.prod(map(len, values.values())) - len(runs):
        raise Error(f"{failed:,} of the combinations failed. Fix them, and add --resume.")


def derive(
    database: DatabaseArgument,
    run: Annotated[str, typer.Option(help="The run whose observations the policy is shown.")],
    policy: Annotated[str, typer.Option(help=f"A Stable-Baselines3 zip, or {FUNCTION_HELP}")],
    name: Annotated[str, typer.Option(help="The new columns are derived.NAME.probs and so on.")],
    checkpoint: CheckpointOption = None,
    env: Annotated[
        str | None, typer.Option(help="For a policy function that takes env. By default, the run's.")
    ] = None,
    num_envs: Annotated[int, typer.Option(help="How many episodes make one batch.")] = 1,
    workers: WorkersOption = 1,
    progress: ProgressOption = None,
    *,
    sb3: Sb3Flags,
) -> None:
    """Ask a policy what it would do in a run's stored states, and store its answers beside them.

    Example: `rollbook derive lab --run ppo --policy newer.zip --name newer`
    """
    with open_database(database) as db, reporting_interrupts():
        found = db.run(run)
        with PolicyFactory.for_run(policy, found, env, sb3) as factory:
            made = factory.make(checkpoint)
            if env is not None and not factory.made_env:
                warn(f"--env has no effect, since {policy} takes no env. Leave it out.")
            db.derive(
                found, made, name=name, checkpoint=checkpoint, num_envs=num_envs, workers=workers, progress=progress
            )
        print(printable(f"{found.name}: derived.{name} is stored for {counted(len(found), 'episode')}"))


def render(
    database: DatabaseArgument,
    selection: Selection,
    env: EnvOption = None,
    env_kwargs: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Another argument for the environment, such as camera_name=side."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Also replace the frames that episodes have.")] = False,
    progress: ProgressOption = None,
) -> None:
    """Add frames to episodes that have none, by replaying their stored actions.

    Example: `rollbook render lab --run ppo --order-by total_reward --limit 5`
    """
    with open_database(database) as db, reporting_interrupts():
        chosen = selection.episodes(db)
        had = 0 if overwrite else sum("frame" in one for one in chosen)
        kwargs = parse_pairs("--env-kwargs", env_kwargs)
        db.render(
            chosen, None if env is None else env_source(env), env_kwargs=kwargs, overwrite=overwrite, progress=progress
        )
        print(f"added frames to {counted(len(chosen) - had, 'episode')}" + (f", and {had:,} had them" if had else ""))


COMMANDS = (record, sweep, grid, derive, render)
