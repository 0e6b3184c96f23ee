"""What happens when a flag of one value is given twice. Typer would keep the last, and say nothing."""

import copy
from typing import Any

from typer.core import TyperCommand, TyperOption

from ..schema.errors import Error, listing, warn

_SELECTION_FLAGS = ("run", "episode", "agent", "where")
# Every flag of these commands decides the figures that they give, except those that only present them.
_COMMANDS_WITH_FIGURES = ("stats", "plot", "diff")
_PRESENTATION_FLAGS = ("format", "digits", "output", "cmap", "size", "limit", "progress")


class Command(TyperCommand):
    """Refuses a repeated flag where dropping a value would choose other episodes or change a figure, or else warns."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        single = [flag for flag in self.params if isinstance(flag, TyperOption) and not flag.multiple]
        collecting = copy.copy(self)
        collecting.params = [_repeatable(flag) if flag in single else flag for flag in self.params]
        given = collecting.make_parser(ctx).parse_args(list(args))[0]
        for flag in single:
            self._check(flag, list(dict.fromkeys(given.get(flag.name or "", ()))))
        return super().parse_args(ctx, args)

    def _check(self, flag: TyperOption, values: list[object]) -> None:
        if len(values) < 2:
            return
        name = flag.opts[0]
        if flag.name in ("run", "episode", "where") and any(other.name == "where" for other in self.params):
            raise Error(f"{self.name} takes one {name}. Put the conditions in one --where, with AND or OR.")
        if flag.secondary_opts:
            problem = f"{name} and {flag.secondary_opts[0]} were both given"
        else:
            problem = f"{self.name} takes one {name}, and was given {listing(values)}"
        changes_figures = self.name in _COMMANDS_WITH_FIGURES and flag.name not in _PRESENTATION_FLAGS
        if changes_figures or flag.name in _SELECTION_FLAGS:
            raise Error(f"{problem}. Give one, or run the command once for each.")
        warn(f"{problem}. Only the last counts: leave out the rest.")


def _repeatable(flag: Any) -> Any:
    flag = copy.copy(flag)
    flag.multiple = True
    return flag
