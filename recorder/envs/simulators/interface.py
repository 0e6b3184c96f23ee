"""What the recorder needs of an array simulator, whatever its own conventions."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from ....schema.errors import Error, warn
from ....schema.trees import Array, Tree, is_jax_array, is_tensor, map_arrays
from ....schema.values import to_numpy
from ....schema.write.episodes import Autoreset
from ....schema.write.flatten import snapshot
from ...policies.device_transfer import as_kind_of
from ..layers import env_name, render_mode_problem, unwrap
from ..spaces import as_gymnasium_space
from .arrays import has_rows, shares_memory
from .infos import one_row_each

_NOTHING = contextlib.nullcontext()
FIVE_VALUES = "observation, reward, terminated, truncated, info"
POOL_METHODS = ("send", "recv", "async_reset", "xla")  # Of a pool that returns whichever rows finish first.


def autoreset_named(mode: object) -> Autoreset | None:
    """The mode that a name, or one of Gymnasium's `AutoresetMode`s or their values, stands for."""
    names: tuple[Autoreset, ...] = "same_step", "next_step", "disabled"
    return next((name for name in names if mode in (name, (member := AutoresetMode[name.upper()]), member.value)), None)


class Reset(NamedTuple):
    """What a reset returned. Values have all N rows, though only those in `rows` may be read."""

    observation: Tree
    info: Tree
    rows: np.ndarray | None = None  # bool [N]: the sub-environments that were reset. None for all.
    seeds: Sequence[int | None] | None = None  # Only where a plain environment with that seed repeats the episode.


class Step(NamedTuple):
    """What a step returned, in Gymnasium's terms. Arrays may be the simulator's own, which it will overwrite.

    With several agents, `observation`, `reward` and `info` are dicts by agent. The last three fields are read only
    under same-step autoreset, and only in the rows that ended, where `observation` begins the next episode.
    """

    observation: Tree
    reward: Tree
    terminated: Any  # bool [N], as `arrays.flags` gives.
    truncated: Any
    info: Tree
    final_observation: Tree = None  # None if it is lost.
    has_final: Any = None  # bool [N]: the rows in which `final_observation` can be trusted. None for all.
    final_info: Tree = None  # If given, this is the step's info in the rows that ended, and `info` is the reset's.


class Simulator(abc.ABC):
    """Translates one library's conventions.

    `reset` and `step` drive the simulator for `record`. `wrap` leaves the calls to the user, and only has their results
    read, by `call_reset` and `read_step`.
    """

    # Sub-environments are ordinary environments, stepped one by one. Each takes a seed, and can be reset alone.
    has_plain_sub_envs: ClassVar[bool] = False
    can_reset_rows = False  # Only where its source is known to leave the other rows alone.
    takes_seed: ClassVar[bool] = True
    # Methods other than `reset` and `step` that move the simulator. A wrapper refuses them, as it would miss a step.
    unrecorded_methods: ClassVar[tuple[str, ...]] = ()
    final_observation_cure = "have the simulator put a copy in info['final_obs']"  # If its autoreset overwrites that.
    known_autoreset: Autoreset | None = None  # The library's source fixes it. `autoreset=` may not contradict it.
    declared_autoreset: Autoreset | None = None  # The environment claims it. `autoreset=` overrides it.

    autoreset: Autoreset  # Set by `recognise.open_simulator`.

    def __init__(self, env: Any) -> None:
        self.env = env
        self.num_envs = self.count_sub_envs()
        self.warn: Callable[[str], None] = warn
        # Called with a row of `plain_envs` whose episode has just ended, before a same-step autoreset.
        self.on_last_step: Callable[[int], None] = lambda row: None
        self._warned: set[str] = set()

    @staticmethod
    @abc.abstractmethod
    def recognises(env: Any) -> bool: ...

    def count_sub_envs(self) -> int:
        return int((self.env if hasattr(self.env, "num_envs") else unwrap(self.env)).num_envs)

    def spaces(self) -> dict[str, tuple[Any, Any]]:
        """One sub-environment's observation and action space, either of which may be None, by agent. "" is the only."""
        source = self.env if hasattr(self.env, "single_action_space") else unwrap(self.env)
        observed, acted = (getattr(source, f"single_{name}_space", None) for name in ("observation", "action"))
        return {"": (as_gymnasium_space(observed), as_gymnasium_space(acted))}

    def name(self) -> str | None:
        """The name to store, if it is not where Gymnasium keeps it."""
        return None

    def step_seconds(self) -> float | None:
        """The simulated time that a step takes."""
        return None

    def settle(self) -> None:
        """Set the attributes that depend on the configuration. Refuse one whose episodes cannot be told apart."""
        return

    def may_reset_twice(self) -> bool:
        """Whether an ended sub-environment is autoreset even after an explicit reset."""
        return False

    def check_can_render(self) -> None:
        if problem := render_mode_problem(self.env):
            raise self.error(problem)

    def reset(self, seeds: Sequence[int]) -> Reset:
        """Reset every sub-environment. A simulator that takes one seed uses the first."""
        return self.call_reset(seed=small_seed(seeds[0]))[1]

    def reset_rows(self, seeds: Sequence[int], rows: np.ndarray) -> Reset:
        """Reset some sub-environments, if `can_reset_rows`. The observation is current in all rows."""
        raise NotImplementedError

    def step(self, actions: Tree) -> Step:
        with self.keeping_finals():
            return self.read_step(self.env.step(actions))

    def keeping_finals(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds each step, to keep what a reset within it would overwrite."""
        envs = self.plain_envs() if self.autoreset == "same_step" else ()
        return _copying_last_steps(envs, self.on_last_step) if envs else _NOTHING

    def plain_envs(self) -> Sequence[Any]:
        """The sub-environments, if they are ordinary ones in this process."""
        return ()

    def mujoco_model(self) -> Any:
        """The `MjModel` that all rows run, if there is one."""
        return None

    def mujoco_state(self) -> Mapping[str, Array] | None:
        """With a model: each row's `qpos`, and any other arrays of MuJoCo's data or model that decide its picture."""
        raise NotImplementedError

    def clocks(self) -> Array | None:
        """The steps that the simulator counts for each episode so far, where a time limit may not start from 0."""
        return None

    def call_reset(self, *args: Any, **kwargs: Any) -> tuple[Any, Reset]:
        """Call `env.reset` with the user's arguments, if `wrap` takes it. Returns its result, as it is and read."""
        raise NotImplementedError

    @abc.abstractmethod
    def read_step(self, result: Any) -> Step: ...

    def read_actions(self, actions: Any) -> Tree:
        """The actions that `env.step` is given, as a batch to store."""
        return actions

    def read_observations(self, observation: Tree) -> Tree:
        """`Step.observation` as a batch to store."""
        return observation

    def render(self, count: int) -> Any:
        """The frames of the first `count` sub-environments, or of all."""
        return self.env.render()

    def frames(self, count: int) -> list[np.ndarray]:
        """The frames of the first `count` sub-environments."""
        rendered = self.render(count)
        has_each = hasattr(rendered, "__len__") and len(rendered) in (count, self.num_envs)
        frames = [to_numpy(frame) for frame in rendered[:count]] if has_each else []
        if not frames or any(frame.ndim not in (2, 3) for frame in frames):
            raise self.error("cannot give frames: render() returned no image for each sub-environment.")
        return frames

    def actions_to_send(self, actions: Tree, example: Any) -> Tree:
        """A policy's actions in the kind of array, and on the device, of `example`, which is an observation's."""
        if type(actions) is np.ndarray and not (is_tensor(example) or is_jax_array(example)):
            return actions
        actions = as_kind_of(actions, example)
        if is_tensor(example) and example.dtype.itemsize < 8:  # torch does not mix NumPy's float64 with float32.
            return map_arrays(lambda part: part.float() if str(part.dtype) == "torch.float64" else part, actions)
        return actions

    def rows_of_info(self, info: Tree) -> Tree:
        """An info with one row for each sub-environment in every entry."""
        return {} if type(info) is dict and not info else one_row_each(info, self.num_envs, self._warn_left_out)

    def whole_final_observation(self, final: Tree, observation: Tree) -> Tree:
        """A batch of final observations, or None if it lacks rows or is the buffer that the reset wrote into."""
        return final if has_rows(final, self.num_envs) and not shares_memory(final, observation) else None

    def values_of(self, result: Any, method: str, names: str) -> Sequence[Any]:
        """What a method returned, after checking that it is as many values as `names` lists."""
        if not isinstance(result, tuple | list) or len(result) != names.count(",") + 1:
            raise self.error(
                f"follows no convention that rollbook knows: {method} must return ({names}). "
                "Step it yourself, and store the steps with db.writer and add_rollout."
            )
        return result

    def error(self, problem: str) -> Error:
        return Error(f"{self.name() or env_name(self.env)} {problem}")

    def asynchronous_error(self) -> Error:
        return self.error(
            "is asynchronous, so its rows are other sub-environments on each step. Make it without batch_size."
        )

    def warn_once(self, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            self.warn(f"{self.name() or env_name(self.env)} {problem}")

    def warn_of_lost_final_observation(self) -> None:
        self.warn_once(
            "resets within the step that ends an episode, and overwrites its final observation. That row of "
            f"'observation' is stored as absent, and every step is kept. To keep it, {self.final_observation_cure}."
        )

    def _warn_left_out(self, path: str) -> None:
        self.warn_once(
            f"gives {path}, which is not one row for each of its {self.num_envs} sub-environments, so it is left out. "
            "To store it once for the run, pass it in constants=."
        )


@contextlib.contextmanager
def _copying_last_steps(envs: Sequence[Any], on_last_step: Callable[[int], None]) -> Iterator[None]:
    """In this block, plain environments return a copy of a step that ends an episode. They may reuse their arrays."""

    def copying(row: int, step: Callable[[Any], Any], action: Any) -> Any:
        if any((result := step(action))[-3:-1]):
            on_last_step(row)
            return snapshot(result)
        return result

    own_steps = [vars(env).get("step") for env in envs]
    try:
        for row, env in enumerate(envs):
            vars(env)["step"] = functools.partial(copying, row, env.step)
        yield
    finally:
        for env, own in zip(envs, own_steps, strict=True):
            vars(env).pop("step", None)
            vars(env).update({} if own is None else {"step": own})


def small_seed(seed: int) -> int:
    """A seed that fits the signed 32-bit integer which most simulators take."""
    return seed % 2**31


def by_agent(agents: Sequence[str], value: Tree) -> Mapping[str, Tree]:
    """A value of a `Step` as a dict by agent, even if there is only one."""
    return {"": value} if agents[0] == "" else value
