"""The one stepping loop."""

import contextlib
from collections.abc import Iterable
from typing import Protocol

from ..schema.draft import Draft
from ..schema.errors import Error
from ..schema.sink import RunSink
from .games import Game
from .policy import Decide
from .seat import Seat
from .seeding import seed_global_generators


class Table(Protocol):
    """Environments that step together. `start` and `step` return the seats that must decide next."""

    def start(self) -> list[Seat]: ...

    def step(self) -> list[Seat]: ...

    def drafts(self) -> list[Draft]: ...


class Games:
    """Separate environments. Whichever is free takes the next episode, and every episode is played out,
    so short ones are not favoured and an episode's number alone decides its seed."""

    def __init__(self, games: list[Game], sink: RunSink, numbers: Iterable[int], filmed: int) -> None:
        self._games = games
        self._sink = sink
        self._numbers = iter(numbers)
        self._filmed = filmed

    def start(self) -> list[Seat]:
        return [seat for game in self._games if self._deal(game) for seat in game.waiting]

    def step(self) -> list[Seat]:
        seats: list[Seat] = []
        for game in self._games:
            if game.step() or self._deal(game):
                seats += game.waiting
        return seats

    def drafts(self) -> list[Draft]:
        return [game.draft for game in self._games if game.draft is not None]

    def _deal(self, game: Game) -> bool:
        """Put the game's finished episode away, and start another if one is left."""
        if game.draft is not None:
            self._sink.add(game.draft)
            game.draft = None
        number = next(self._numbers, None)
        if number is None:
            self._games = [other for other in self._games if other is not game]
            return False
        seed = self._sink.run["seed"] + number
        seed_global_generators(seed)
        game.start(self._sink.draft(number, seed), number < self._filmed)
        return True


def play(table: Table, decide: Decide, sink: RunSink) -> None:
    """Step until every episode has ended. Whatever goes wrong, what was played is kept."""
    guard = sink.guard
    with guard.installed():
        try:
            seats = table.start()
            while seats:
                if guard.pending:
                    guard.release()
                decide(seats)
                seats = table.step()
        except BaseException as error:
            with guard.installed(hold=True):
                _salvage(table, sink, error)
            raise
        sink.finish()


def _salvage(table: Table, sink: RunSink, error: BaseException) -> None:
    try:
        sink.flush()  # The finished episodes first, and in a file of their own.
        for draft in table.drafts():
            with contextlib.suppress(Error):
                sink.add(draft, interrupted=not draft.ended)
    finally:
        sink.abandon()
    if sink.finished or sink.interrupted:
        kept = f"{sink.finished:,} finished and {sink.interrupted:,} interrupted"
        error.add_note(f"The run {sink.run['name']!r} keeps its episodes: {kept}.")
