"""Who may use the server, what its queries may do, and that it changes nothing."""

import http.server
import io
import signal
import socket
import subprocess
import sys
import threading

import httpx
import numpy as np
import pytest
from PIL import Image

import rollbook
from rollbook.analysis.web.server.app import Server
from rollbook.analysis.web.server.queries import Limits
from support import LAPTOP, shards, write
from viewing import serving, signed_in

pytestmark = pytest.mark.filterwarnings("ignore::rollbook.DataWarning")  # As in `rollbook serve`.
NOISE = np.random.default_rng(0).integers(256, size=(4, 900, 40, 3), dtype=np.uint8)
ENDLESS = "select sleep_ms(600000)"


def error_of(client, query, route="api/sql"):
    response = client.get(route, params={"q": query})
    assert response.status_code == 400, response.text
    return response.json()["error"]


def first_picture(client, run):
    header = client.get("api/episode", params={"run": run, "episode": 0}).raise_for_status().json()
    [(_, [key])] = header["views"][0]["choices"]
    return client.get(f"{header['base']}/pictures-{key}?rows=0")


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A database, and a client of its viewer."""
    folder = tmp_path_factory.mktemp("guards")
    with rollbook.open(folder / "lab") as db, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        write(db, frame=lambda _: NOISE, said=lambda _: ["=cmd()", "-2", 'a,"b"\n'], reward=lambda n: -np.ones(n))
        limits = Limits(seconds=20, memory_bytes=200 << 20, shown_rows=5, downloaded_rows=8, at_once=2)
        with serving(db.path, limits) as address:
            yield db, signed_in(address)


def test_every_route_needs_the_token_and_a_known_host(lab):
    _, client = lab
    base = client.get("api/episode?run=run&episode=0").json()["base"]
    [token] = client.cookies.values()
    routes = ["", "static/app.js", "api/site", "api/overview", "api/episodes", "api/sql?q=select 1", "api/sql.csv"]
    with httpx.Client(base_url=client.base_url, trust_env=False) as stranger:
        for route in [*routes, "api/comparison", "api/episode?run=run&episode=0", f"{base}/video", "missing"]:
            refused = stranger.get(route)
            assert refused.status_code == 403 and "rollbook serve" in refused.text and token not in refused.text
        for wrong in ("", token[:-1], "é"):
            assert stranger.get("", params={"token": wrong}).status_code == 403
        for host, status in (("other.example", 403), ("127.0.0.1.other.example:80", 403), ("localhost:9", 200)):
            assert stranger.get("", params={"token": token}, headers={"Host": host}).status_code == status
    assert client.get("api/site", headers={"Host": f"other.example:{client.base_url.port}"}).status_code == 403
    assert client.post("api/site").status_code == 405
    assert client.get("static/%2e%2e/report.py").status_code == 404


def test_queries_only_read_the_tables(lab, tmp_path):
    db, client = lab
    private, requests = tmp_path / "private.csv", []
    private.write_text("word\nhidden\n")

    class Listener(http.server.BaseHTTPRequestHandler):
        def handle(self):
            requests.append(self.client_address)

    with http.server.HTTPServer(("127.0.0.1", 0), Listener) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.01,)).start()
        try:
            for query in (
                f"copy (select 1) to '{tmp_path}/out.csv'",
                f"explain analyze copy (select 1) to '{tmp_path}/out.csv'",
                f"attach '{tmp_path}/new.db'",
                "create table kept as select 1",
                "select 1; drop macro entropy_of",
                "set memory_limit = '9GB'",
                "pragma enable_profiling",
                "from enable_logging()",
                "from query('from enable_logging()')",
                "describe from enable_logging()",
                "with checkpoint(a) as (from enable_logging()) from checkpoint",
                "select 1 where 'a' glob ((from runs, lateral enable_logging() select 'a'))",
                'from system.main."Enable_Logging" /* */ ()',
                "from 'enable_logging'()",
                "from $$enable_logging$$()",
                "from `enable_logging`()",
                'from U&"enable\\005flogging"()',
                "from histogram('enable_logging()', success)",
                "pivot enable_logging() on success",
                "create table kept as pivot runs on run",
                f"copy (pivot runs on run) to '{tmp_path}/out.csv'",
                f"with written as (copy runs to '{tmp_path}/out.csv') from written",
                "pivot runs on run; drop macro entropy_of",
                "load json",
                f"from '{private}'",
                f"from read_text('{private}')",
                f"summarize '{private}'",
                f"from glob('{tmp_path}/*')",
                f"from 'http://127.0.0.1:{listener.server_port}/rows.csv'",
                "",
            ):
                assert "hidden" not in error_of(client, query)
            for where in (f"exists (from '{private}')", f"true)); copy (select 1) to '{tmp_path}/out.csv'; select ((1"):
                assert client.get("api/episodes", params={"where": where}).status_code == 400
        finally:
            listener.shutdown()
    assert not requests and [path.name for path in tmp_path.iterdir()] == ["private.csv"]
    query = "select entropy_of([1]), current_setting('lock_configuration'), year(created_at) > 2000 from runs"
    assert client.get("api/sql", params={"q": query}).json()["rows"] == [["0.0", "true", "true"]]
    for table in ("runs", "settings", "notes", "outcomes"):
        columns = client.get("api/sql", params={"q": f"from {table}"}).json()["columns"]
        assert [column["name"] for column in columns] == db.sql(f"from {table}").columns


def test_results_are_exact_and_text_stays_text(lab):
    _, client = lab
    text = client.get("api/sql.csv", params={"q": 'select said as "@a", reward, null from steps order by t'}).text
    assert text.splitlines() == ["'@a,reward,NULL", "'=cmd(),-1.0,", "'-2,-1.0,", '"a,""b""', '",-1.0,']
    query = "select 18446744073709551615::ubigint as n, 0.1::float as n, 'nan'::double"
    assert client.get("api/sql", params={"q": query}).json()["rows"] == [["18446744073709551615", "0.1", "nan"]]
    assert np.array_equal(Image.open(io.BytesIO(first_picture(client, "run").content)), NOISE[0])


def test_a_query_runs_as_it_is_typed(lab):
    _, client = lab
    pivot = "pivot episodes on run using first(total_reward) group by episode order by episode"
    for query, rows in {
        "select 1; -- note": [["1"]],
        "-- é\nselect 'query(', histogram(1)[1], [0.1::float, null];": [["query(", "1", "[0.1, null]"]],
        "select run from runs where run glob ('r*')": [["run"]],
        "with checkpoint(a) as (select 1) from checkpoint": [["1"]],
        pivot: [["0", "-3.0"]],
        f"select run from ({pivot}); -- note": [["-3.0"]],
    }.items():
        assert client.get("api/sql", params={"q": query}).json().get("rows") == rows, query
    for mistake in ("run::int from runs", "from from"):  # In running, and in parsing.
        for route in ("api/sql", "api/sql.csv"):
            assert f"LINE 3: {mistake}" in error_of(client, f"-- note\nselect 1,\n{mistake}", route)


def test_rows_and_memory_are_limited(lab):
    _, client = lab
    page = client.get("api/sql", params={"q": "from range(1000000000000)"}).json()
    assert page["rows"] == [[str(number)] for number in range(5)] and page["more"]
    assert "at most 8 rows" in error_of(client, "from range(9)", "api/sql.csv")
    assert "memory" in error_of(client, "select length(repeat('x', 1500000000))").lower()


def test_a_slow_query_is_stopped_and_holds_up_no_other_page(db, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write(db, frame=lambda _: NOISE)
    with serving(db.path, Limits(seconds=0.2)) as address:
        assert "limit of 0.2 seconds" in error_of(signed_in(address), ENDLESS)
    with serving(db.path, Limits(seconds=600, at_once=1)) as address:
        client = signed_in(address)
        request = f"GET /api/sql?{httpx.QueryParams(q=ENDLESS)}&{address.partition('?')[2]} HTTP/1.1\r\n"
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as waiting:
            waiting.sendall(f"{request}Host: localhost\r\n\r\n".encode())
            assert client.get("api/overview").is_success
            assert "running already" in error_of(client, "select 1")
            assert client.get("api/episodes").json()["total"] == 1 and first_picture(client, "run").is_success
        # A query that the browser has left gives up its place.
        assert any(client.get("api/sql?q=select 1").is_success for _ in range(10_000))


def test_a_download_has_the_bytes_that_the_command_prints(db, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name, ent in (("é", -0.5), ("-b", "auto")):
        write(db, name, tags={"ent": ent, "on": True}, value=lambda n: np.float32([0.1, np.nan, -np.inf]))
    query = "select *, tags.ent, -1.50, true from runs join steps using (run, run_id) order by run, t"
    with serving(db.path) as address:
        download = signed_in(address).get("api/sql.csv", params={"q": query}).content
    command = [sys.executable, "-m", "rollbook", "sql", db.path, query, "--format", "csv"]
    assert download == subprocess.check_output(command)
    assert b'"{""ent"": -0.5, ""on"": true}"' in download and download.endswith(b",-inf,-0.5,-1.50,true\n")


def test_a_damaged_shard_spoils_only_its_own_episodes(db):
    write(db, "bad", frame=lambda _: NOISE)
    [shard] = shards(db)
    write(db, "good", frame=lambda _: NOISE)
    content = bytearray(shard.read_bytes())
    content[content.index(NOISE[0].tobytes()[5000:5032])] ^= 1
    shard.write_bytes(content)
    with serving(db.path) as address:
        client = signed_in(address)
        assert shard.name in first_picture(client, "bad").json()["error"]
        assert client.get("api/episodes").json()["total"] == 2
        shard.write_bytes(content[:1000])
        assert shard.name in client.get("api/site").json()["notices"][0]
        assert first_picture(client, "good").is_success and client.get("api/overview").is_success
        assert [row["run"] for row in client.get("api/episodes").json()["rows"]] == ["good"]


def test_a_port_in_use_is_a_plain_error(lab):
    db, client = lab
    with pytest.raises(rollbook.Error, match="--port 0"):
        Server(db._catalog, "127.0.0.1", client.base_url.port)


def test_the_command_needs_no_torch_and_writes_nothing(db, tmp_path, monkeypatch):
    def files():
        return {path: path.stat().st_mtime_ns for path in db.path.rglob("*")}

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write(db, frame=lambda _: NOISE)
    db.close()
    before, script = files(), LAPTOP + "from rollbook.cli import main; main()"
    command = [sys.executable, "-c", script, "serve", db.path, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().strip()
            assert address.startswith("http://127.0.0.1:")
            client = signed_in(address)
            assert client.get("api/overview").is_success and first_picture(client, "run").is_success
            assert client.get("api/sql?q=select sum(reward) from steps").json()["rows"] == [["3.0"]]
        finally:
            server.send_signal(signal.SIGINT)
        assert "Traceback" not in server.stderr.read() and server.wait() == 0
    assert files() == before
