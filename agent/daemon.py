"""`edgefleet-agent run`: serve first, and let the rest catch up."""

import signal
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import uvicorn

from agent.commands import Commands, listening
from agent.core import Settings, log
from agent.device import Device
from agent.link.link import Link
from agent.serving.http import LocalApi
from agent.serving.station import Station
from agent.state.identity import NotEnrolledError
from ota.listen import listen
from ota.lock import owning


@contextmanager
def running(
    folder: Path, settings: Settings, stand_in: str | None
) -> Iterator[tuple[Device, Link]]:
    """The whole agent but for its HTTP API."""
    if not folder.is_dir():
        raise NotEnrolledError(folder)
    with owning(folder, "agent"), closing(Device(folder, settings)) as device:
        core, link = device.core, Link(device)
        core.set_stand_in(stand_in)

        device.start()
        device.spawn("link", link.run, core.stopping)
        device.spawn("telemetry", core.spool_metrics, core.stopping, settings.heartbeat_seconds)
        with listening(folder, Commands(device, link)):
            yield device, link


def run(folder: Path, settings: Settings, stand_in: str | None, port: int) -> None:
    with running(folder, settings, stand_in) as (device, _), listen("127.0.0.1", port) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        log.info("%s is serving on %s", device.membership.identity.name, address)
        if stand_in:
            log.info("It stands in for %s: that target's artifacts run on this CPU.", stand_in)
        _serve(device, listener)


def _serve(device: Device, listener: socket.socket) -> None:
    def station(name: str) -> Station | None:
        model = device.core.journal.state.models.get(name)
        if model is None or model.current is None:
            return None
        return device.core.stations.get(name) or device.core.station(name)

    app = LocalApi(station, device.statuses).app
    config = uvicorn.Config(
        app,
        log_level="error",
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=10,
    )
    # uvicorn stops on these, then raises them again. By then there is only cleaning up to do.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    uvicorn.Server(config).run([listener])
