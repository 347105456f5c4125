"""The commands that work whether or not the daemon runs. With it, they travel by its socket."""

import os
import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from agent.config import Config
from agent.core import Settings, log
from agent.device import Device
from agent.link.link import Link
from agent.link.reporter import Reporter
from agent.monitoring.benchmark import measure_all
from agent.state.identity import NotEnrolledError, identity_record
from agent.state.journal import State, state_record
from agent.status import describe_model
from device_targets.errors import EdgefleetError
from ota.durable import write_durably
from ota.lock import owning

SOCKET = "control.sock"
MAX_REQUEST_BYTES = 16 * 1024

Document = dict[str, Any]


@dataclass(frozen=True)
class Commands:
    device: Device
    link: Link | None  # None without the daemon.

    def run(self, command: str, argument: str) -> Document:
        device = self.device
        match command:
            case "install":
                name, installed = device.install_bundle(Path(argument))
            case "rollback":
                name, installed = argument, device.roll_back(argument)
            case "report":
                reporter = self.link.reporter if self.link else Reporter(device)
                data, records = reporter.field_report(live=self.link is not None)
                write_durably(Path(argument), data)
                return {"file": argument, "records": records}
            case "bench":
                if self.link is None:
                    device.keeper.tend()
                return {"models": msgspec.to_builtins(measure_all(device.core))}
            case "status" if self.link:
                identity = device.membership.identity
                who = {"name": identity.name, "id": identity.device, "running": True}
                return who | {"connection": self.link.state, "models": device.statuses()}
            case _:
                raise EdgefleetError(f"The running agent cannot {command}. Restart it.")
        return {"model": name, "version": installed.version, "target": installed.target}


def run_command(config: Config, command: str, argument: str = "") -> Document:
    folder = config.folder
    identity = identity_record(folder).load()
    if identity is None or not identity.device:
        raise NotEnrolledError(folder)
    with suppress(FileNotFoundError, ConnectionRefusedError):
        return _ask_daemon(folder, command, argument)
    if command == "status":  # Without the lock, so that looking never stops an agent from starting.
        models = (state_record(folder).load() or State()).models
        statuses = {name: describe_model(model, None) for name, model in models.items()}
        who = {"name": identity.name, "id": identity.device, "running": False}
        return who | {"connection": "offline", "models": msgspec.to_builtins(statuses)}
    with owning(folder, "agent"):
        device = Device(folder, Settings.of(config))
        try:
            result = Commands(device, None).run(command, argument)
            if not device.core.journal.catch_up():
                raise EdgefleetError(f"Cannot write to {folder}. Is the disk full or read-only?")
            return result
        finally:
            device.close()


@contextmanager
def listening(folder: Path, commands: Commands) -> Iterator[None]:
    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            request = msgspec.json.decode(
                self.rfile.readline(MAX_REQUEST_BYTES), type=tuple[str, str]
            )
            try:
                reply = {"result": commands.run(*request)}
            except (EdgefleetError, OSError) as error:
                code, status = getattr(error, "code", "disk"), getattr(error, "exit_status", 1)
                reply = {"error": {"code": code, "message": str(error), "status": status}}
            self.wfile.write(msgspec.json.encode(reply))

    try:
        (folder / SOCKET).unlink(missing_ok=True)
        with _short_path(folder) as path:
            server = socketserver.ThreadingUnixStreamServer(path, Handler)
        (folder / SOCKET).chmod(0o600)
    except OSError as error:
        log.warning("Local commands cannot reach this agent: %s", error)
        yield
        return
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, name="commands", daemon=True).start()
    with server:
        try:
            yield
        finally:
            server.shutdown()


def _ask_daemon(folder: Path, command: str, argument: str) -> Document:
    with socket.socket(socket.AF_UNIX) as link, _short_path(folder) as path:
        link.connect(path)
        link.sendall(msgspec.json.encode([command, argument]) + b"\n")
        with link.makefile("rb") as stream:
            data = stream.read()
    if not data:
        raise EdgefleetError("The agent stopped before it answered. See its log.")
    reply: dict[str, Document] = msgspec.json.decode(data)
    if told := reply.get("error"):
        error = EdgefleetError(told["message"])
        error.code, error.exit_status = told["code"], told["status"]
        raise error
    return reply["result"]


@contextmanager
def _short_path(folder: Path) -> Iterator[str]:
    """A socket's path may have only 107 bytes, and the folder's may be longer."""
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/{SOCKET}"
    finally:
        os.close(descriptor)
