"""Checks a request to record, sets everything up, and plays it."""

import contextlib
from collections.abc import Mapping
from typing import Any

from ..schema.description import describe_run, whole_number
from ..schema.folder import Folder
from ..schema.sink import RunSink, check_new_name
from . import environments
from .games import Game, SingleAgentGame
from .loop import Games, play
from .policy import deciding, policy_name
from .progress import recording_progress
from .seeding import first_seed, global_generators_restored


def record(
    folder: Folder,
    env: Any,
    policy: Any,
    *,
    episodes: int,
    seed: int | None,
    frames: bool | int,
    max_steps: int | None,
    env_kwargs: Mapping[str, Any] | None,
    constants: Mapping[str, Any] | None,
    num_envs: int,
    flush_every: float,
    progress: bool | None,
    **facts: Any,
) -> dict[str, Any]:
    """Record a run, as `Database.record` describes, and return its description."""
    episodes = whole_number("episodes", episodes, 1)
    count = min(whole_number("num_envs", num_envs, 1), episodes)
    filmed = frames * episodes if isinstance(frames, bool) else whole_number("frames", frames, 0)
    max_steps = None if max_steps is None else whole_number("max_steps", max_steps, 1)
    seed = first_seed(seed, episodes)
    check_new_name(folder, facts["name"])
    with contextlib.ExitStack() as stack:
        decide = stack.enter_context(deciding(policy))
        stack.enter_context(global_generators_restored())
        envs = stack.enter_context(environments.opened(env, env_kwargs, count, filmed > 0))
        games: list[Game] = [SingleAgentGame(one, max_steps) for one in envs]
        run = describe_run(
            **facts,
            **environments.describe(envs[0], env_kwargs),
            policy=policy_name(policy),
            seed=seed,
            max_steps=max_steps,
            planned_episodes=episodes,
        )
        sink = RunSink(folder, run, constants, flush_every)
        table = Games(games, sink, range(episodes), filmed)
        with recording_progress(progress, sink, table, episodes):
            play(table, decide, sink)
    return run
