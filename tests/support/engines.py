"""A real PostgreSQL and a real S3 server, SeaweedFS, on loopback."""

import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import boto3
import httpx
import psutil
import psycopg
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.waiting import eventually

PASSWORD = "p%40ss%2Fword"  # As it stands in a URL.
CREDENTIALS = {"AWS_ACCESS_KEY_ID": "test-key", "AWS_SECRET_ACCESS_KEY": "test-secret"}
BUCKET = "models"


def free_ports(count):
    """Below those that the system hands out, so that none is taken while its server is stopped."""
    ports = []
    for port in range(10_000 + os.getpid() % 1000 * 20, 32_000):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
        if len(ports) == count:
            break
    return ports


def postgres_programs():
    found = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))]
    return next((Path(it).resolve().parent for it in found if it), None)


class Engine:
    stop_signal, leaves_children = signal.SIGTERM, False

    def __init__(self):
        self._scratch = tempfile.TemporaryDirectory()  # Pytest's is closed to other users.
        self.folder, self._numbers, self._process = (
            Path(self._scratch.name),
            itertools.count(),
            None,
        )

    def __enter__(self):
        with ExitStack() as stack:
            stack.callback(self.close)
            self.start()
            stack.pop_all()
        return self

    def __exit__(self, *_):
        self.close()

    def start(self):
        with (self.folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                list(map(str, self.command)), cwd=self.folder, stdout=log, stderr=log
            )
        eventually(self._is_up, 120)

    @property
    def pid(self):
        return self._process.pid

    def stop(self):
        if self._process and self._process.poll() is None:
            children = psutil.Process(self.pid).children(recursive=True)
            self._process.send_signal(self.stop_signal)
            self._process.wait()
            for child in children if self.leaves_children else ():
                with suppress(psutil.NoSuchProcess):
                    child.kill()

    def close(self):
        self.stop()
        self._scratch.cleanup()

    def _is_up(self):
        assert self._process.poll() is None, (self.folder / "log").read_text()
        with suppress(psycopg.OperationalError, BotoCoreError, ClientError, httpx.TransportError):
            return self.answers()


class Postgres(Engine):
    stop_signal = signal.SIGQUIT  # No shutdown: as a crash, to its clients.

    def __init__(self, programs):
        super().__init__()
        (port,) = free_ports(1)
        self._server = f"postgresql://fleet:{PASSWORD}@127.0.0.1:{port}"
        (self.folder / "password").write_text("p@ss/word")
        run = []
        if os.geteuid() == 0:  # It refuses to run as root.
            shutil.chown(self.folder, "nobody")
            run = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
        # A locale that sorts otherwise than SQLite does, as most operators' will.
        options = "-D data -U fleet -A scram-sha-256 --pwfile password -N -E UTF8 --locale C "
        options += "--locale-provider icu --icu-locale en"
        subprocess.run(
            [*run, programs / "initdb", *options.split()],
            cwd=self.folder,
            check=True,
            capture_output=True,
        )
        self.command = [*run, programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-k", ""]
        self.command += ["-p", port]

    def answers(self):
        with psycopg.connect(f"{self._server}/postgres"):
            return True

    def new(self):
        """The settings for an empty database."""
        name = f"fleet{next(self._numbers)}"
        with psycopg.connect(f"{self._server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return {"database": f"{self._server}/{name}"}


class S3(Engine):
    stop_signal = signal.SIGKILL

    def __init__(self, program):
        super().__init__()
        key, secret = CREDENTIALS.values()
        identity = {"name": "fleet", "actions": ["Admin", "Read", "Write", "List"]}
        identity["credentials"] = [{"accessKey": key, "secretKey": secret}]
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        names = [
            f"{part}.port{kind}"
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        ]
        ports = dict(zip(names, free_ports(len(names)), strict=True))
        options = (
            "server -dir=. -ip=127.0.0.1 -master.telemetry=false -master.peers=none "
            "-master.volumeSizeLimitMB=256 -volume.max=32 -filer.localSocket=filer.sock "
            "-s3 -s3.config=s3.json -s3.port.iceberg=0 -s3.localSocket=s3.sock"
        )
        self.command = [program, *options.split(), *(f"-{k}={v}" for k, v in ports.items())]
        self.endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        self.client = boto3.Session(key, secret).client(
            "s3", endpoint_url=self.endpoint, config=Config(retries={"total_max_attempts": 1})
        )

    def answers(self):
        if not self.client.list_buckets()["Buckets"]:
            self.client.create_bucket(Bucket=BUCKET)
        self.client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(2**20))
        return self.client.get_object(Bucket=BUCKET, Key="ready")["Body"].read()

    def new(self):
        """The settings for an empty prefix."""
        storage = f"s3://{BUCKET}/fleets/{next(self._numbers)}"
        return {"storage": storage, "s3_endpoint": self.endpoint}

    def keys(self, settings):
        """By the last part of each."""
        prefix = settings["storage"].removeprefix(f"s3://{BUCKET}/") + "/"
        found = self.client.list_objects_v2(Bucket=BUCKET, Prefix=prefix).get("Contents", ())
        return {it["Key"].removeprefix(prefix): it["Key"] for it in found}


@pytest.fixture(scope="session")
def postgres(require):
    with Postgres(require(postgres_programs(), "PostgreSQL")) as engine:
        yield engine


@pytest.fixture(scope="session")
def s3(require):
    side = Path(sys.prefix, "side/seaweedfs/bin")
    weed = require(shutil.which("weed") or shutil.which("weed", path=side), "SeaweedFS")
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name, value in CREDENTIALS.items():
            patch.setenv(name, value)
        yield stack.enter_context(S3(weed))
