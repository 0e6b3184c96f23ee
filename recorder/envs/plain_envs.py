"""Separate environments, each behind an adapter, as the loop's `Environments`."""

from collections.abc import Iterator, Sequence

from ...schema.write.log import Log
from ..policies.turns import SeatTurn, Turn
from ..seats import IdleSeat, Play, Seat
from ..seeding import seed_global_generators
from .adapter import Adapter


class PlainEnvs:
    """Whichever environment is free takes the next episode.

    Every episode runs to its end, so short ones are not favoured, and an episode's seed depends only on its number.

    Args:
        log: Where a batch of decisions may be logged as one. Without it, each seat is given its own.
        rows: For a policy that needs all rows on every step, how many there are.
    """

    def __init__(
        self, adapters: Sequence[Adapter], plays: Iterator[Play], log: Log | None = None, rows: int = 0
    ) -> None:
        self._adapters, self._plays, self._log = adapters, plays, log
        self._has_agents = any(adapter.has_agents for adapter in adapters)
        self._rows = 0 if self._has_agents else rows
        self._playing: dict[Adapter, Play] = {}
        self._turns: list[Turn] | None = None

    def reset(self) -> Sequence[Turn] | None:
        for adapter in self._adapters:
            self._start(adapter)
        return self._new_turns()

    def step(self) -> Sequence[Turn] | None:
        changed = self._has_agents
        for adapter in self._playing:
            if not adapter.step():
                self._start(adapter)
                changed = True
        return self._new_turns() if changed else self._turns

    def interrupt(self) -> None:
        for play in self._playing.values():
            if play.held:
                play.end(interrupted=True)

    def _start(self, adapter: Adapter) -> None:
        """Start the next episode that has a step to take. If none is left, the environment rests."""
        for play in self._plays:
            seed_global_generators(play.policy_seed if play.seed is None else play.seed)
            play.log.begin(play)
            self._playing[adapter] = play
            if adapter.start(play):
                return
        self._playing = {other: play for other, play in self._playing.items() if other is not adapter}

    def _new_turns(self) -> list[Turn] | None:
        seats = [seat for play in self._playing.values() for seat in play.acting]
        if not seats:
            return None
        if self._has_agents and len(seats) > 1:
            by_agent: dict[str, list[Seat]] = {}
            for seat in seats:
                by_agent.setdefault(seat.spec.agent, []).append(seat)
            return [SeatTurn(own, self._log) for own in by_agent.values()]
        if len(seats) < self._rows:
            plays = [*map(self._playing.get, self._adapters), *[None] * (self._rows - len(self._adapters))]
            seats = [IdleSeat(seats[0]) if play is None else play.acting[0] for play in plays]
        self._turns = [SeatTurn(seats, self._log if len(seats) > 1 else None, has_all_rows=bool(self._rows))]
        return self._turns
