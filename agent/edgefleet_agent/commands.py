"""The commands that work whether or not the daemon runs. If it does, they use its socket."""

import logging
import os
import pwd
import socket
import socketserver
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal

import msgspec

from edgefleet_agent.bundle_install import install_bundle
from edgefleet_agent.config import Config
from edgefleet_agent.decisions import agent_orders
from edgefleet_agent.decisions.conversation import Reporter
from edgefleet_agent.decisions.device_state import State, recorded_status
from edgefleet_agent.decisions.installed_agents import InstalledAgents
from edgefleet_agent.device import Device
from edgefleet_agent.doctor.checks import check_sealing
from edgefleet_agent.doctor.doctor import become_owner_of, examine_stopped
from edgefleet_agent.link.link import Link
from edgefleet_agent.sealer import examine_sealing
from edgefleet_agent.selfupdate.records import agents_record
from edgefleet_agent.settings import Settings
from edgefleet_agent.state.identity import NotEnrolledError, identity_record
from edgefleet_agent.state.journal import state_record
from edgefleet_common.errors import EdgefleetError
from edgefleet_common.lock import owning
from edgefleet_ota.field_report import (
    MAX_REPORT_BYTES,
    FieldReport,
    encrypt_line,
    sign_report,
    sign_sample,
)
from edgefleet_ota.manifest import AGENT

log = logging.getLogger(__name__)

SOCKET = "control.sock"
UNENCRYPTED = "unencrypted"  # As the argument of `report`.
MAX_REQUEST_BYTES = 16 * 1024

Document = dict[str, Any]


@dataclass(frozen=True)
class Commands:
    device: Device
    link: Link | None  # None without the daemon.

    def run(self, command: str, argument: str, file: BinaryIO | None) -> Document:
        device = self.device
        models = device.journal.state.models
        match command:
            case "install" if file:
                # The old release must answer the labelled samples too.
                self._load(filter(device.samples.store.labelled, models))
                name, installed = install_bundle(device, file)
            case "rollback":
                name, installed = argument, device.roll_back(argument)
            case "report" if file:
                return self._write_report(file, encrypted=argument != UNENCRYPTED)
            case "bench":
                self._load(models)
                return {"models": msgspec.to_builtins(device.benchmarks.measure_all())}
            case "doctor" if link := self.link:
                link.ask_again()
                checks = device.doctor.examine(lambda: link.state)
                checks.append(check_sealing(device.sealer.protection()))
                return {"checks": msgspec.to_builtins(checks)}
            case "status" if self.link:
                identity = device.keystore.identity
                who = {"name": identity.name, "id": identity.device, "running": True}
                who["retired"] = device.journal.state.retired
                now: Document = {"connection": self.link.state, "models": device.statuses()}
                now["protection"] = device.sealer.protection()
                return who | now | {"agent": device.updater.status()}
            case _:
                raise EdgefleetError(f"The running agent cannot {command}. Restart it.")
        serving = name == AGENT or device.journal.state.models[name].current == installed
        return {
            "model": name,
            "version": installed.version,
            "target": installed.target,
            "serving": serving,
        }

    def _write_report(self, file: BinaryIO, *, encrypted: bool) -> Document:
        """Writes the status, telemetry and samples. They all stay until a receipt comes back."""
        (device := self.device).keystore.require()
        identity = device.keystore.identity
        device.monitor.spool_metrics()
        device.samples.collector.follow_settings()
        batch = device.spool.oldest(MAX_REPORT_BYTES // 2)
        heartbeat = device.settings.now.heartbeat_seconds
        reporter = self.link.reporter if self.link else Reporter(heartbeat)
        status = reporter.status("file", device.snapshot(live=bool(self.link)), with_hello=True)
        signer, clock = (identity.device, identity.key), int(time.time())
        authority = device.keystore.trust.fleet.authority

        def stored(line: bytes) -> bytes:
            return encrypt_line(line, authority) if encrypted else line

        file.write(stored(sign_report(FieldReport(status, batch, clock), *signer)))
        self._load(device.journal.state.models if device.samples.may_blur else ())
        count, problems = 0, list[str]()
        for sample, age in device.outgoing.all_waiting(problems):
            file.write(b"\n" + stored(sign_sample(sample, age, clock, *signer)))
            count += 1
        file.flush()
        withheld = {"withheld": len(problems), "reason": problems[0]} if problems else {}
        return {"records": len(batch.records), "samples": count} | withheld

    def _load(self, models: Iterable[str]) -> None:
        """A daemon has loaded them already."""
        for model in () if self.link else models:
            self.device.model(model).supervisor.run_once()


def run_command(
    config: Config, command: str, argument: str = "", file: BinaryIO | None = None
) -> Document:
    """Run a command in the daemon, or here if there is none.

    The caller opens any file, because the daemon's sandbox may hide it.
    """
    folder = config.folder
    with suppress(FileNotFoundError, ConnectionRefusedError):
        return _ask_daemon(folder, command, argument, file)
    if command == "doctor":
        become_owner_of(folder)
        vault, protection = examine_sealing(config)
        checks = [*examine_stopped(config, vault), check_sealing(protection)]
        return {"checks": msgspec.to_builtins(checks)}
    identity = identity_record(folder).load()
    if identity is None or not identity.device:
        raise NotEnrolledError(folder)
    if command == "status":  # Without the lock, so that looking never stops an agent from starting.
        state = state_record(folder).load() or State()
        statuses = {
            name: recorded_status(model)
            for name, model in state.models.items()
            if not model.order.remove
        }
        own = state.agent and agent_orders.agent_status(
            state.agent, agents_record(folder).load() or InstalledAgents()
        )
        who = {"name": identity.name, "id": identity.device, "running": False}
        who["retired"] = state.retired
        recorded: Document = msgspec.to_builtins(
            {"models": statuses, "agent": own, "protection": examine_sealing(config)[1]}
        )
        return who | {"connection": "offline"} | recorded
    with as_owner_of(folder), owning(folder, "agent"):
        device = Device(folder, Settings.of(config))
        try:
            device.sealer.unlock()
            result = Commands(device, None).run(command, argument, file)
            if not (device.journal.flush() and device.settings.flush()):
                raise EdgefleetError(f"Cannot write to {folder}. Is the disk full or read-only?")
            return result
        finally:
            device.close()


@contextmanager
def as_owner_of(folder: Path) -> Iterator[None]:
    """Let root act as the folder's owner, so that the daemon can read what it writes."""
    owner = folder.stat()
    if os.geteuid() != 0 or owner.st_uid == 0:
        yield
        return
    group, groups = os.getegid(), os.getgroups()
    with suppress(KeyError):  # One of them may open the TPM.
        os.initgroups(pwd.getpwuid(owner.st_uid).pw_name, owner.st_gid)
    os.setegid(owner.st_gid)
    os.seteuid(owner.st_uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(group)
        os.setgroups(groups)


@contextmanager
def listening(folder: Path, commands: Commands) -> Iterator[None]:
    """Take commands on the daemon's socket meanwhile."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            data, passed, _, _ = socket.recv_fds(self.request, MAX_REQUEST_BYTES, 1)
            try:
                command, argument = msgspec.json.decode(data, type=tuple[str, str])
                mode: Literal["rb", "wb"] = "wb" if command == "report" else "rb"
                with os.fdopen(passed[0], mode) if passed else nullcontext() as file:
                    reply = {"result": commands.run(command, argument, file)}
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


def _ask_daemon(folder: Path, command: str, argument: str, file: BinaryIO | None) -> Document:
    with socket.socket(socket.AF_UNIX) as link, _short_path(folder) as path:
        link.connect(path)
        socket.send_fds(
            link, [msgspec.json.encode([command, argument])], [file.fileno()] if file else []
        )
        with link.makefile("rb") as stream:
            data = stream.read()
    if not data:
        raise EdgefleetError("The agent stopped before it answered. See its log.")
    reply: dict[str, Document] = msgspec.json.decode(data)
    if failure := reply.get("error"):
        error = EdgefleetError(failure["message"])
        error.code, error.exit_status = failure["code"], failure["status"]
        raise error
    return reply["result"]


@contextmanager
def _short_path(folder: Path) -> Iterator[str]:
    """A path to the socket within the limit of 107 bytes, however long the folder's is."""
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/{SOCKET}"
    finally:
        os.close(descriptor)
