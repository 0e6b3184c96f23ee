"""The one stepping loop, for record, derive, render and branch: ask the policy, step the environments, repeat."""

from collections.abc import Sequence
from typing import Protocol

from ..schema.write.run_writer import RunWriter
from .policies.turns import Decide, Turn


class Environments(Protocol):
    """Environments that step together until every episode has been played. They log their own steps.

    Both methods return a turn for each agent that must act next, and None once no episode is left.
    """

    def reset(self) -> Sequence[Turn] | None:
        """Start the first episodes."""

    def step(self) -> Sequence[Turn] | None:
        """Send what was decided on the last turns, and start new episodes in place of those that end."""


def run_loop(envs: Environments, decide: Decide, writer: RunWriter) -> None:
    turns = envs.reset()
    while turns is not None:
        if writer.alert:
            writer.check()
        for turn in turns:
            decide(turn)
        turns = envs.step()
