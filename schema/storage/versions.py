"""Which files of derived columns count, after some were replaced or deleted, or came from two makers."""

from collections.abc import Iterable, Sequence

from ..records import policy_identity
from .file_summary import FileKey, FileSummary


def version_of(file: FileSummary) -> str:
    return file.description.get("version", "")


def _key(file: FileSummary) -> tuple[str | None, str]:
    return file.description.get("name"), version_of(file)


class Versions:
    """What the markers among some files say. Each declares one version of a name whole, and lists those it replaces.

    A version that a marker's writer never saw, as on another machine, is not replaced by it.
    """

    def __init__(self, files: Iterable[FileSummary]) -> None:
        markers = [file for file in files if file.kind == "replacement"]
        self._whole = set(map(_key, markers))
        self._replaced = {(one.description["name"], old) for one in markers for old in one.description["replaces"]}

    def is_replaced(self, file: FileSummary) -> bool:
        return _key(file) in self._replaced

    def counts(self, file: FileSummary) -> bool:
        """It does not if it was replaced, or if its version of derived columns is not whole yet."""
        name, version = _key(file)
        return not self.is_replaced(file) and (not name or not version or (name, version) in self._whole)

    def declared(self, name: str) -> list[str]:
        """Every version of a name that a marker mentions, ascending."""
        return sorted(version for own, version in self._whole | self._replaced if own == name)

    def latest(self, name: str) -> str:
        """The version to add rows to."""
        return max((version for own, version in self._whole - self._replaced if own == name), default="")


def conflicting_derived(files: Sequence[FileSummary], existing: Sequence[FileSummary]) -> dict[FileKey, str]:
    """Those of `files` that would mix a second policy into derived columns of `existing`, each with a message.

    Where `existing` itself has several policies under one name, the lowest `policy_identity` counts.
    """
    versions = Versions([*files, *existing])
    files, existing = (
        [one for one in own if one.kind == "derived" and versions.counts(one)] for own in (files, existing)
    )
    first_by_name: dict[str, FileSummary] = {}
    for file in sorted(existing, key=lambda file: policy_identity(file.description)):
        first_by_name.setdefault(file.description["name"], file)
    return {
        file.key: f"{file.path} holds derived.{name} from another policy, checkpoint or function than {first.path}."
        for file in files
        if (first := first_by_name.get(name := file.description["name"]))
        and policy_identity(file.description) != policy_identity(first.description)
    }
