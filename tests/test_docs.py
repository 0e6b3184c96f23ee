"""Runs what the docs show, page by page, and checks that what they point to exists."""

import re
import shlex

import pytest

from rollbook.cli import app
from support import ROOT, python

PAGES = pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name)


def as_python(language, block):
    if language == "sql":
        return f"assert db.sql({block!r}).fetchall()"
    if language == "python":
        return block
    commands = [shlex.split(line) for line in block.splitlines()]
    assert all(words[0] == "rollbook" for words in commands)
    return "\n".join(f"assert not rollbook_app({words[1:]!r}, standalone_mode=False)" for words in commands)


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def script_of(page):
    """One program that runs all of a page's examples."""
    blocks = re.findall(r"^```(python|sh|sql)\n(.*?)^```$", page.read_text(encoding="utf-8"), re.M | re.S)
    return "\n".join(["from rollbook.cli import app as rollbook_app", *(as_python(*block) for block in blocks)])


@PAGES
def test_the_examples_run(page, tmp_path):
    (tmp_path / "page.py").write_text(script_of(page), encoding="utf-8")
    assert "Warning" not in python("page.py", cwd=tmp_path).stderr


@PAGES
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```$", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)
    for link in re.findall(r'(?:\]\(|src=")(?!https:)([^)"]+)', prose):
        path, _, heading = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not heading or heading in anchors(target), link


def test_every_command_is_in_the_reference():
    listed = re.findall(r"^\| `(\w+) DB", (ROOT / "docs/api.md").read_text(encoding="utf-8"), re.M)
    assert sorted(listed) == sorted(command.name for command in app.registered_commands)


def test_every_page_and_picture_is_linked():
    pages = "".join(page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    for path in [*ROOT.glob("docs/*.md"), *ROOT.glob("docs/pictures/*")]:
        assert f"{path.parent.name}/{path.name}" in pages, path


def test_the_architecture_names_files_that_exist():
    text = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    folders = ("api", "schema", "recorder", "analysis", "tests")
    paths = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*")]
    for name in re.findall(r"`([\w/]+(?:\.pyi?|/))`", text):
        assert name == "runs/" or any(path.endswith("/" + name.rstrip("/")) for path in paths), name
