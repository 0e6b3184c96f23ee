"""The pytest plugin of `make windows`, which runs the suite in Windows Python under Wine, with the plain install."""

import os
import re
import sys

import pytest

# Those that need torch, a browser, a server, `fork` or a shell throughout.
LEFT_OUT = (
    "tests/faults",
    "tests/simulators",
    "tests/recorder/policies",
    "tests/analysis/web/test_",
    "tests/analysis/web/server/test_live_pages.py",
    "tests/schema/exchange/test_minari.py",
    "tests/schema/exchange/test_torch_dataset.py",
    "tests/schema/storage/test_s3.py",
    "tests/test_",
)
# For each reason, the tests that cannot run here.
SKIPPED = {}
_EXTRAS = re.compile(r"No module named '(?!rollbook)|needs the \w+ extra|is not installed")
_MAX_PATH = 247  # Of a folder. A file's may be 12 longer.
_FILE_EVENTS = {"open", "os.chmod", "os.listdir", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.scandir"}


def pytest_ignore_collect(collection_path, config):
    return collection_path.relative_to(config.rootpath).as_posix().startswith(LEFT_OUT) or None


def pytest_runtest_setup(item):
    for reason, names in SKIPPED.items():
        if item.originalname in names:
            pytest.skip(reason)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and (missing := _EXTRAS.search(str(call.excinfo.value))):
        cause = missing.string[missing.start() :].splitlines()[0]
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, f"needs an extra: {cause}")
    return report


def _refuse_long_paths(event, arguments):
    """Wine takes paths that Windows by default does not, so Python's own file functions refuse them here."""
    if event in _FILE_EVENTS:
        for path in (os.fspath(path) for path in arguments[:2] if isinstance(path, str | os.PathLike)):
            is_extended = path.startswith("\\\\?\\")
            if "/" in path if is_extended else len(os.path.abspath(path)) > _MAX_PATH:
                raise FileNotFoundError(2, "Windows would refuse this path", path)


sys.addaudithook(_refuse_long_paths)
