"""Runs a server and its agents as real processes on this machine, until the demo ends."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import httpx

from edgefleet.client import Client
from edgefleet_agent.state.sealing import tpm
from edgefleet_common.errors import EdgefleetError
from edgefleet_server.governance.access import ADMIN_FILE

T = TypeVar("T")
TIMEOUT_SECONDS = 120


class LocalFleet:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.token_file = folder / "server" / ADMIN_FILE
        self.agents: dict[str, str] = {}  # Each one's URL.
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def start_server(self) -> Client:
        """Starts the server: on free ports the first time, and then on the same ones."""
        first = not self.token_file.exists()
        ports = ["--port", "0", "--enroll-port", "0", "--mqtt-port", "0"] * first
        self._start("server", "edgefleet", "server", "--data", str(self.token_file.parent), *ports)
        return Client(self._address_of("server"), self.token_file.read_text())

    def stop_server(self) -> None:
        """Stops the server, and with it the broker."""
        self._stop("server")

    def start_agents(
        self, token: str, stand_ins: dict[str, str | None], configs: dict[str, Path]
    ) -> None:
        for name, target in stand_ins.items():
            common = [
                "--state",
                str(self.folder / name),
                *(["--stand-in", target] if target else []),
            ]
            enroll = [
                sys.executable,
                "-m",
                "edgefleet_agent.cli",
                "enroll",
                token,
                "--name",
                name,
                *common,
            ]
            done = subprocess.run(enroll, capture_output=True, text=True, env=_environment())
            if done.returncode:
                raise EdgefleetError(f"{name} could not enrol. {done.stderr}")
            run = ["run", "--port", "0", "--threads", "1", "--heartbeat", "2s", *common]
            run += ["--config", str(configs[name])] if name in configs else []
            self._start(name, "edgefleet_agent.cli", *run)
        self.agents = {name: self._address_of(name) for name in stand_ins}

    def predict(self, agent: str, model: str, photo: Path) -> dict[str, Any]:
        url = f"{self.agents[agent]}/v1/models/{model}/predict"
        reply = httpx.post(url, content=photo.read_bytes(), timeout=60, trust_env=False)
        if not reply.is_success:
            raise EdgefleetError(f"{agent} did not answer: {reply.text}")
        return dict(reply.json())

    def close(self) -> None:
        for name in reversed(list(self._processes)):
            self._stop(name)

    def _start(self, name: str, module: str, *arguments: str) -> None:
        tether = [sys.executable, "-m", "edgefleet_server.mqtt.die_with_parent", str(os.getpid())]
        with (self.folder / f"{name}.log").open("wb") as log:
            self._processes[name] = subprocess.Popen(
                [*tether, sys.executable, "-m", module, *arguments],
                cwd=self.folder,
                env=_environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the demo, which then stops them in order.
            )

    def _stop(self, name: str) -> None:
        process = self._processes.pop(name)
        process.terminate()
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()

    def _address_of(self, name: str) -> str:
        def check() -> re.Match[str] | None:
            log = (self.folder / f"{name}.log").read_text(errors="replace")
            if self._processes[name].poll() is not None:
                raise EdgefleetError(f"{name} stopped:\n{log}")
            return re.search(r"(?:ready at|serving on) (http://\S+)\s", log)

        return wait_until(check, f"{name} to start")[1]


def wait_until(check: Callable[[], T | None], what: str) -> T:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (found := check()):
        if time.monotonic() > deadline:
            raise EdgefleetError(f"Gave up waiting for {what}.")
        time.sleep(0.1)
    return found


def _environment() -> dict[str, str]:
    """The demo's devices leave this machine's TPM alone."""
    return os.environ | {tpm.VARIABLE: tpm.NO_TPM}
