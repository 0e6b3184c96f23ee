"""The command that plays on from a step of a stored episode."""

from typing import Annotated

import typer

from ..schema.errors import Error
from ..schema.runtime.terminal import printable
from .options import DatabaseArgument, ProgressOption, open_database, parse_pairs, parse_value
from .policies import POLICY_HELP, CheckpointOption, EnvOption, PolicyFactory, Sb3Flags, env_source
from .printing import cell_text, reporting_interrupts, run_summary
from .record_flags import FirstFramesOption, FramesOption, SceneOption, TagsOption, WorkersOption, parse_frames
from .selection import EpisodeNumberOption, OptionalRunArgument, SameAsRunOption, one_run


def branch(
    database: DatabaseArgument,
    named: OptionalRunArgument = None,
    run: SameAsRunOption = None,
    *,
    episode: EpisodeNumberOption,
    step: Annotated[
        str,
        typer.Option(
            metavar="STEP",
            help="The first step that is not replayed, counted from 0. Or several, as 10,20,30 or START:STOP:EVERY.",
        ),
    ],
    policy: Annotated[str, typer.Option(help=f"The policy that plays on: {POLICY_HELP}")],
    action: Annotated[
        str | None,
        typer.Option(metavar="JSON", help="""Take this action first: 1, '[0.5, -1]', or by agent '{"red": 1}'."""),
    ] = None,
    checkpoint: CheckpointOption = None,
    env: EnvOption = None,
    episodes: Annotated[int, typer.Option(help="How many times to play on from each step.")] = 1,
    seed: Annotated[int | None, typer.Option(help="Seeds only the policy. By default, random.")] = None,
    name: Annotated[str | None, typer.Option(help="A name for the run, new to this database.")] = None,
    tags: TagsOption = None,
    frames: FramesOption = False,
    first_frames: FirstFramesOption = None,
    scene: SceneOption = None,
    num_envs: Annotated[int, typer.Option(help="How many environments step together.")] = 1,
    workers: WorkersOption = 1,
    progress: ProgressOption = None,
    sb3: Sb3Flags,
) -> None:
    """Replay an episode to a step, force an action or swap the policy, and store what follows as a new run.

    Example: `rollbook branch lab new --episode 3 --step 41 --policy old.zip --name rescued`
    """
    from ..recorder.branch import check_branch_point
    from ..schema.description import check_checkpoint

    with open_database(database) as db, reporting_interrupts():
        parent = db.run(one_run("branch", named, run))[episode]
        # Check the arguments before loading the policy, which may be slow.
        check_branch_point(parent, steps := _parse_steps(step, len(parent)))
        check_checkpoint(checkpoint)
        with PolicyFactory.for_run(policy, parent.run, env, sb3) as factory:
            made = db.branch(
                parent,
                steps,
                factory.make(checkpoint),
                action=None if action is None else parse_value(action),
                env=None if env is None else env_source(env),
                episodes=episodes,
                seed=seed,
                name=name,
                tags=parse_pairs("--tags", tags),
                frames=parse_frames(frames, first_frames),
                scene=scene,
                checkpoint=checkpoint,
                num_envs=num_envs,
                workers=workers,
                progress=progress,
            )
        print(run_summary(made))
        print(
            printable(f"Its parent, {parent._title()}: {len(parent):,} steps, return {cell_text(parent.total_reward)}")
        )


def _parse_steps(text: str, length: int) -> int | list[int]:
    try:
        if ":" in text:
            return list(range(length)[slice(*(int(part) if part else None for part in text.split(":")))])
        return list(map(int, text.split(","))) if "," in text else int(text)
    except (TypeError, ValueError):
        raise Error(f"--step takes a step, a list such as 10,20, or a slice such as 0:200:10, not {text!r}.") from None


COMMANDS = (branch,)
