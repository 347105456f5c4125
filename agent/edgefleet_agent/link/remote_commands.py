"""Carries out the server's commands, one at a time, and uploads their results."""

import io
import platform
import queue
import shutil
import time
import zipfile
from importlib.metadata import distributions

import msgspec
import psutil
from msgspec.structs import replace

from edgefleet_agent.decisions.command_rules import CommandFilter
from edgefleet_agent.decisions.conversation import Reporter
from edgefleet_agent.decisions.settings_trial import status_of, without_secrets
from edgefleet_agent.device import Device
from edgefleet_agent.link.pieces import Pieces
from edgefleet_agent.selfupdate.handover import Leave
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.commands import MAX_LINES, Action, Command, LogQuery
from edgefleet_ota.errors import TransferError, UnsupportedError
from edgefleet_ota.formats import encode_readably
from edgefleet_ota.messages import CommandStatus, Problem
from edgefleet_ota.transfer.upload import Piece, Stored, upload
from edgefleet_ota.trust.envelope import Envelope

FOLLOW_SECONDS = (
    10  # It waits this long for a new line, so that following a quiet log costs little.
)
GIVE_UP_SECONDS = 600  # Without a word from the server.


class RemoteCommands:
    def __init__(self, device: Device, reporter: Reporter) -> None:
        self._device, self._reporter = device, reporter
        self._filter = CommandFilter(device.keystore.identity.device, reporter)
        self._waiting: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self.pieces = Pieces(device, Stored)

    def accept(self, envelope: Envelope) -> None:
        if command := self._filter.take(
            envelope, self._device.keystore.trust.fleet, time.monotonic()
        ):
            self._waiting.put(command)
            self._device.wake_commands.set()

    def run_once(self) -> None:
        while not self._waiting.empty():
            command, problem = self._waiting.get(), None
            try:
                if command.action == Action.RESTART:
                    self._restart()  # The server sees that it is done when the next run speaks.
                    return
                self.pieces.silent_seconds = 0
                upload(command.number, self._result(command), self._exchange)
            except (EdgefleetError, OSError) as error:
                self._device.stopping.check()
                problem = Problem.of(error)
            self._reporter.command = CommandStatus(command.number, problem)
            self._device.wake_link.set()

    def _result(self, command: Command) -> bytes:
        if command.action == Action.DIAGNOSE:
            return _diagnosis(self._device)
        if command.action == Action.SNAPSHOT:
            return _snapshot(self._device, command.camera)
        if command.action != Action.LOGS:
            raise UnsupportedError(f"This agent cannot {command.action[:32]}. Update it.")
        if (ring := self._device.settings.local.log_ring) is None:
            raise UnsupportedError("A simulated device keeps no log.")
        lines = ring.read(command.query, 0 if command.query.after is None else FOLLOW_SECONDS)
        import zstandard  # On use, since an idle agent is to stay small.

        return zstandard.compress(msgspec.json.encode(lines))

    def _restart(self) -> None:
        if (launcher := self._device.launcher) is None:
            raise UnsupportedError("A simulated device cannot restart.")
        if self._device.updater.is_switching:
            raise EdgefleetError("It is trying a new agent. Ask again when that has ended.")
        self._device.events.report("restarting", "An operator asked the agent to restart.")
        launcher.request_exit(Leave(None))

    def _exchange(self, piece: Piece) -> Stored | None:
        if self.pieces.silent_seconds > GIVE_UP_SECONDS:
            raise TransferError("The server did not take the file.")
        return self.pieces.exchange(piece, lambda reply: reply.answers(piece))


def _snapshot(device: Device, camera: str) -> bytes:
    device.outgoing.limits_now(camera)
    if (feed := device.cameras.feeds.get(camera)) is None:
        raise EdgefleetError(f"It has no camera {camera[:64]!r} that is turned on.")
    picture = device.outgoing.picture(feed.snapshot(), camera, feed.model)
    device.events.report("snapshot_sent", f"An operator fetched a picture from {camera}.")
    return picture


def _diagnosis(device: Device) -> bytes:
    """A ZIP file of what the device is and does. It holds no input, key or password."""
    settings, snapshot = device.settings, device.snapshot()
    documents = {
        "device": replace(snapshot.hello, certificate=""),
        "models": snapshot.models,
        "cameras": {name: it.describe() for name, it in device.cameras.feeds.items()},
        "outputs": device.outputs.describe(),
        "settings": {
            "from_the_server": without_secrets(settings.state.values, settings.state.hidden),
            "status": status_of(settings.state),
        },
        "system": {
            "platform": platform.platform(),
            "python": platform.python_version(),
            "clock": time.time(),
            "booted": psutil.boot_time(),
            "load": psutil.getloadavg(),
            "memory": psutil.virtual_memory()._asdict(),
            "disk": shutil.disk_usage(device.folder)._asdict(),
            "packages": {it.name: it.version for it in distributions() if it.name},
        },
    }
    ring = settings.local.log_ring
    lines = ring.read(LogQuery(MAX_LINES)) if ring else []
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in {
            **{f"{name}.json": encode_readably(it) for name, it in documents.items()},
            "agent.log": "".join(f"{it}\n" for it in lines).encode(),
        }.items():
            # Dated by ZipInfo's default, because a ZIP file cannot hold a clock at 1970.
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return file.getvalue()
