"""The index, on SQLite and on a real PostgreSQL server."""

import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import h5py
import pytest
import sqlalchemy as sa

import rollbook
import servers
from support import Counter, python, write


@pytest.fixture(scope="module")
def server():
    with servers.postgresql() as url:
        yield url


@pytest.fixture(params=["its own file", "sqlite", "postgresql"])
def url(request, tmp_path):
    if request.param == "postgresql":
        return request.getfixturevalue("server")
    return f"sqlite:///{tmp_path / 'team.sqlite'}" if request.param == "sqlite" else None


@pytest.fixture
def db(tmp_path, url):
    with rollbook.open(tmp_path / "lab", index=url) as database:
        yield database


def alter(db, url, statement):
    address = (url or f"sqlite:///{db.path / 'index.sqlite'}").replace("postgresql:", "postgresql+psycopg:")
    with sa.create_engine(address, poolclass=sa.NullPool).begin() as connection:
        connection.execute(sa.text(statement))


def forbid_shards(db, monkeypatch):
    db.close()
    monkeypatch.setattr(h5py, "File", lambda *args, **kwargs: pytest.fail("a shard was opened"))


def test_the_index_answers_without_opening_a_shard(db, url, monkeypatch):
    db.record(lambda: Counter(lambda seed: 2 + seed % 2), "random", episodes=2, seed=2**64 - 2, name="it's é")
    db.runs()
    forbid_shards(db, monkeypatch)
    fresh = rollbook.open(db.path, index=url)
    assert fresh.sql("select run, steps from runs").fetchall() == [("it's é", 5)]
    assert fresh.sql("select seed, length from agent_episodes").fetchall() == [(2**64 - 2, 2), (2**64 - 1, 3)]
    assert fresh.sql("from interrupted_episodes").fetchall() == []
    assert [episode.total_reward for episode in fresh.episodes()] == [2, 3]
    assert (db.path / "index.sqlite").exists() == (url is None)


@pytest.mark.parametrize(
    "statement",
    [
        "update rollbook_files_3 set episodes = tracks",
        "update rollbook_files_3 set checksum = null",
        "delete from rollbook_files_3 where file like 'episodes%'",
        "drop table rollbook_files_3",
    ],
)
def test_damaged_rows_change_no_answer_and_are_rebuilt(db, url, statement, monkeypatch):
    write(db, lengths=(2, 3))
    db.runs()
    alter(db, url, statement)
    assert rollbook.open(db.path, index=url).sql("select total_reward from episodes").fetchall() == [(2,), (3,)]
    forbid_shards(db, monkeypatch)
    assert [episode.total_reward for episode in rollbook.open(db.path, index=url).run("run")] == [2, 3]


@pytest.mark.parametrize(
    "damage",
    [
        lambda db, path: path.unlink(),
        lambda db, path: path.write_bytes(b"not a database" * 100),
        lambda db, path: path.write_bytes(path.read_bytes()[:5000]),
        lambda db, path: alter(db, None, "alter table rollbook_files_3 drop column tracks"),
        lambda db, path: alter(db, None, "create trigger t before insert on rollbook_files_3 begin select 1; end"),
    ],
)
@pytest.mark.parametrize("url", [None])
def test_a_damaged_index_file_is_rebuilt(db, damage, monkeypatch):
    write(db, lengths=(2, 3))
    db.runs()
    damage(db, db.path / "index.sqlite")
    assert rollbook.open(db.path).sql("select total_reward from episodes").fetchall() == [(2,), (3,)]
    forbid_shards(db, monkeypatch)
    assert [episode.total_reward for episode in rollbook.open(db.path).run("run")] == [2, 3]
    assert b"trigger" not in (db.path / "index.sqlite").read_bytes().lower()


def test_two_databases_with_the_same_run_stay_apart(db, url, tmp_path):
    write(db, lengths=(1, 2))
    db.runs()
    copy = rollbook.open(shutil.copytree(db.path, tmp_path / "copy"), index=url)
    copy.delete(copy.run("run")[0])
    copy.compact()
    copy.rename("run", "other")
    for path, want in ((db.path, [("run", 1), ("run", 2)]), (copy.path, [("other", 2)])):
        assert rollbook.open(path, index=url).sql("select run, length from episodes").fetchall() == want


def test_many_open_at_once(db, url):
    for name in "abc":
        write(db, name, lengths=(1, 2))
    script = f"import rollbook; print(len(rollbook.open({str(db.path)!r}, index={url!r}).episodes()))"
    with ThreadPoolExecutor(3) as pool:
        assert [done.stdout for done in pool.map(lambda _: python("-c", script), range(3))] == ["6\n"] * 3


def test_the_password_reaches_no_file_and_no_message(server, tmp_path):
    db = rollbook.open(tmp_path / "lab", index=server)
    db.record(Counter, "random", name="run", episodes=2, workers=2)
    rollbook.analysis.report(db, tmp_path / "report")
    shown = [repr(db), db._repr_html_(), repr(db.run("run").provenance), str(pickle.dumps(db))]
    for wrong in (server.replace("lab:", "nobody:"), server + "-missing", server.replace("@", "@x@")):
        with pytest.raises(rollbook.Error, match="index=") as refusal:
            rollbook.open(db.path, index=wrong).runs()
        shown += [str(refusal.value), str(refusal.value.__cause__)]
    stored = [path.read_bytes().decode("latin-1") for path in tmp_path.rglob("*") if path.is_file()]
    assert not [text for text in shown + stored if servers.PASSWORD in text]


def test_a_database_that_is_dropped_closes_its_connection(server, tmp_path):
    script = """if True:
        import gc, sys, rollbook
        db = rollbook.open(sys.argv[1], index=sys.argv[2])
        print(len(db.episodes()))
        del db
        gc.collect()
    """
    with rollbook.open(tmp_path / "lab") as db:
        write(db, lengths=(1, 2))
    done = python("-W", "always::ResourceWarning", "-c", script, db.path, server)
    assert (done.stdout, done.stderr) == ("2\n", "")


def test_an_index_that_is_not_a_url_is_refused(tmp_path):
    with pytest.raises(rollbook.Error, match="index="):
        rollbook.open(tmp_path / "lab", index="nonsense")
