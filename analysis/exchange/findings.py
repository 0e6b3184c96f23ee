"""Collects what is wrong with an imported dataset, or left out of it, for warnings at the end."""

import itertools
from collections.abc import Sequence

from ...schema.errors import listing

# The key of `reset_info` that holds an episode's name or number in its source.
SOURCE_EPISODE = "source_episode"
_GAPS_SHOWN = 8


class Findings:
    """One cause gives one sentence, however many episodes it is in."""

    def __init__(self) -> None:
        self._names: dict[str, dict[str, None]] = {}  # By sentence. The inner dicts are ordered sets.

    def note(self, sentence: str) -> None:
        self._names.setdefault(sentence, {})

    def add(self, sentence: str, *names: object) -> None:
        """Add names to the list that stands for {} in a sentence. With no names, it does nothing."""
        if names:
            self._names.setdefault(sentence, {}).update(dict.fromkeys(map(str, names)))

    def not_data(self, name: str, what: str) -> None:
        """The callback of `storable_part`."""
        self.note(f"{name} is {what}, which is not data, and is left out.")

    def check_total(self, name: str, stated: object, found: int, what: str) -> None:
        if stated is not None and stated != found:
            self.note(f"{name} says {stated}, but there are {found:,} {what}. All of them are imported.")

    def check_numbering(self, numbers: Sequence[int]) -> None:
        """Name the numbers that ascending `numbers` skip. Counting may start at 0 or 1."""
        gaps = [(low + 1, high - 1) for low, high in itertools.pairwise([0, *numbers]) if high - low > 1]
        if gaps:
            shown = [str(first) if first == last else f"{first} to {last}" for first, last in gaps[:_GAPS_SHOWN]]
            self.note(
                f"its numbering has gaps: there is no episode {', '.join(shown)}"
                f"{' and more' * (len(gaps) > _GAPS_SHOWN)}. The run numbers its episodes in order from 0, and "
                f"reset_info[{SOURCE_EPISODE!r}] says which each was."
            )

    def sentences(self) -> list[str]:
        return [text.replace("{}", listing(names), 1) if names else text for text, names in self._names.items()]
