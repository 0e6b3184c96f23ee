"""What only Windows can show. `make windows` runs these under Wine."""

import ctypes
import os
import subprocess
import sys
import threading
import time
from pathlib import Path, PureWindowsPath

import httpx
import psutil
import pytest

import rollbook
from rollbook import analysis
from rollbook.schema.storage.disk import DiskStore
from rollbook.schema.storage.windows import is_network_share, with_long_names
from support import Counter, assert_same, assert_same_runs, contents, pictures_in, python, shards, write

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows: see make windows")

DELETE, GENERIC_READ, BACKUP_SEMANTICS = 0x10000, 0x80000000, 0x2000000  # The last lets CreateFile open a folder.
READER = """
import rollbook
db = rollbook.open("lab")
run = db.run("run")
while True:
    rewards = [episode["reward"].sum() for episode in run]
    print(run.name, int(sum(rewards)), *db.sql("select count(*) from steps").fetchall()[0], flush=True)
    if not input():
        break
"""
STALLING = """
import os, pathlib, time
def make():
    def act(observation, context):
        act.episodes += context.t == 0
        if act.episodes > 3 and context.t and os.path.exists("stall"):
            pathlib.Path(f"stalled-{os.getpid()}").touch()
            time.sleep(0.3)
        return int(context.rng.integers(2))
    act.episodes = 0
    return act
"""
# Ctrl-C reaches every process on a console, so the command gets one of its own, which this joins to press the keys.
PRESS_CTRL_C = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1])) and kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


def start(*arguments, cwd):
    """A Python process on a hidden console of its own, with pipes."""
    ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)  # Ignoring Ctrl-C is inherited.
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, cwd=cwd, text=True, creationflags=subprocess.CREATE_NO_WINDOW, **pipes)


def in_three_shards(db):
    for count in (1, 2, 3):
        run = db.record(Counter, "random", episodes=count, seed=0, name="run", resume=True, frames=True)
    return run


def test_all_upkeep_works_while_another_process_has_every_file_open(db, tmp_path):
    run = in_three_shards(db)
    write(db, "spare")
    with start("-c", READER, cwd=tmp_path) as reader, rollbook.open(tmp_path / "other") as other:
        assert reader.stdout.readline() == "run 9 12\n"
        write(other, "merged", lengths=(5,))
        db.note(run[0], "first")
        db.note(run[0], "second")
        db.tag(run, lr=0.1)
        db.rename(run, "renamed")
        db.merge(other)
        db.delete(["spare", run[1]])
        db.compact()
        assert len(shards(db)) == 2 and db.verify() == []
        print("again", file=reader.stdin, flush=True)
        assert reader.stdout.readline() == "renamed 6 11\n"
        reader.communicate("\n")
    db.close()
    assert reader.returncode == 0 and not list(db.path.rglob(".*.tmp"))


def test_a_tag_waits_for_a_program_that_has_the_label_open_and_else_changes_nothing(db):
    run = write(db, tags={"lr": 1})
    with (db.path / "runs" / run.id / "run.json").open() as label:
        with pytest.raises(rollbook.Error, match=r"run\.json is open in another program"):
            db.tag(run, lr=2)
        assert db.run("run").tags == {"lr": 1} and not list(db.path.rglob(".*.tmp"))
        threading.Timer(0.1, label.close).start()
        db.tag(run, lr=3)
    assert db.run("run").tags == {"lr": 3}


def hold_briefly(path, access, sharing):
    """Keep a file or a folder open for a moment, as Windows does while it renames or removes one."""
    import _winapi

    handle = _winapi.CreateFile(str(path), access, sharing, 0, _winapi.OPEN_EXISTING, BACKUP_SEMANTICS, 0)
    (timer := threading.Timer(0.3, _winapi.CloseHandle, [handle])).start()
    return timer


@pytest.mark.parametrize("pattern", ["runs", "runs/*", "runs/*/episodes-*.h5"])
@pytest.mark.parametrize(("access", "sharing"), [(DELETE, 7), (GENERIC_READ, 0)], ids=["renamed", "exclusive"])
def test_a_reader_waits_for_what_is_held_for_a_moment(db, pattern, access, sharing):
    write(db, lengths=(2, 3))
    assert db.sql("select count(*) from steps").fetchall() == [(5,)]
    db.close()
    [path] = db.path.glob(pattern)
    timer = hold_briefly(path, access, sharing)
    with rollbook.open(db.path) as fresh:
        assert [episode["reward"].sum() for episode in fresh.episodes()] == [2, 3]
        assert fresh.sql("select count(*) from steps").fetchall() == [(5,)]
    timer.join()


def test_a_file_that_ends_in_ctrl_z_is_stored_whole(tmp_path):
    """One shard in 256 does, since its last bytes are a checksum."""
    DiskStore(tmp_path).put("file", lambda file: file.write(b"a\r\n\x1a"))
    assert DiskStore(tmp_path).read("file", 9) == b"a\r\n\x1a"


def test_files_that_are_marked_read_only_are_compacted(db):
    in_three_shards(db)
    before = contents(db)
    for path in shards(db):
        path.chmod(0o444)
    db.compact()
    assert contents(db) == before and len(shards(db)) == 1 and not list(db.path.rglob(".*.tmp"))


@pytest.mark.parametrize(("stop", "workers"), [("ctrl-c", 1), ("ctrl-c", 2), ("kill", 2)])
def test_a_stopped_recording_keeps_its_episodes_and_leaves_no_worker_and_resume_completes(db, tmp_path, stop, workers):
    (tmp_path / "agent.py").write_text(STALLING)
    (tmp_path / "stall").touch()
    words = "-m rollbook record lab CartPole-v1 --episodes 60 --seed 0 --name cut --policy"
    command = [*words.split(), f"{tmp_path / 'agent.py'}:make"]
    with start(*command, f"--workers={workers}", cwd=tmp_path) as process:
        while len(stalled := list(tmp_path.glob("stalled-*"))) < workers:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        recorders = [psutil.Process(int(path.name.removeprefix("stalled-"))) for path in stalled]
        if stop == "kill":
            process.kill()
        else:
            python("-c", PRESS_CTRL_C, process.pid)
        message = process.communicate()[1]
    assert not psutil.wait_procs(recorders, 120)[1]
    run = db.run("cut")
    assert 3 * workers <= len(run) < 60 and run.interrupted
    if stop == "ctrl-c":
        assert process.returncode == 130 and f"{len(run)} finished" in message and "Traceback" not in message
    (tmp_path / "stall").unlink()
    exec(STALLING, agent := {})
    python(*command, "--resume", cwd=tmp_path)
    assert_same_runs(run, db.record("CartPole-v1", agent["make"](), episodes=60, seed=0))


def test_workers_leave_no_temporary_file(db, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    assert len(db.record("CartPole-v1", "random", episodes=4, workers=2)) == 4
    assert not list(temporary.glob("rollbook-*"))


def test_the_viewer_answers_through_upkeep_and_ends_on_ctrl_c(db, tmp_path):
    run = in_three_shards(db)
    # As if another program had changed the registry. A browser would then refuse the viewer's scripts.
    script = "import mimetypes, rollbook.cli; mimetypes.add_type('text/plain', '.js'); rollbook.cli.main()"
    with start("-c", script, "serve", "lab", "--port", "0", cwd=tmp_path) as server:
        try:
            address = server.stdout.readline().strip()
            with httpx.Client(base_url=address.partition("?")[0], trust_env=False, timeout=600) as client:
                client.get(address)
                assert client.get("static/app.js").headers["content-type"].startswith("text/javascript")
                for steps in (9, 6):
                    header = client.get("api/episode?run=run&episode=0").raise_for_status().json()
                    [(_, [key])] = header["views"][0]["choices"]
                    assert client.get(f"{header['base']}/pictures-{key}?rows=0").content.startswith(b"\x89PNG")
                    assert client.get("api/sql?q=select count(*) from steps").json()["rows"] == [[str(steps)]]
                    db.delete(run[-1])
                    db.compact()
                    assert len(shards(db)) == 1
            queries = psutil.Process(server.pid).children()
            python("-c", PRESS_CTRL_C, server.pid)
            assert "Traceback" not in server.communicate(timeout=120)[1] and server.returncode == 0
            assert queries and not psutil.wait_procs(queries, 120)[1]
        finally:
            server.kill()


def test_every_run_name_gives_a_file_of_its_own(db, tmp_path):
    names = [
        "CON",
        "nul",
        "aux.1",
        "com1.x",
        "end.",
        "end ",
        "end",
        "a:b",
        "a_b",
        '*?<>|"',
        "C:\\x",
        "PPO",
        "ppo",
        "é日本",
    ]
    for length, name in enumerate(names, 1):
        db.record(lambda length=length: Counter(length), "random", name=name, frames=True)
    episodes = [db.run(name)[0] for name in names]
    paths = analysis.videos(episodes, tmp_path / "vidéos 日本", panels=["frame"], workers=2)
    assert sorted(os.listdir(paths[0].parent)) == sorted(path.name for path in paths)
    assert not any(PureWindowsPath(path).is_reserved() for path in paths)
    assert [pictures_in(path)[0] for path in paths] == [length + 1 for length in range(1, len(names) + 1)]
    assert db.sql("select run from steps group by run order by count(*)").fetchall() == [(name,) for name in names]


@pytest.mark.filterwarnings("ignore::rollbook.DataWarning")
@pytest.mark.parametrize("folder", ["é 日本 [1] #%'", "\\".join(["long" * 15] * 5)], ids=["odd", "long"])
def test_the_whole_job_in_a_folder_with_an_odd_or_a_long_name(tmp_path, folder):
    folder = tmp_path / folder
    with rollbook.open(folder / "lab") as db, rollbook.open(folder / "copy") as copy:
        run = in_three_shards(db)
        db.record(Counter, "random", name="shared", workers=2)
        db.rename(run, "renamed")
        db.delete(["shared", run[1]])
        db.compact()
        copy.merge(db)
        assert contents(copy) == contents(db) and copy.verify() == []
        assert db.sql("select count(*) from steps").fetchall() == [(6,)]
        assert pictures_in(analysis.video(run[0], folder / "one.mp4"))[0] == 4
        analysis.return_distribution(db.sql("from episodes"), folder / "returns.png")
        assert with_long_names(folder / "returns.png").read_bytes().startswith(b"\x89PNG")
        for _ in range(2):
            assert "renamed" in analysis.report(db, folder / "report", overwrite=True).read_text(encoding="utf-8")
        for format, name in (("d4rl", "steps.hdf5"), ("minari", "steps-v0")):
            db.export(folder / name, format=format)
            assert_same(copy.import_(folder / name, name=format).read("reward"), run.read("reward"))


def test_shares_and_long_paths():
    long = "x" * 200
    assert str(with_long_names(Path(f"C:/a/../{long}"))) == rf"\\?\C:\{long}"
    assert str(with_long_names(Path(rf"\\host\share\{long}"))) == rf"\\?\UNC\host\share\{long}"
    paths = (r"C:\lab", r"\\?\C:\lab", r"\\host\share\lab", r"\\?\UNC\host\share\lab")
    assert [is_network_share(Path(path)) for path in paths] == [False, False, True, True]


def test_commands_expand_wildcards_in_paths_and_nowhere_else(db, tmp_path, monkeypatch):
    def command(*words, check=True):
        return python("-m", "rollbook", *words, cwd=tmp_path, check=check)

    monkeypatch.setenv("WORD", "expanded")
    for number in (1, 2):
        with rollbook.open(tmp_path / f"node{number}") as part:
            write(part, f"node{number}")
    command("merge", f"{tmp_path.drive}//{tmp_path.relative_to(tmp_path.anchor)}/lab", "node*")
    assert "there is no run 'node*'" in command("rm", "lab", "node*", "--yes", check=False).stderr
    assert [run.name for run in db.runs()] == ["node1", "node2"]
    assert command("sql", "lab", "select '%WORD% $WORD' as a", "--format", "csv").stdout == "a\n%WORD% $WORD\n"


def test_redirected_output_is_the_same_bytes_as_on_linux_and_a_closed_pipe_is_no_error(db, tmp_path):
    write(db, "é日本")
    command = [sys.executable, "-m", "rollbook", "sql", "lab", "--format", "csv"]
    printed = subprocess.check_output([*command, "select run, 'a' || chr(10) as b from runs"], cwd=tmp_path)
    assert printed == 'run,b\né日本,"a\n"\n'.encode()
    with start(*command[1:], "from range(1000000)", cwd=tmp_path) as process:
        assert process.stdout.readline() == "range\n"
        process.stdout.close()
        assert process.stderr.read() == "" and process.wait() == 1
