"""Writes resources as JavaScript files: a page opened from the file system may load scripts, but may not `fetch`."""

from pathlib import Path

from .resources.encoding import to_json


def write_script(folder: Path, name: str, resource: object) -> int:
    """Write a file for `load` in static/data/report-source.js, and return its size."""
    return (folder / f"{name}.js").write_text(f"receive({to_json(resource)});\n", encoding="ascii")
