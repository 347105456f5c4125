"""Runs the broker as a child process, starts it again if it dies, and tells it whom to block."""

import logging
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from edgefleet_common.durable import make_folder, write_durably
from edgefleet_common.errors import EdgefleetError
from edgefleet_server.mqtt import mosquitto
from edgefleet_server.settings import MANAGED_BROKERS, Settings

log = logging.getLogger(__name__)

FOLDER = "broker"
REVOKED_FILE = "revoked"
GET_MOSQUITTO = "Install Mosquitto (apt install mosquitto)"
# Mosquitto forgets a signal that comes while it reads its rules, so each is sent again this late.
REMINDER_SECONDS = (1, 10)


class Broker:
    """The broker's process and its files. For the operator's own broker, only the files."""

    def __init__(self, data: Path, settings: Settings) -> None:
        self._folder = data / FOLDER
        self._settings = settings
        self.kind, self._command = _choose(settings)
        self._process: subprocess.Popen[bytes] | None = None
        self._reminders: list[float] = []
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._supervise, name="broker")
        self.log = self._folder / "log"
        make_folder(self._folder, 0o700)

    def start(self) -> None:
        config = mosquitto.configuration(self._settings)
        write_durably(self._folder / mosquitto.CONFIG_FILE, config.encode())
        if self._command:
            self._thread.start()

    def block(self, devices: Sequence[str]) -> None:
        rules = mosquitto.access_rules(self._settings.client_names, devices)
        write_durably(self._folder / mosquitto.ACL_FILE, rules.encode())
        write_durably(self._folder / REVOKED_FILE, "\n".join(devices).encode())
        self._signal(signal.SIGHUP)
        self._reminders = [time.monotonic() + delay for delay in REMINDER_SECONDS]

    def restart(self) -> None:
        """Restarts the broker, which also ends connections made under the old certificates."""
        self._signal(signal.SIGKILL)  # It holds nothing that matters.

    def close(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()

    def _signal(self, number: int) -> None:
        if self._process:
            self._process.send_signal(number)

    def _remind(self) -> None:
        if (due := self._reminders) and due[0] < time.monotonic():
            del due[0]
            self._signal(signal.SIGHUP)

    def _supervise(self) -> None:
        wrapper = [sys.executable, "-m", "edgefleet_server.mqtt.die_with_parent", str(os.getpid())]
        while not self._stopping.is_set():
            self._reminders = []  # A new process reads the rules anyway.
            with self.log.open("wb") as output:
                self._process = process = subprocess.Popen(
                    [*wrapper, *self._command],
                    cwd=self._folder,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,  # Ctrl-C is for the server, which then stops it.
                )
            while process.poll() is None and not self._stopping.wait(0.1):
                self._remind()
            process.kill()
            if process.wait() != -signal.SIGKILL:
                log.warning("The broker stopped, and will be started again. See %s.", self.log)
                self._stopping.wait(2)


def _choose(settings: Settings) -> tuple[str, list[str]]:
    if settings.broker not in MANAGED_BROKERS:
        return "external", []
    program = shutil.which("mosquitto", path=f"{os.environ.get('PATH', '')}:/usr/sbin")
    if program and settings.broker != "embedded":
        return "mosquitto", [program, "-c", mosquitto.CONFIG_FILE]
    if settings.broker == "mosquitto":
        raise EdgefleetError(f"Mosquitto is not installed. {GET_MOSQUITTO}, or use --broker auto.")
    if settings.websocket_port:
        raise EdgefleetError(f"The embedded broker has no WebSocket port. {GET_MOSQUITTO}.")
    if not settings.device_bind:
        raise EdgefleetError(
            f"The embedded broker is safe on loopback only. {GET_MOSQUITTO} and use --broker auto, "
            "or name your own with --broker mqtts://HOST:PORT."
        )
    module = [sys.executable, "-m", "edgefleet_server.mqtt.embedded"]
    return "embedded", [*module, settings.device_bind, str(settings.mqtt_port)]
