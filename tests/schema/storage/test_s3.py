"""Databases under an s3:// prefix, on a real server."""

import io
import secrets
import threading

import httpx
import numpy as np
import pytest
import s3fs
from aiobotocore.httpsession import AIOHTTPSession
from botocore.exceptions import ConnectionClosedError
from PIL import Image

import rollbook
import servers
from support import Counter, assert_same, assert_same_runs, contents, data_warnings, python, shards, write
from viewing import serving


@pytest.fixture(scope="module", autouse=True)
def server(tmp_path_factory):
    with servers.s3(tmp_path_factory.mktemp("s3")) as variables, pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        yield


@pytest.fixture
def remote():
    with rollbook.open(f"s3://lab/team/{secrets.token_hex(4)} é") as database:
        yield database


@pytest.fixture
def client():
    return s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A database with one shard of over 128 MB."""
    noise = np.random.default_rng(0).integers(0, 256, (44, 1024, 1024, 3), np.uint8)
    with rollbook.open(tmp_path_factory.mktemp("large")) as database:
        write(database, lengths=[43], frame=lambda _: noise)
        yield database


@pytest.fixture
def fetched(monkeypatch):
    """The path and size of everything that is downloaded."""
    log, download = [], s3fs.S3FileSystem._cat_file

    async def counting(self, path, *args, **kwargs):
        log.append((path, len(data := await download(self, path, *args, **kwargs))))
        return data

    monkeypatch.setattr(s3fs.S3FileSystem, "_cat_file", counting)
    monkeypatch.setenv("AWS_SDK_UA_APP_ID", secrets.token_hex(4))  # Other settings make a new client.
    return log


def test_recording_and_analysis_equal_those_on_disk(remote, db, tmp_path):
    options = {"episodes": 4, "seed": 0, "name": "cart", "frames": 1, "constants": {"c": np.arange(3)}}
    there = remote.record("CartPole-v1", "random", workers=2, **options)
    assert_same_runs(there, db.record("CartPole-v1", "random", **options))
    query = "select episode, t, observation, action from steps order by all"
    assert remote.sql(query).fetchall() == db.sql(query).fetchall() and there.constants["c"].tolist() == [0, 1, 2]
    videos = [rollbook.analysis.video(one.run("cart")[0], tmp_path / f"{id(one)}.gif") for one in (remote, db)]
    assert videos[0].read_bytes() == videos[1].read_bytes()
    assert "cart" in rollbook.analysis.report(remote, tmp_path / "report").read_text(encoding="utf-8")
    assert "cart" in python("-m", "rollbook", "ls", remote.path).stdout


def test_the_viewer_serves_a_prefix(remote, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    write(remote, frame=lambda n: np.full((n + 1, 4, 4, 3), 9, np.uint8))
    with serving(remote.path) as address, httpx.Client(trust_env=False, timeout=120) as client:
        client.base_url = client.get(address).url.copy_with(query=None)
        header = client.get("api/episode?run=run&episode=0").json()
        [(_, [key])] = header["views"][0]["choices"]
        picture = client.get(f"{header['base']}/pictures-{key}?rows=1").content
        assert Image.open(io.BytesIO(picture)).getcolors() == [(16, (9, 9, 9))]
        write(remote, "later")
        assert client.get("api/site").json()["runs"] == ["run", "later"]
        assert client.get("api/sql?q=select sum(reward) from steps").json()["rows"] == [["6.0"]]


@pytest.mark.parametrize("mode", ["legacy", "standard"])
def test_an_upload_that_is_retried_changes_no_episode(remote, db, monkeypatch, mode):
    """The client waits a random time before it tries again, while the second episode is being recorded."""
    send, second, puts, retried = AIOHTTPSession.send, threading.Event(), [], threading.Event()

    async def fail_first_upload(self, request):
        if request.method == "PUT" and "episodes" in request.url:
            puts.append(request)
            if len(puts) == 1:
                second.wait(60)
                raise ConnectionClosedError(endpoint_url=request.url)
            retried.set()
        return await send(self, request)

    def policy(observation, context):
        if context.t == 0 and started.setdefault("first", context.memory) is not context.memory:
            second.set()
            assert retried.wait(60)
        return rollbook.Decision(0, draw=context.rng.random())

    started = {}
    monkeypatch.setattr(AIOHTTPSession, "send", fail_first_upload)
    monkeypatch.setenv("AWS_RETRY_MODE", mode)
    run = remote.record(Counter, policy, episodes=2, seed=7, flush_every=0.01)
    assert_same_runs(run, db.record(Counter, policy, episodes=2, seed=7))


@pytest.mark.parametrize(
    ("method", "query"), [("PUT", "partNumber=2"), ("PUT", "partNumber=3"), ("POST", "uploadId")], ids=str
)
def test_a_large_upload_that_fails_leaves_no_parts_on_the_server(remote, large, client, monkeypatch, method, query):
    send, refused = AIOHTTPSession.send, []

    async def failing(self, request):
        if request.method == method and query in request.url:
            refused.append(request.url)
            raise PermissionError("not now")
        return await send(self, request)

    with monkeypatch.context() as patch, pytest.raises(rollbook.Error, match=r"cannot write to .*not now"):
        patch.setattr(AIOHTTPSession, "send", failing)
        remote.merge(large)
    assert refused and client.list_multipart_uploads("lab") == [] and len(remote.run("run")) == 0
    remote.merge(large)
    assert_same_runs(remote.run("run"), large.run("run"))


def test_maintenance_commands_work_as_on_disk(remote, db, tmp_path):
    for count in (1, 2, 3):
        run = remote.record(Counter, "random", episodes=count, seed=0, name="run", resume=True)
    remote.derive(run, lambda observation: 1, name="one")
    remote.render(run[0], Counter)
    remote.delete([run[1], write(remote, "doomed")])
    remote.rename(run, "new")
    remote.tag(run, lr=0.1)
    before = contents(remote)
    remote.compact()
    db.merge(remote)
    back = rollbook.open(remote.path + "-back")
    back.merge(db)
    assert contents(remote) == contents(db) == contents(back) == before and list(before) == [("new", 0), ("new", 2)]
    assert remote.verify() == [] and back.run("new").tags == {"lr": 0.1}


def test_only_what_is_needed_is_fetched(remote, fetched):
    noise = np.random.default_rng(0).integers(0, 256, (41, 128, 128, 3), np.uint8)
    wanted, other = write(remote, lengths=[40] * 10, frame=lambda _: noise), write(remote, "other")
    remote.runs()

    def downloads(work):
        remote.close()
        fetched.clear()
        work(rollbook.open(remote.path))
        return [(path, size) for path, size in fetched if path.endswith(".h5")]

    assert downloads(lambda db: db.sql("from episodes").fetchall()) == []
    steps = downloads(lambda db: db.sql("select sum(reward) from steps", runs="run").fetchall())
    assert 0 < sum(size for _, size in steps) < noise.nbytes and not [path for path, _ in steps if other.id in path]
    frames = downloads(lambda db: assert_same(db.run(wanted.id)[4]["frame"], noise))
    assert noise.nbytes < sum(size for _, size in frames) < 3.5 * noise.nbytes


def test_more_shards_than_one_page_of_a_listing(remote, db, client):
    with db.writer("many") as writer:
        for number in range(1005):
            writer.add_episode([0, 1], [0], [float(number)], terminated=True, truncated=False)
            writer._run_writer.flush()
    assert len(shards(db)) > 1000
    client.put(f"{db.path}/", f"{remote.path}/", recursive=True)
    assert remote.sql("select count(*), sum(total_reward) from episodes").fetchall() == [(1005, 1005 * 1004 / 2)]


def test_a_damaged_object_is_named_and_the_rest_is_readable(remote, client):
    harmed, _ = write(remote, "harmed"), write(remote, "whole")
    [path] = client.glob(f"{remote.path}/runs/{harmed.id}/episodes-*.h5", detail=False)[:1]
    client.pipe_file(path, client.cat_file(path)[:2000])
    with data_warnings() as warned:
        assert ("whole",) in remote.sql("select run from episodes").fetchall()
    name = path.rpartition("/")[2]
    assert name in str(warned[0].message) and name in remote.verify()[0]


def test_mistakes_are_messages_without_the_secret(remote, monkeypatch):
    with pytest.raises(rollbook.Error, match="no rollbook database"):
        remote.runs()
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "nobody")
    with pytest.raises(rollbook.Error, match="AWS credentials") as refusal:
        write(rollbook.open(remote.path))
    assert servers.PASSWORD not in str(refusal.value)


def test_notes_and_a_job_run_again(remote, tmp_path):
    for attempt in ("first", "second"):
        node = rollbook.open(tmp_path / attempt)
        node.record(Counter, "random", seed=0, name="job", part=(0, 1))
        remote.merge(node)
        remote.note(remote.run("job")[0], attempt, step=1)
        assert [note["text"] for note in remote.run("job")[0]._notes()] == [attempt]
        remote.annotate("job", **{attempt: 1.5})
        remote.compact()
        assert remote.run("job")[0].annotations == {attempt: 1.5}
        remote.delete("job")


@pytest.mark.filterwarnings("ignore::rollbook.DataWarning")
def test_a_camera_that_is_stored_as_packets(remote, db, tmp_path):
    db.record("CartPole-v1", "random", seed=0, frames=True, max_steps=5)
    source = db.export(tmp_path / "dataset", format="lerobot")
    here, there = db.import_(source), remote.copy(remote.import_(source), name="cut", start=1)
    assert_same(*(run[0].read("observation.images.frame", t, t + 3) for run, t in ((there, 0), (here, 1))))
