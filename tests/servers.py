"""Real servers, started on loopback for the length of a test module."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from support import program

PASSWORD = "pa55-w0rd-of-the-test"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in sockets]


@contextlib.contextmanager
def running(command, log, ready, **options):
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, **options) as process:
        try:
            deadline = time.monotonic() + 90
            while not ready():
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
                time.sleep(0.2)
            yield
        finally:
            process.send_signal(3 if "postgres" in str(command[0]) else 9)  # SIGQUIT has it end its children.


@contextlib.contextmanager
def postgresql():
    """Yields a URL with a password."""
    binaries = Path(program("initdb", *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")))).resolve().parent
    [port] = free_ports(1)
    with tempfile.TemporaryDirectory() as temporary:
        folder, user = Path(temporary), "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.
        (folder / "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, user)
        create = [binaries / "initdb", "-D", "data", "-U", "lab", "-A", "scram-sha-256", "--pwfile=password", "-N"]
        subprocess.run(create, cwd=folder, user=user, check=True, capture_output=True)
        serve = [binaries / "postgres", "-D", "data", "-F", "-h", "127.0.0.1", "-p", str(port), "-k", ""]
        ask = [binaries / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port)]
        with running(serve, folder / "log", lambda: not subprocess.run(ask).returncode, cwd=folder, user=user):
            yield f"postgresql://lab:{PASSWORD}@127.0.0.1:{port}/postgres"


@contextlib.contextmanager
def s3(folder):
    """Yields the environment variables that lead a client to a server with the bucket "lab"."""
    import s3fs

    weed = program("weed")
    services = [f"{name}.port{kind}" for name in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(services, free_ports(len(services)), strict=True))
    keys = {"accessKey": "dummy", "secretKey": PASSWORD}
    identity = {"name": "lab", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [weed, "server", "-s3", "-dir=.", "-s3.config=s3.json", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += [f"-{service}={port}" for service, port in ports.items()]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256", "-volume.max=50"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    client = s3fs.S3FileSystem(key="dummy", secret=PASSWORD, endpoint_url=endpoint, skip_instance_cache=True)

    def ready():
        with contextlib.suppress(OSError):
            socket.create_connection(("127.0.0.1", ports["s3.port"])).close()
            client.makedirs("lab", exist_ok=True)
            client.pipe_file("lab/ready", b"x" * 100_000)
            return True

    with running(command, folder / "log", ready, cwd=folder):
        yield {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
