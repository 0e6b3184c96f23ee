"""Finds the files that a path, a folder or a pattern stands for, and names the method of each."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from ...schema.errors import Error, listing
from ...schema.path_patterns import fields_in, match_pattern, no_match_error
from .column_names import METHOD_NAMES, RUN_NAMES, TASK_NAMES
from .files import PARQUET_ENDINGS, table_path

Kind = Literal["monitor", "progress", "evaluations", "events", "json", "table"]

_TABLE_ENDINGS = (".csv", ".tsv", *PARQUET_ENDINGS)
_LINES_ENDINGS = (".jsonl", ".ndjson")
_LOG_ENDINGS = (*_TABLE_ENDINGS, *_LINES_ENDINGS, "evaluations.npz", "progress.json", "progress.txt")
_NAMED_BY_LIBRARY = ("monitor", "progress", "evaluations", "events")  # Every run's file has the same name.
_WITHIN_A_METHOD = (*RUN_NAMES, *TASK_NAMES, "step")
_WHOLE_NUMBER = re.compile(r"(?<!\d)(?<!\d\.)(?<!\de-)(\d+)(?!\d|\.\d|e-\d)")  # No part of 0.001 or 3e-4.
_FIELD = re.compile(r"\{(\w+)\}")


class Log(NamedTuple):
    """One file, or the several that one run wrote."""

    files: list[str]
    kind: Kind
    fields: dict[str, str]
    name: tuple[str, ...]  # The parts of its path that may tell its method from others.

    @property
    def path(self) -> str:
        """The file, or the first of several."""
        return self.files[0]


def is_pattern(text: str) -> bool:
    return ("*" in text or bool(fields_in(text))) and not os.path.exists(os.path.expanduser(text))


def names_scores(text: str) -> bool:
    """Whether a command's argument stands for tables or logs, as far as its name and its folder's files show."""
    path = os.path.expanduser(text)
    if os.path.isdir(path):
        return bool(_logs_under(path))
    return os.path.isfile(path) or is_pattern(text) or _is_log_name(os.path.basename(path))


def find_logs(paths: Iterable[str]) -> list[Log]:
    """The logs that these paths, folders and patterns stand for. A file counts once, however often it is named."""
    logs: dict[tuple[object, ...], Log] = {}
    seen: set[str] = set()
    for text in paths:
        parts = os.path.abspath(os.path.expanduser(text)).split(os.sep) if is_pattern(text) else []
        varying = {at: part for at, part in enumerate(parts) if set(_FIELD.findall(part)) & set(_WITHIN_A_METHOD)}
        kinds: dict[str, dict[Kind, str]] = {}
        for file, fields in _files(text):
            absolute = os.path.abspath(file)
            if os.path.normcase(absolute) in seen:
                continue
            seen.add(os.path.normcase(absolute))
            folder, _, name = absolute.rpartition(os.sep)
            kind = _kind_of(name)
            _check_one_kind(text, kinds.setdefault(folder, {}), kind, name)
            key = (folder, _run_of(name, kind), *fields.items())
            if key in logs:
                logs[key].files.append(file)
            else:
                logs[key] = Log([file], kind, fields, _name_parts(absolute, kind, varying, fields))
    return list(logs.values())


def training_runs(logs: Sequence[Log]) -> list[list[int]]:
    """The positions of the logs that successive jobs wrote for each training run, in the order of the jobs.

    Logs are one run's if a pattern gives them the same method and run, and their paths differ only in whole numbers.
    """
    runs: dict[object, dict[int, list[int]]] = {}
    for position, log in enumerate(logs):
        fields = set(map(str.lower, log.fields))
        if log.kind == "monitor" or fields.isdisjoint(RUN_NAMES) or fields.isdisjoint(METHOD_NAMES):
            runs[position] = {position: []}
        else:
            parts = _WHOLE_NUMBER.split(os.path.dirname(log.path) if log.kind == "events" else log.path)
            runs.setdefault((*parts[::2], *log.fields.items()), {})[position] = list(map(int, parts[1::2]))
    return [sorted(run, key=run.__getitem__) for run in runs.values()]


def method_names(logs: Sequence[Log]) -> list[str]:
    """A name for each log's method: its path, less the start and the library's file name that all share."""
    names = {log.name for log in logs}
    if len({name[-1] for name in names}) == 1 and logs[0].name[-1] in _NAMED_BY_LIBRARY:
        short = {name: name[:-1] for name in names}
    else:
        short = {name: name for name in names}
    same = [len(set(parts)) == 1 for parts in zip(*short.values(), strict=False)]
    shared = [*same[:-1], False].index(False)
    return ["/".join(short[log.name][shared:]) for log in logs]


def _files(text: str) -> list[tuple[str, dict[str, str]]]:
    """Each file that one argument stands for, with the values of the pattern's fields."""
    if not is_pattern(text):
        path = str(table_path(text))
        files = _logs_under(path) if os.path.isdir(path) else [path]
        if not files:
            raise Error(
                f"{path} holds no CSV, Parquet, JSON lines, progress.txt, evaluations.npz or TensorBoard event file."
            )
        return [(file, {}) for file in files]
    matches = [(str(path), fields) for path, fields in match_pattern(text, fields_in(text))]
    found = []
    for path, fields in matches:
        if _is_log_name(os.path.basename(path)):
            found.append((path, fields))
        elif os.path.isdir(path):
            found += [(file, fields) for file in _logs_under(path)]
    # Files with other endings are read only where the pattern can mean nothing else.
    found = found or [(str(table_path(path)), fields) for path, fields in matches if os.path.isfile(path)]
    if not found:
        raise Error(f"the folders that match {text!r} hold no logs.") if matches else no_match_error(text)
    return found


def _logs_under(folder: str) -> list[str]:
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [os.path.join(parent, name) for name in names if not name.startswith(".") and _is_log_name(name)]
    return sorted(found)


def _is_log_name(name: str) -> bool:
    """Other files that end in .json or .txt are not looked for, since most hold settings or notes."""
    name = name.lower()
    return name.removesuffix(".gz").endswith(_LOG_ENDINGS) or name.endswith(".json.gz") or ".tfevents" in name


def _kind_of(name: str) -> Kind:
    name = name.lower().removesuffix(".gz")
    if name.endswith("monitor.csv"):
        return "monitor"
    if name in ("progress.csv", "progress.txt"):
        return "progress"
    if name.endswith(".npz"):
        return "evaluations"
    if name.endswith((*_LINES_ENDINGS, ".json")):
        return "json"
    return "events" if ".tfevents" in name and not name.endswith(_TABLE_ENDINGS) else "table"


def _check_one_kind(text: str, found: dict[Kind, str], kind: Kind, name: str) -> None:
    """Refuse a run's training episodes together with its evaluations, say, which would be averaged."""
    found.setdefault(kind, name)
    if len(found) > 1 and any(each in _NAMED_BY_LIBRARY for each in found):
        raise Error(
            f"{text} has logs of different kinds in one folder, such as {listing(found.values())}. Name one kind, "
            "with a path or a pattern that ends in *monitor.csv, evaluations.npz, progress.csv or *tfevents*."
        )


def _run_of(name: str, kind: Kind) -> str:
    """Equal for the files of one folder that belong to one run."""
    if kind == "events":
        return kind
    # The environments of one run are numbered: 0.monitor.csv, 1.monitor.csv.
    if kind == "monitor" and not any(word in name.lower() for word in RUN_NAMES):
        return re.sub(r"(?<![A-Za-z\d])\d+\.|(?<=env)\d+\.", "", name)
    return name


def _name_parts(file: str, kind: Kind, varying: dict[int, str], fields: dict[str, str]) -> tuple[str, ...]:
    """The parts of a path, without the ending and without the fields that vary within a method, such as the seed.

    `varying` holds the parts of the pattern that have such a field, by position.
    """
    parts = file.split(os.sep)
    for position, part in varying.items():
        parts[position] = _FIELD.sub(lambda at: "" if at[1] in _WITHIN_A_METHOD else fields.get(at[1], at[0]), part)
    last = "events" if kind == "events" else _run_of(parts[-1], kind).removesuffix(".gz")
    parts[-1] = last.rpartition(".")[0] if "." in last else last
    return tuple(filter(None, (part.strip("_-.*") for part in parts)))
