"""docs/api.md gives each function's arguments and defaults as they are, and every extra."""

import inspect
import re
import tomllib

import rollbook
from rollbook import analysis
from support import ROOT

REFERENCE = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
OWNERS = {
    "": analysis,
    "rollbook": rollbook,
    "db": rollbook.Database,
    "run": rollbook.Run,
    "episode": rollbook.Episode,
    "writer": rollbook.Writer,
}


def test_the_signatures():
    signatures = re.findall(r"^(?:(\w+)\.)?(?!len\()(\w+)\(([^)]*)\)", REFERENCE, re.M)
    assert {name for owner, name, _ in signatures if not owner} == set(analysis.__all__)
    for owner, name, text in signatures:
        documented = inspect.signature(eval(f"(lambda {text}: 0)")).parameters
        actual = inspect.signature(getattr(OWNERS[owner], name)).parameters
        facts = [
            {key: (one.default, one.kind is one.KEYWORD_ONLY) for key, one in parameters.items() if key != "self"}
            for parameters in (documented, actual)
        ]
        assert facts[0] == facts[1], name


def test_the_extras():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
    rows = re.findall(r"^\|(.*?)\|", REFERENCE.partition("## Extras")[2], re.M)
    assert set(re.findall(r"`(\w+)`", "".join(rows))) == extras.keys() - {"dev", "bench", "simulators"}
