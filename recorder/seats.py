"""An episode that is being played, and each agent's seat in it: what the agent sees now, and where its steps go."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ..schema.errors import Error
from ..schema.raggedness import Raggedness
from ..schema.trees import Tree
from ..schema.values import as_reward
from ..schema.write.checks import FrameSize
from ..schema.write.flatten import snapshot
from ..schema.write.log import Ending, Log, OpenEpisode, fields_of
from .seeding import policy_generator

if TYPE_CHECKING:
    from gymnasium import Space

Outputs = Mapping[str, Tree]
Reward = float | np.ndarray
NO_OUTPUTS: Outputs = {}


@dataclass(eq=False)
class AgentSpec:
    """What stays the same for an agent from one episode to the next.

    Attributes:
        key: The environment's own id for the agent.
        agent: The name that it is stored under: "" in a single-agent environment.
        check_action: Returns the action to send and store, or raises if it does not fit the space.
        raggedness: Which parts of an observation, and of an action, vary in size.
        choices: The values of a Discrete action space.
    """

    key: Hashable
    observation_space: "Space[Any] | None"
    action_space: "Space[Any] | None"
    check_action: Callable[[Tree], Tree]
    raggedness: tuple[Raggedness, Raggedness]
    choices: range | None

    def __post_init__(self) -> None:
        self.agent = agent = str(self.key)
        result = ("observation", "info", "t", "reward") if agent else ("observation", "info", "reward")
        self.first_fields = fields_of(agent, "observation", "reset_info")
        self.decision_fields = fields_of(agent, "action", "outputs")
        self.step_fields, self.result_fields = fields_of(agent, "action", "outputs", *result), fields_of(agent, *result)


def find_action_mask(observation: Tree, info: Tree) -> Tree:
    """The mask of legal actions in an observation or, failing that, in its info. None if there is none."""
    mask = observation.get("action_mask") if type(observation) is dict or _is_mapping(observation) else None
    return info.get("action_mask") if mask is None and isinstance(info, dict) else mask


def _is_mapping(value: object) -> bool:
    return type(value) is not np.ndarray and type(value) is not int and isinstance(value, Mapping)


class Play(OpenEpisode):
    """One episode. `length` counts the environment's steps, and `acting` has the seats that the next step needs.

    `policy_seed` keys the policy's random numbers.
    """

    __slots__ = ("acting", "frames", "held", "log", "policy_seed", "reset_options")

    seat_type: ClassVar["type[LoggedSeat]"]

    def __init__(
        self, log: Log, number: int, seed: int | None, policy_seed: int = 0, with_frames: bool = False
    ) -> None:
        OpenEpisode.__init__(self, number, seed)
        self.log = log
        self.policy_seed = policy_seed
        self.reset_options: dict[Any, Any] | None = None
        self.frames = FrameSize() if with_frames else None
        self.acting: Sequence[Seat] = ()
        # The last reward of each agent that is done. It is logged when the episode ends, since more may be added.
        self.held: dict[str, Reward] = {}

    def seat(self, spec: AgentSpec) -> "LoggedSeat":
        if spec.agent not in self.log.raggedness:
            self.log.raggedness[spec.agent] = spec.raggedness
        return self.seat_type(spec, self)

    def add_frame(self, image: np.ndarray) -> None:
        assert self.frames is not None
        self.log.add(self, fields_of("", "frame"), self.frames.checked(image))

    def end(self, interrupted: bool = False) -> None:
        while self.held:
            agent, reward = self.held.popitem()
            self.log.add(self, fields_of(agent, "reward"), reward)
        self.acting = ()
        self.log.end(self, interrupted)


class Seat:
    """One agent in one episode, as a policy sees it. `decide` keeps a copy of the decision for the environment."""

    __slots__ = (
        *("spec", "play", "observation", "info", "action_mask", "stored_mask", "action", "outputs"),
        *("memory", "_rng", "stream_key", "draw_calls", "ahead", "ahead_from"),
    )
    is_idle = False

    def __init__(self, spec: AgentSpec, play: Play) -> None:
        self.spec, self.play = spec, play
        self.memory: dict[Any, Any] = {}
        self.action: Tree = None
        self._rng: np.random.Generator | None = None
        self.stream_key: int | None = None
        self.draw_calls = -1, 0  # The latest step on which the stream was asked, and how often before on that step.
        # The random policy's draws, or a chunked one's actions, for steps to come. Of the draws, the first step.
        self.ahead: Any = ()
        self.ahead_from = 0

    @property
    def rng(self) -> np.random.Generator:
        if self._rng is None:
            self._rng = policy_generator(self.play.policy_seed, self.spec.agent)
        return self._rng

    def show(self, observation: Tree, info: Tree) -> None:
        """Set what the policy will be given next. The mask is stored with the action, so a copy of it is kept."""
        self.observation, self.info = observation, info
        if type(observation) is np.ndarray and not info:
            self.action_mask = self.stored_mask = None
        else:
            self.action_mask = mask = find_action_mask(observation, info)
            self.stored_mask = None if mask is None else snapshot(mask)

    def decide(self, action: Tree, outputs: Outputs = NO_OUTPUTS) -> None:
        """Take the policy's decision, before the environment or the policy can change it."""
        if type(action) is not int or self.spec.choices is None:
            try:
                action = snapshot(self.spec.check_action(action))
            except Error as error:
                raise self.error_at_step(error) from None
        self.take(action, snapshot(outputs) if outputs else outputs)

    def take(self, action: Tree, outputs: Outputs = NO_OUTPUTS) -> None:
        """As `decide`, for an action that needs no check, and outputs that need no copy."""
        self.action, self.outputs = action, self._with_mask(outputs)

    def _with_mask(self, outputs: Outputs) -> Outputs:
        if self.stored_mask is None or outputs.get("action_mask") is not None:
            return outputs
        return {**outputs, "action_mask": self.stored_mask}

    def error_at_step(self, problem: Error | str) -> Error:
        """The error, with the episode, step and agent in front of its message."""
        agent = f", agent {self.spec.agent!r}" if self.spec.agent else ""
        kind = type(problem) if isinstance(problem, Error) else Error
        return kind(f"episode {self.play.number}, step {self.play.length}{agent}: {problem}")


class IdleSeat(Seat):
    """Fills a row that has no episode, for a policy that needs every row. What it decides there is dropped."""

    __slots__ = ()
    is_idle = True

    def __init__(self, example: Seat) -> None:
        super().__init__(example.spec, Play(example.play.log, -1, None))
        self.play.length, self.play.acting = 1, [self]
        self.show(*snapshot((example.observation, example.info)))

    def decide(self, action: Tree, outputs: Outputs = NO_OUTPUTS) -> None:
        pass

    take = decide


class LoggedSeat(Seat):
    """A seat whose steps go to the log: `begin`, and then `decide` and `advance` for each step.

    With a named agent, its adapter sets `t` to the environment's step whenever the agent acts.
    A step is appended whole, once its result is in. Only a batch of decisions is logged ahead of its results.
    """

    __slots__ = ("_decision", "_early_reward", "t")
    t: int

    def begin(self, observation: Tree, info: Tree) -> None:
        self._decision: tuple[Tree, Outputs] | None = None
        self._early_reward: Reward = 0.0
        try:
            self.play.log.adders[self.spec.first_fields](self.play, observation, info)
        except Error as error:
            raise self.error_at_step(error) from None
        self.show(observation, info)

    def take(self, action: Tree, outputs: Outputs = NO_OUTPUTS) -> None:
        self.action = action
        self._decision = (  # The environment may change the action in place.
            action if type(action) is int else snapshot(action),
            outputs if self.stored_mask is None else self._with_mask(outputs),
        )

    def advance(self, observation: Tree, reward: Any, info: Tree, is_last: bool = False) -> None:
        """Store the result of the agent's action. `is_last` says that a named agent is done."""
        play, spec, decision = self.play, self.spec, self._decision
        self._decision = None
        try:
            if type(reward) is not float:
                reward = as_reward(reward)
            if spec.agent:
                self._add_named((*(decision or ()), observation, info, self.t), reward, is_last)
            elif decision is None:
                play.log.adders[spec.result_fields](play, observation, info, reward)
            else:
                play.log.adders[spec.step_fields](play, decision[0], decision[1], observation, info, reward)
        except Error as error:
            raise self.error_at_step(error) from None
        self.show(observation, info)

    def _add_named(self, values: tuple[Tree, ...], reward: Reward, is_last: bool) -> None:
        play, spec = self.play, self.spec
        fields = spec.result_fields if len(values) < len(spec.result_fields.fields) else spec.step_fields
        if type(self._early_reward) is not float or self._early_reward:
            reward, self._early_reward = _sum_rewards(self._early_reward, reward), 0.0
        if is_last:
            play.held[spec.agent] = reward
            play.log.add(play, fields_of(spec.agent, *(field.name for field in fields.fields[:-1])), *values)
        else:
            play.log.adders[fields](play, *values, reward)

    def add_reward(self, reward: Any) -> None:
        """Add a reward that follows no action of this agent's: to its last step if it is done, or else to its first."""
        play, agent = self.play, self.spec.agent
        if not np.any(reward := as_reward(reward)):
            return
        if agent in play.held:
            play.held[agent] = _sum_rewards(play.held[agent], reward)
        else:
            self._early_reward = _sum_rewards(self._early_reward, reward)
            if play.endings is not None:
                self.set_done(*play.endings.get(agent, Ending())[:2])

    def set_done(self, terminated: bool, truncated: bool) -> None:
        """Store how the episode ended for a named agent."""
        assert self.play.endings is not None
        early = self._early_reward
        early = early if type(early) is float else float(np.sum(early, dtype=float))
        self.play.endings[self.spec.agent] = Ending(terminated, truncated, early)


Play.seat_type = LoggedSeat


def _sum_rewards(first: Reward, second: Reward) -> Reward:
    """Their shapes may differ only if the one with fewer axes is zero."""
    if np.shape(first) != np.shape(second) and np.any(first if np.ndim(first) < np.ndim(second) else second):
        shapes = f"{np.shape(first)} and {np.shape(second)}"
        raise Error(f"rewards of the shapes {shapes} fall on one row. Give all one shape.")
    return first + second
