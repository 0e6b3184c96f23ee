"""How long a command takes to start, against importing only the libraries that it cannot do without."""

import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import rollbook

from .peers import scratch
from .timing import Row, in_turns

NEEDS = {"--help": "typer, typer.rich_utils", "ls": "typer, rich.console, rich.table, numpy, h5py, sqlalchemy"}


def python(*arguments: object) -> None:
    compiling = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # pip compiles what it installs, but not a checkout.
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True, env=compiling)


def measure(scale: float) -> Iterator[Row]:
    with scratch() as folder:
        for _ in range(10):
            rollbook.open(folder / "lab").record("CartPole-v1", "random", episodes=100, progress=False)
        for command, libraries in NEEDS.items():
            ours = partial(python, "-m", "rollbook", command, *[folder / "lab"] * (command == "ls"))
            ours()
            timings = in_turns({"ours": ours, "imports": partial(python, "-c", f"import {libraries}")}, 11)
            detail = f"{timings.median('ours'):.2f} against {timings.median('imports'):.2f} s for {libraries}"
            yield Row(
                f"`rollbook {command}`: time against imports", timings.ratio("ours", "imports"), 1.5, True, detail
            )
