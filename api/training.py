"""Recording from inside a training loop."""

from typing import TYPE_CHECKING, Any

from .database import Database, check_sweep_options
from .schema.errors import Error, naming_extras
from .schema.records import RunDescription

if TYPE_CHECKING:
    from stable_baselines3.common.callbacks import BaseCallback

    from .recorder.policies.interface import Policy

_LOAD_OPTIONS = ("deterministic", "device", "saliency")


def sb3_callback(db: Database, env: Any, *, name: str, every: int, **record_options: Any) -> "BaseCallback":
    """A callback for `model.learn` that records the run `NAME/STEP` of the sweep `name`, every so many steps.

    It records a copy of the model and of its VecNormalize statistics, on the same seeds each time, and leaves
    training as it would be without it.

    Args:
        env: As in `Database.record`. It must not be the environment that the model trains in.
        every: The number of training steps, over all the training environments, between two runs.
        record_options: Those of `Database.record`, and `deterministic`, `device` and `saliency` of `load_sb3`.
    """
    with naming_extras("sb3_callback"):
        from .recorder.policies.sb3.callback import RecordingCallback
    from .recorder.envs import environments
    from .recorder.envs.describe import setting_of
    from .recorder.policies.dispatch import check_policy
    from .recorder.policies.identity import describe_policy, policy_change
    from .schema.arguments import whole_number
    from .schema.description import check_name

    if not isinstance(db, Database):
        raise Error(f"sb3_callback records into a database, as rollbook.open gives, not into {db!r:.80}.")
    load_options = {key: record_options.pop(key) for key in _LOAD_OPTIONS if key in record_options}
    # Checked now, and not an hour into training.
    options = check_sweep_options("sb3_callback", check_name(name), record_options)
    db._folder.check_writable()
    if options.part is not None:
        raise Error("sb3_callback records each run whole. Leave part out.")
    earlier = _points_of(db, name)
    if not options.has_seeds:  # A training that is continued keeps the seeds of its earlier points.
        options.use_seeds_of(earlier[0] if earlier else None)
    record_options |= {"seed": options.seed, "seeds": options.seeds}
    record_options.setdefault("progress", False)

    def check(policy: "Policy", step: int) -> None:
        last = max((run["checkpoint_step"] or 0 for run in _points_of(db, name)), default=0)
        if last > step and not options.resume:
            raise Error(
                f"the sweep {name!r} has runs up to step {last:,}, and this training starts at {step:,}. Choose "
                "another name, or delete the later runs. resume=True keeps them as points of this training."
            )
        with environments.opened(env, options.env_kwargs, 1, options.with_frames > 0) as [made]:
            check_policy(policy, setting_of([made], options.num_envs))

    def record(policy: "Policy", step: int) -> None:
        if options.resume:  # An earlier attempt may have passed this step, with other weights.
            now = describe_policy(policy)
            if any(
                (run["checkpoint_step"], run["policy"]) == (step, now["policy"]) and policy_change(run, now)
                for run in _points_of(db, name)
            ):
                return
        db.record(env, policy, sweep=name, checkpoint_step=step, **record_options)

    return RecordingCallback(record, check, env, whole_number("every", every, 1), **load_options)


def _points_of(db: Database, sweep: str) -> list[RunDescription]:
    runs = db._catalog.all() if db._folder.exists() else []
    return [run.description for run in runs if run.description["sweep"] == sweep]
