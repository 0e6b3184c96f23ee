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
    "tests/analysis/exchange/test_minari.py",
    "tests/analysis/exchange/test_torch_dataset.py",
    "tests/schema/storage/test_s3.py",
    "tests/test_",
)
# For each reason, the tests that cannot run here.
SKIPPED = {
    "needs fork or POSIX signals. tests/platforms stops recordings and the viewer in Windows' way": (
        "test_a_signal_keeps_the_finished_episodes_and_resume_completes",
        "test_a_dead_local_worker_is_named_and_resume_completes",
        "test_the_command_needs_no_torch_and_writes_nothing",
    ),
    "Wine makes no symbolic links": (
        "test_a_symbolic_link_is_not_followed",
        "test_a_linked_cache_or_index_is_not_written_through",
    ),
    "needs a path that Windows does not have": (
        "test_quotes_and_wildcards_in_names_tags_and_paths_are_escaped",
        "test_a_path_that_cannot_be_written_fails_before_any_step",
        "test_the_path_plays_in_a_notebook_and_is_otherwise_a_plain_path",
        "test_stored_text_stays_text",
    ),
    "writes its own input in the system's encoding": ("test_a_reference_as_a_spreadsheet_saves_it",),
    "expects a path with / in a message": (
        "test_one_bad_file_among_many_is_named",
        "test_a_run_that_has_logged_nothing_is_reported",
    ),
    "removes or moves a folder that has open files": (
        "test_copying_run_folders_in_is_a_merge_and_shared_names_stay_apart",
        "test_a_folder_that_goes_during_a_recording_is_an_error",
    ),
    "needs HDF5 to open files by their paths": (
        "test_a_shard_that_is_compacted_away_while_it_opens_is_not_called_damaged",
        "test_a_second_merge_opens_only_the_new_files",
    ),
}
_EXTRAS = (
    "torch|stable_baselines3|sb3_contrib|mpe2|minari|tensorboard|distributed|hdf5plugin|yaml|psycopg|s3fs|ale_py|cv2"
    "|Box2D|mujoco|array_api_compat"
)
_MISSING_EXTRA = re.compile(rf"No module named '({_EXTRAS})'|needs the \w+ extra|(Box2D|MuJoCo) is not installed")
_MAX_PATH = 247  # Of a folder. A file's may be 12 longer.
_FILE_EVENTS = {"open", "os.chmod", "os.listdir", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.scandir"}


def pytest_ignore_collect(collection_path, config):
    return collection_path.relative_to(config.rootpath).as_posix().startswith(LEFT_OUT) or None


def pytest_runtest_setup(item):
    if "postgresql" in item.name or "server" in item.fixturenames:
        pytest.skip("needs a PostgreSQL server")
    for reason, names in SKIPPED.items():
        if item.originalname in names:
            pytest.skip(reason)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    return _skipped_if_an_extra_is_missing(report, collector.path, report.longrepr)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    return _skipped_if_an_extra_is_missing(report, item.path, call.excinfo and call.excinfo.value)


def _skipped_if_an_extra_is_missing(report, path, error):
    if report.failed and (missing := _MISSING_EXTRA.search(str(error))):
        report.outcome, report.longrepr = "skipped", (str(path), 0, missing[0])
    return report


def _refuse_long_paths(event, arguments):
    """Wine takes paths that Windows by default does not, so Python's own file functions refuse them here."""
    if event in _FILE_EVENTS:
        for path in (os.fspath(path) for path in arguments[:2] if isinstance(path, str | os.PathLike)):
            is_extended = path.startswith("\\\\?\\")
            if "/" in path if is_extended else len(os.path.abspath(path)) > _MAX_PATH:
                raise FileNotFoundError(2, "Windows would refuse this path", path)


sys.addaudithook(_refuse_long_paths)
