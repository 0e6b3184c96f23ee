"""The flags that say what to record, and how their text is read."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from ..schema.errors import Error, warn
from .options import ProgressOption, parse_pairs, parse_value

TagsOption = Annotated[
    list[str] | None, typer.Option("--tags", metavar="KEY=VALUE", help="A tag for the run. May be repeated.")
]
FramesOption = Annotated[bool, typer.Option("--frames", help="Store a rendered frame for every step.")]
FirstFramesOption = Annotated[int | None, typer.Option(metavar="N", help="Store frames for the first N episodes only.")]
SceneOption = Annotated[
    bool | None, typer.Option(help="Store the simulator's shapes and poses. By default, where it has a MuJoCo model.")
]
WorkersOption = Annotated[int, typer.Option(help="How many local processes share the episodes.")]


@dataclass
class RecordFlags:
    """The flags that `record` and `sweep` share. Each goes to the argument of `Database.record` with its name."""

    episodes: Annotated[int, typer.Option(help="How many episodes a run has.")] = 1
    seed: Annotated[int | None, typer.Option(help="Episode i is reset with seed + i. By default, random.")] = None
    seeds: Annotated[
        list[str] | None,
        typer.Option(metavar="S,S,...", help="The seed of each episode, or @FILE for a file of them. May be repeated."),
    ] = None
    reset_options: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE",
            help="An option for env.reset. May be repeated. Or a JSON list with an object for each episode, or @FILE.",
        ),
    ] = None
    tags: TagsOption = None
    frames: FramesOption = False
    first_frames: FirstFramesOption = None
    scene: SceneOption = None
    max_steps: Annotated[int | None, typer.Option(help="Truncate episodes at this length.")] = None
    env_kwargs: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="An argument for the environment. May be repeated.")
    ] = None
    gamma: Annotated[float, typer.Option(help="The discount of discounted_return.")] = 0.99
    labels: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN=A,B", help="Names for a column's choices: probs=left,right.")
    ] = None
    num_envs: Annotated[int, typer.Option(help="How many environments step together.")] = 1
    autoreset: Annotated[
        str | None,
        typer.Option(metavar="MODE", help="When an unknown array simulator resets: same_step, next_step or disabled."),
    ] = None
    workers: WorkersOption = 1
    part: Annotated[
        str | None, typer.Option(metavar="I/N", help="Record every N-th episode from the I-th, counted from 0.")
    ] = None
    resume: Annotated[bool, typer.Option("--resume", help="Record only what is missing under this name.")] = False
    flush_every: Annotated[float, typer.Option(help="The most seconds before an episode is on disk.")] = 30.0
    progress: ProgressOption = None

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments for `Database.record`, with the flags that are text parsed."""
        part = re.fullmatch("([0-9]+)/([0-9]+)", self.part or "")
        if self.part is not None and part is None:
            raise Error(f"--part takes I/N, such as 0/4 for the first of four parts, not {self.part!r}.")
        arguments = vars(self) | {
            "part": part and (int(part[1]), int(part[2])),
            "seeds": _parse_seeds(self.seeds),
            "reset_options": _parse_reset_options(self.reset_options),
            "tags": parse_pairs("--tags", self.tags),
            "frames": parse_frames(self.frames, self.first_frames),
            "env_kwargs": parse_pairs("--env-kwargs", self.env_kwargs),
            "labels": {
                column: names if isinstance(names, list) else str(names).split(",")
                for column, names in parse_pairs("--labels", self.labels).items()
            },
        }
        del arguments["first_frames"]
        return arguments


def parse_frames(frames: bool, first_frames: int | None) -> bool | int:
    """The argument `frames`, from --frames and --first-frames."""
    if frames and first_frames is not None:
        warn(f"--frames has no effect with --first-frames {first_frames}. Give one of the two.")
    return frames if first_frames is None else first_frames


def _parse_seeds(items: list[str] | None) -> list[int] | None:
    """Numbers with commas or white space between. The header that `sql --format csv` prints may come first."""
    if not items:
        return None
    words = [word for item in items for word in re.findall(r"[^,\s\[\]]+", _text(item).removeprefix("seed"))]
    for word in words:
        if not re.fullmatch("[0-9]{1,20}", word):
            raise Error(f"--seeds takes whole numbers, such as 3,17,42, not {word!r:.80}.")
    return list(map(int, words))


def _parse_reset_options(items: list[str] | None) -> dict[str, Any] | list[Any] | None:
    if not items:
        return None
    texts = list(map(_text, items))
    if len(texts) == 1 and isinstance(each := parse_value(texts[0]), list):
        return each
    return parse_pairs("--reset-options", texts)


def _text(item: str) -> str:
    """A flag's value, or for @FILE the file's text, since a command line has a limited length."""
    try:
        return Path(item[1:]).read_text(encoding="utf-8-sig", errors="replace") if item.startswith("@") else item
    except OSError as error:
        raise Error(f"cannot read {item[1:]}: {error.strerror}.") from None
