"""Checks a policy, and adapts each kind to the one protocol, `Decide`."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from ...schema.errors import Error, listing, suggest
from ..seats import AgentSpec
from .chunked import Chunked
from .interface import BatchedPolicy, Context, JointPolicy, Policy, context_caller, function_of
from .memory import OPT_OUT, Memory, memory_of
from .random_policy import RandomPolicy, holds_only_arrays
from .turns import Decide, Decision, Turn, off_the_gpu


class Needs(NamedTuple):
    """Which turns an agent's policy is to be given."""

    arrays: bool  # An array simulator's own arrays, and not seats.
    all_rows: bool  # A row for every environment on every step.


class Setting(NamedTuple):
    """What a policy is to play in. `specs` is empty for an environment that creates its agents as it runs."""

    specs: Collection[AgentSpec]
    num_envs: int = 1
    layers: Collection[object] = ()  # The environments and their wrappers, whose `reset` is never a policy's.
    is_simulator: bool = False


def check_policy(policy: Policy, setting: Setting | None = None) -> None:
    """Raise if `policy` is not a policy, or does not fit the setting."""
    specs = setting.specs if setting else ()
    is_single_agent = any(not spec.agent for spec in specs)
    if isinstance(policy, Mapping | JointPolicy) and is_single_agent:
        raise Error("a joint policy, or a dict of policies, is for several agents, and this environment has one.")
    if isinstance(policy, Mapping):
        by_agent = {str(agent): agent_policy for agent, agent_policy in policy.items()}
        agents = [spec.agent for spec in specs]
        for agent in by_agent:
            if agents and agent not in agents:
                raise Error(f"there is a policy for {agent!r}, but no such agent. {suggest(agent, agents, 'agents')}")
        if missing := [agent for agent in agents if agent not in by_agent]:
            raise Error(f"there is no policy for {listing(missing)}. Give each agent one, or 'random'.")
        for agent, own in by_agent.items():
            if isinstance(own, Mapping | JointPolicy):
                raise Error(f"the policy for {agent!r} decides for several agents. Give it one of its own.")
            check_policy(own, setting and setting._replace(specs=[spec for spec in specs if spec.agent == agent]))
        memories = [memory for own in by_agent.values() if setting and (memory := _memory_of(own, setting))]
        for memory in memories:
            if sum(other.owner is memory.owner for other in memories) > 1:
                raise _shared_memory_error(memory)
        return
    if isinstance(policy, BatchedPolicy):
        for spec in specs:
            policy._check_spaces(spec.observation_space, spec.action_space)
    elif not _is_random(policy):
        context_caller(policy)  # Raises if it is not callable.
    if setting and (memory := _memory_of(policy, setting)):
        if len(specs) != 1 and not isinstance(policy, JointPolicy):
            raise _shared_memory_error(memory)
        if getattr(policy, "_saliency", None):
            raise Error(
                f"saliency runs the module many times a step, which would disturb the memory that "
                f"{memory.name} clears. Leave saliency out."
            )
        has_fixed_rows = (is_single_agent or setting.is_simulator) and not isinstance(policy, Chunked)
        memory.check(setting.num_envs, has_fixed_rows, isinstance(policy, BatchedPolicy))


def _shared_memory_error(memory: Memory) -> Error:
    return Error(
        f"several agents would share the one memory that {memory.name} clears. Give a dict with an object for each "
        f"agent, or keep the state in context.memory. {OPT_OUT}"
    )


def _is_random(policy: Policy) -> bool:
    return isinstance(policy, str) and policy == "random"


def _memory_of(policy: Policy, setting: Setting) -> Memory | None:
    inner = function_of(policy)
    return memory_of(policy, setting.layers) or (None if inner is policy else _memory_of(inner, setting))


def needs_of(policy: Policy, spec: AgentSpec, setting: Setting) -> Needs:
    if isinstance(policy, Mapping):
        policy = {str(agent): own for agent, own in policy.items()}.get(spec.agent, "random")
    if isinstance(policy, str):
        return Needs(spec.action_space is None or holds_only_arrays(spec.action_space), False)
    memory = _memory_of(policy, setting)
    all_rows = getattr(policy, "_is_native", False) is True or (memory is not None and memory.mask_name is not None)
    return Needs(isinstance(policy, BatchedPolicy) and policy._takes_arrays(), all_rows)


def fixed_rows(policy: Policy, setting: Setting) -> int:
    """How many rows every turn must have, or 0 if the policy takes only those that are playing."""
    return setting.num_envs if any(needs_of(policy, spec, setting).all_rows for spec in setting.specs) else 0


@contextlib.contextmanager
def open_policy(policy: Policy, setting: Setting) -> Iterator[Decide]:
    """Set the policy up for a recording, and yield the function that decides its turns."""
    with contextlib.ExitStack() as exits:
        decide: Decide
        if isinstance(policy, Mapping):
            by_agent = {str(agent): exits.enter_context(open_policy(own, setting)) for agent, own in policy.items()}
            yield functools.partial(_decide_by_agent, by_agent)
            return
        if isinstance(policy, str):
            decide = RandomPolicy().decide
        elif isinstance(policy, BatchedPolicy):
            decide = exits.enter_context(policy._opened())
        elif isinstance(policy, JointPolicy):
            decide = functools.partial(_decide_jointly, policy)
        else:
            decide = _for_each_seat(policy, context_caller(policy))
        memory = _memory_of(policy, setting)  # Only now, since a module may run as a copy on another device.
        yield decide if memory is None else memory.before(decide)


def _for_each_seat(policy: Callable[..., Any], with_context: Callable[[Any, Any], Any] | None) -> Decide:
    def decide(turn: Turn) -> None:
        for seat in turn.seats:
            result = policy(seat.observation) if with_context is None else with_context(seat.observation, Context(seat))
            if isinstance(result, Decision):
                seat.decide(*off_the_gpu(result.action, result.outputs))
            else:
                seat.decide(result)

    return decide


def _decide_by_agent(by_agent: Mapping[str, Decide], turn: Turn) -> None:
    if turn.spec.agent not in by_agent:
        raise turn.seats[0].error_at_step("there is no policy for this agent. Give each agent one, or 'random'.")
    by_agent[turn.spec.agent](turn)


def _decide_jointly(policy: JointPolicy, turn: Turn) -> None:
    """Decide for all of an episode's agents on the turn of its first."""
    for seats in [seat.play.acting for seat in turn.seats if seat is seat.play.acting[0]]:
        observations = {seat.spec.key: seat.observation for seat in seats}
        results = policy(observations, {seat.spec.key: Context(seat) for seat in seats})
        for seat in seats:
            if not isinstance(results, Mapping) or seat.spec.key not in results:
                wanted = "a joint policy returns a dict with a decision for each agent"
                raise seat.error_at_step(f"{wanted}, not {results!r:.80}.")
            result = results[seat.spec.key]
            seat.decide(*off_the_gpu(result.action, result.outputs) if isinstance(result, Decision) else (result,))
