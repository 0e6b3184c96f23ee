"""`Database.branch`: replays a stored episode to a step, and lets a policy play on from there."""

import functools
import itertools
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..schema.arguments import whole_number
from ..schema.description import describe_run
from ..schema.episode import Episode, whole_episode
from ..schema.errors import Error, listing, warn
from ..schema.maintenance.annotations import annotate_run
from ..schema.records import EnvDescription, Parent, RunDescription
from ..schema.reset_options import stored_options_of
from ..schema.run import Run
from ..schema.runtime.signals import sigterm_as_interrupt
from ..schema.storage.catalog import Catalog
from ..schema.storage.snapshot import Snapshot
from ..schema.values import equals_stored
from ..schema.write.new_run import check_new_name, create_run
from .branch_job import BranchWork
from .envs import environments
from .envs.describe import describe_env, env_modules, kwargs_to_remake, setting_of
from .envs.scenes import check_has_scene
from .envs.training_env import mask_wrappers, warn_if_trained_otherwise
from .options import check_scene, episodes_with_frames
from .policies.dispatch import check_policy
from .policies.identity import describe_policy
from .policies.interface import Policy
from .replay import (
    Diverged,
    ReplayEnv,
    check_seed_is_known,
    cure_for_divergence,
    custom_wrappers,
    stored_env,
)
from .seeding import first_seed, global_generators_restored
from .task import open_writer
from .workers.runner import run_jobs
from .workers.worker import Job


def branch(
    catalog: Catalog,
    parent: Episode,
    step: int | Iterable[int],
    policy: Policy,
    *,
    action: Any,
    env: Any,
    episodes: int,
    seed: int | None,
    name: str | None,
    tags: Mapping[str, Any] | None,
    frames: bool | int,
    scene: bool | None,
    progress: bool | None,
    checkpoint: str | os.PathLike[str] | None,
    num_envs: int,
    workers: int,
) -> RunDescription:
    """Record a branch, as `Database.branch` describes, and return its description."""
    steps = check_branch_point(parent, step)
    num_envs, workers = whole_number("num_envs", num_envs, 1), whole_number("workers", workers, 1)
    episodes, with_frames = whole_number("episodes", episodes, 1), episodes_with_frames(frames)
    seed = first_seed(seed, count := episodes * len(steps))
    describe_run(name=name, tags=tags)  # It checks these two.
    check_new_name(catalog.folder, name)
    check_policy(policy)
    before = parent._snapshot.description
    origin: Parent = {"run_id": before["id"], "episode": parent.index, "step": steps[0]}
    if isinstance(step, Iterable):
        origin.update({"step": None, "steps": steps, "repeats": episodes})
    if num_envs > 1 and env is not None and environments.is_instance(env):
        raise Error("num_envs needs an id or a function that makes an environment, not a single instance.")
    source = stored_env(before, env, mask_wrappers(policy))
    if env is None and before["env_spec"] is None and all(one["name"] != "TimeLimit" for one in before["wrappers"]):
        # A vector's or a writer's run lists no `TimeLimit`, though its environment has one.
        source.kwargs["max_episode_steps"] = before["env_kwargs"].get("max_episode_steps")
    with global_generators_restored(), sigterm_as_interrupt(), ReplayEnv(source, with_frames > 0) as replay_env:
        check_policy(policy, setting_of([made := replay_env.get()], num_envs))
        warn_if_trained_otherwise(policy, made)
        if check_scene(scene):
            check_has_scene(made)
        env_description = describe_env(made, None)
        if env is None:
            env_description["env_kwargs"] = before["env_kwargs"]
        run = describe_run(
            name=name,
            tags=tags,
            gamma=before["gamma"],
            labels=before["labels"],
            max_steps=before["max_steps"],
            seed=seed,
            planned_episodes=count,
            modules=env_modules(made),
            parent=origin,
            **env_description,
        )
        run.update(describe_policy(policy, checkpoint))  # type: ignore[typeddict-item]
        if (options := stored_options_of(before, parent.index)) is not None:
            run["reset_options"] = options
        create_run(catalog.folder, run, None)
        work = BranchWork(parent, source, policy, action, num_envs, with_frames, scene)
        play = functools.partial(work.run, [replay_env] if workers == 1 else [])
        job = Job(run["id"], range(count), functools.partial(open_writer, catalog, run), play, num_envs)
        try:
            run_jobs([job], run["name"], progress, workers)
        except BaseException as error:
            stored = catalog.get(run["id"])
            if len(stored.numbers) and not isinstance(error, Diverged):
                _annotate(catalog, stored)
                error.add_note(f"The run {run['name']!r} keeps its {len(stored.numbers):,} finished episodes.")
                raise
            catalog.folder.remove(stored.id, *(file.key.name for file in stored.files if file.kind != "run"))
            catalog.folder.discard_run(stored.id)
            if not isinstance(error, Diverged):
                raise
            raise Error(
                f"the replay of {parent._title()} diverged, so no branch was stored: {error} "
                f"{cure_for_divergence(before)}"
            ) from None
    _annotate(catalog, catalog.get(run["id"]))
    _warn_of_another_env(before, env_description)
    _warn_if_all_alike(Run(catalog, run["id"]), episodes)
    return run


def check_branch_point(parent: object, step: object) -> list[int]:
    """Refuse what cannot be branched from, and return the steps."""
    check_seed_is_known(parent := whole_episode(parent, "branch"))
    steps = []
    for own in step if isinstance(step, Iterable) else [step]:
        steps.append(whole_number("step", own, 0))
        if steps[-1] >= len(parent):
            raise Error(f"step {own} is past the end of {parent._title()}: its steps are 0 to {len(parent) - 1}.")
    if not 0 < len(steps) == len(set(steps)):
        raise Error(f"step must list at least one step, and none twice, not {steps!r:.80}.")
    return steps


def _annotate(catalog: Catalog, run: Snapshot) -> None:
    if "steps" in (parent := run.description["parent"]):
        steps = np.array(parent["steps"])[run.numbers // parent["repeats"]]
        annotate_run(catalog, run.id, run.numbers, branch_step=steps)


def _warn_of_another_env(before: RunDescription, now: EnvDescription) -> None:
    """A wrapper or an argument may act only after the steps that were checked."""
    differences = []
    if missing := [name for name in custom_wrappers(before) if name not in custom_wrappers(now)]:
        differences.append(f"lacks the wrappers {listing(missing)}")
    old, new = kwargs_to_remake(before), kwargs_to_remake(now)
    if before["env_spec"] is None:
        del old["max_episode_steps"]
    if changed := [key for key in old if key in new and old[key] != new[key]]:
        differences.append(f"has another {listing(changed)}")
    if differences:
        warn(
            f"the branch's environment {' and '.join(differences)}, unlike that of {before['name']!r}. The replayed "
            "steps agree, but later ones may not be comparable. Pass env as it was recorded."
        )


def _warn_if_all_alike(run: Run, repeats: int) -> None:
    def same_actions(first: Episode, second: Episode) -> bool:
        return first.agents == second.agents and all(
            equals_stored(tuple(first.agent(agent)._rows("action")), tuple(second.agent(agent)._rows("action")))
            for agent in first.agents
        )

    pairs = (pair for pair in itertools.pairwise(run) if pair[1].index % repeats)
    if repeats > 1 and all(itertools.starmap(same_actions, pairs)):
        warn(
            f"the {repeats:,} episodes of {run.name!r} from a step are all the same. seed changes only the policy's "
            "random numbers, so a deterministic policy repeats itself. Use one episode, or a policy that samples."
        )
