"""The page itself, and the list of runs that every part of it needs."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict

import jinja2

from .... import __version__
from ....schema.runtime.terminal import printable
from ....schema.storage.catalog import Catalog
from ....schema.storage.snapshot import Snapshot
from .encoding import key_of, to_json
from .findings import Finding, findings_of, measures_of
from .layers import MASK_COLOURS

STATIC = Path(__file__).parent.parent / "static"
_MAX_TAGS = 50


class Site(TypedDict):
    """A database at one moment."""

    version: str  # Changes whenever the database does.
    title: str
    runs: list[str]  # Their names, oldest first.
    tags: list[str]  # The names of the tags that runs can be grouped by.
    findings: list[Finding]
    measures: list[str]
    hasAgents: bool
    hasProbs: bool  # Whether any run has a column `probs` that `entropy_of` takes.
    episodes: int
    steps: int
    notices: list[str]  # A sentence for each incomplete run and each damaged file.


def site(catalog: Catalog, runs: Sequence[Snapshot]) -> Site:
    names = [catalog.names[run.id] for run in runs]
    incomplete = [
        f"The {run.incomplete_message(name)}" for run, name in zip(runs, names, strict=True) if not run.complete
    ]
    # A run of which no file can be read is not among `runs`, but its damage must be told too.
    known = filter(None, map(catalog.latest, catalog.folder.run_ids()))
    damage = [message for run in known if not run.was_deleted for message in run.damage]
    shards = [file for run in runs for file in run.files if file.kind == "episodes"]
    layouts = {line for file in shards for line in file.forms.splitlines() if line}
    probs = [form.get("probs") for line in layouts for form in json.loads(line)]
    return {
        "version": key_of(names, damage, [(run.label, [file.key for file in run.files]) for run in runs]),
        "title": printable(Path(catalog.folder.path).name),
        "runs": names,
        "tags": sorted({tag for run in runs for tag in run.label["tags"]})[:_MAX_TAGS],
        "findings": findings_of(*runs),
        "measures": measures_of(findings_of(*runs)),
        "hasAgents": any(file.agents for file in shards),
        "hasProbs": any(form and form[0] == "array" and len(form[2]) == 1 for form in probs),
        "episodes": sum(len(run.numbers) for run in runs),
        "steps": sum(int(run.finished.rows["length"].sum()) for run in runs),
        "notices": [printable(message) for message in (*damage, *incomplete)],
    }


def page(files: str, stamp: str, settings: Mapping[str, object]) -> str:
    """The HTML of the front end.

    Args:
        files: The relative URL of the static folder.
        stamp: Added to every URL, so that a browser's cache never mixes two versions.
        settings: For the scripts, as SETTINGS in static/data/encoding.js. The key "live" chooses their source.
    """
    shared = {"files": files, "stamp": stamp, "maskColours": MASK_COLOURS[::15].tolist()}
    variables = {"files": files, "stamp": stamp, "live": settings["live"], "version": __version__}
    return template("index.html").render(variables, settings=to_json({**shared, **settings}))


def template(name: str) -> jinja2.Template:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(STATIC.parent / "pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template(name)
