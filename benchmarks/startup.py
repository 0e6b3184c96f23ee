"""How long a command takes to start, against importing only the libraries that it cannot do without."""

import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import rollbook

from .folders import temporary_folder
from .timing import Row, time_interleaved

REQUIRED_IMPORTS = {
    "--help": "typer, typer.rich_utils",
    "ls": "typer, rich.console, rich.table, numpy, h5py, sqlalchemy",
}


def python(*arguments: object) -> None:
    with_bytecode = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # pip compiles what it installs, but not a checkout.
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True, env=with_bytecode)


def measure(scale: float) -> Iterator[Row]:
    with temporary_folder() as folder:
        for _ in range(10):
            rollbook.open(folder / "lab").record("CartPole-v1", "random", episodes=100, progress=False)
        for command, libraries in REQUIRED_IMPORTS.items():
            arguments = [folder / "lab"] if command == "ls" else []
            ours = partial(python, "-m", "rollbook", command, *arguments)
            ours()
            timings = time_interleaved({"ours": ours, "imports": partial(python, "-c", f"import {libraries}")}, 11)
            detail = f"{timings.median('ours'):.2f} against {timings.median('imports'):.2f} s for {libraries}"
            yield Row(
                f"`rollbook {command}`: time against imports", timings.ratio("ours", "imports"), 1.5, True, detail
            )
