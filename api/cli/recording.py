"""Commands that run a policy."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from ..schema.terminal import printable
from .options import DatabaseArgument, ProgressOption, open_database, settings
from .policies import load_function, make_policy
from .printing import cell_text


def record(
    database: DatabaseArgument,
    env: Annotated[
        str,
        typer.Argument(
            metavar="ENV",
            help="A Gymnasium id, or file.py:function for a function that makes the environment.",
        ),
    ],
    policy: Annotated[
        str,
        typer.Option(
            help="random, or file.py:function or module:function for a function that returns a policy. "
            "It is given env and checkpoint if it has parameters of those names."
        ),
    ] = "random",
    episodes: Annotated[int, typer.Option(help="How many episodes to record.")] = 1,
    seed: Annotated[int | None, typer.Option(help="Episode i is reset with seed + i. By default, drawn.")] = None,
    name: Annotated[str | None, typer.Option(help="A name for the run, new to this database.")] = None,
    tags: Annotated[
        list[str] | None,
        typer.Option("--tags", metavar="KEY=VALUE", help="A fact about the run. May be repeated."),
    ] = None,
    frames: Annotated[bool, typer.Option("--frames", help="Store a rendered frame for every step.")] = False,
    first_frames: Annotated[
        int | None, typer.Option(metavar="N", help="Store frames for the first N episodes only.")
    ] = None,
    max_steps: Annotated[int | None, typer.Option(help="Truncate episodes at this length.")] = None,
    env_kwargs: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="An argument for the environment. May be repeated."),
    ] = None,
    gamma: Annotated[float, typer.Option(help="The discount of discounted_return.")] = 0.99,
    labels: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN=A,B", help="Names for a column's choices: probs=left,right."),
    ] = None,
    checkpoint: Annotated[
        str | None, typer.Option(metavar="FILE", help="The policy's weights. Its path and hash are stored.")
    ] = None,
    num_envs: Annotated[int, typer.Option(help="How many environments step together.")] = 1,
    flush_every: Annotated[float, typer.Option(help="The most seconds before an episode is on disk.")] = 30.0,
    progress: ProgressOption = None,
) -> None:
    """Run a policy in an environment, and store every step as a new run.

    Example: `rollbook record lab CartPole-v1 --episodes 20 --seed 0 --name baseline --frames`
    """
    from ..recorder import environments
    from ..schema.description import check_checkpoint
    from ..schema.sink import check_new_name

    kwargs = settings("--env-kwargs", env_kwargs)
    with open_database(database) as db, contextlib.ExitStack() as stack, _reporting_ctrl_c():
        check_new_name(db._folder, name)  # Before the policy, which may be slow to load.
        check_checkpoint(checkpoint)
        source = load_function("ENV", env) if env.rpartition(":")[0].endswith(".py") else env

        def make_env() -> Any:
            return stack.enter_context(environments.opened(source, kwargs, 1, False))[0]

        run = db.record(
            source,
            make_policy(policy, make_env, checkpoint),
            episodes=episodes,
            seed=seed,
            name=name,
            tags=settings("--tags", tags),
            frames=frames if first_frames is None else first_frames,
            max_steps=max_steps,
            env_kwargs=kwargs,
            gamma=gamma,
            labels={
                column: given if isinstance(given, list) else str(given).split(",")
                for column, given in settings("--labels", labels).items()
            },
            checkpoint=checkpoint,
            num_envs=num_envs,
            flush_every=flush_every,
            progress=progress,
        )
        rows = run._now().finished.rows
        mean = cell_text(float(rows["total_reward"].mean()))
        print(f"{printable(run.name)}: {len(rows):,} episodes, {rows['length'].sum():,} steps, mean return {mean}")


@contextlib.contextmanager
def _reporting_ctrl_c() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as interrupt:
        print("Interrupted.", *map(printable, getattr(interrupt, "__notes__", ())), file=sys.stderr)
        raise typer.Exit(130) from None


COMMANDS = (record,)
