import sys
import warnings
from typing import NamedTuple

import pytest

from rollbook.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in the folder that holds the `db` fixture's "lab". It must succeed unless told not to."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(words, *more, fails=False):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["rollbook", *words.split(), *map(str, more)])
        with warnings.catch_warnings(), pytest.raises(SystemExit) as stopped:
            warnings.simplefilter("default")
            warnings.simplefilter("ignore", ResourceWarning)  # As in a new process.
            main()
        result = Result(stopped.value.code or 0, *capsys.readouterr())
        assert bool(result.code) == fails, result
        return result

    return run
