"""Says which parts of a space's values vary in size or structure, since one episode may be too uniform to show it."""

from typing import NamedTuple, TypeAlias

# It mirrors the dicts and tuples of a value. None means that nothing is known in advance about that part.
Raggedness: TypeAlias = "dict[str | int, Raggedness] | tuple[Raggedness, ...] | Unstacked | VariableTuple | None"
# Of an agent's observation space and action space.
AgentRaggedness: TypeAlias = tuple[Raggedness, Raggedness]


class Unstacked(NamedTuple):
    """Marks values that are read back as a list with one item a step, even if they could be stacked into an array."""

    inner: Raggedness = None


class VariableTuple(NamedTuple):
    """Marks a tuple whose length varies."""

    item: Raggedness = None
