"""The two commands as real processes, as users run them."""

import json
import os
import re
import subprocess
import sys
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from edgefleet_agent.state.sealing.memory_folder import MemoryFolders
from tests.support.releases import MODEL, RED, SIDE
from tests.support.waiting import eventually

OPERATOR = [sys.executable, "-m", "edgefleet"]
AGENT = [sys.executable, "-m", "edgefleet_agent.cli"]


def call(program, *arguments, env=None, status=0, **options):
    done = subprocess.run(
        [*program, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        **{"stdin": subprocess.DEVNULL} if "input" not in options else {},
        **options,
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def call_json(program, *arguments, **options):
    return json.loads(call(program, *arguments, "--json", **options).stdout)


class Daemon:
    def __init__(self, command, log, env=None):
        self._command, self._log, self.env = list(map(str, command)), Path(log), env or {}
        self.process = None

    def start(self, *more, wait=True, seconds=60):
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*self._command, *map(str, more)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | self.env,
            )
        if wait:
            self.url = eventually(self._announced, seconds)[1]
        return self

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def family(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.terminate()
            assert self.process.wait(30) == 0, self.log

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def kill_family(self):
        """A child that a test has suspended would outlive its parent."""
        is_running = self.process and self.process.poll() is None
        children = self.family()[1:] if is_running else []
        self.kill()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()

    def _announced(self):
        assert self.process.poll() is None, self.log
        return re.search(r"(?:ready at|serving on) (https?://\S+)\s", self.log)


class AgentProcess(Daemon):
    def __init__(self, folder, env=None, log=None, program=AGENT):
        run = ["run", "--state", folder, "--port", 0, "--threads", 1, "--heartbeat", "0.5s"]
        super().__init__([*program, *run], log or f"{folder}.log", env)
        self.folder = folder
        self.http = httpx.Client(timeout=60, trust_env=False, verify=False)

    def kill_family(self):
        super().kill_family()
        MemoryFolders(Path(self.folder)).clear()

    def workers(self):
        """Oldest first."""
        found = []
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                found += [process] * ("edgefleet_agent.serving.worker_main" in process.cmdline())
        return sorted(found, key=psutil.Process.create_time)

    def post(self, data=RED, model=MODEL, **options):
        return self.http.post(f"{self.url}/v1/models/{model}/predict", content=data, **options)

    def infer(self, name="image", path=MODEL, batch=1):
        """Posts red pictures to /v2."""
        data = ([1] * SIDE**2 + [0] * 2 * SIDE**2) * batch
        given = {"name": name, "shape": [batch, 3, SIDE, SIDE], "datatype": "FP32", "data": data}
        return self.http.post(f"{self.url}/v2/models/{path}/infer", json={"inputs": [given]})

    def serves(self):
        reply = self.post()
        assert reply.status_code == 200, reply.text
        assert reply.json()["predictions"][0]["label"] == "red"
        return reply.json()["version"]


class Traffic:
    """Asks without a pause, and counts the versions that answered and whatever went wrong."""

    def __init__(self, ask, threads=2):
        self.answers, self.failures = Counter(), []
        self._ask, self._stop = ask, threading.Event()
        self._threads = [threading.Thread(target=self._run) for _ in range(threads)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def _run(self):
        while not self._stop.wait(0.005):
            try:
                self.answers[self._ask()] += 1
            except Exception as error:  # noqa: BLE001 - Every failure counts.
                self.failures.append(error)
