"""`edgefleet-agent run`: serve first, and let the rest catch up."""

import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from agent import systemd
from agent.cameras.feed import Feed
from agent.commands import Commands, listening
from agent.config import Config
from agent.core import Settings, log
from agent.device import Device
from agent.link.first_boot import enrol_if_need_be
from agent.link.link import Link
from agent.monitoring.monitor import Monitor
from agent.state.identity import NotEnrolledError
from ota.listen import listen, listen_on_path, url
from ota.lock import owning


@contextmanager
def running(
    folder: Path, settings: Settings, stand_in: str | None
) -> Iterator[tuple[Device, Link]]:
    """The whole agent but for its HTTP API and cameras."""
    if not folder.is_dir():
        raise NotEnrolledError(folder)
    with owning(folder, "agent"), closing(Device(folder, settings)) as device:
        core, link = device.core, Link(device)
        core.set_stand_in(stand_in)
        device.start()
        if device.membership.is_whole:
            device.spawn("link", link.run, core.stopping)
        else:
            link.state = "its identity is damaged, so enrol it again"
            log.error("It serves, but %s.", link.state)
        device.spawn("monitor", Monitor(device).tend, core.wake_monitor, Monitor.period(core))
        with listening(folder, Commands(device, link)):
            yield device, link


def run(config: Config) -> None:
    # A request waits this long for the interpreter, each time, while a download is hashed.
    sys.setswitchinterval(0.0005)
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    token, settings = config.read_token(), Settings.of(config)
    if not enrol_if_need_be(config, stop):
        return
    with ExitStack() as stack:
        device, _ = stack.enter_context(running(config.folder, settings, config.stand_in))
        listeners = [stack.enter_context(listen(config.host, config.port))]
        if config.socket:
            listeners.append(stack.enter_context(listen_on_path(Path(config.socket))))
        feeds = {name: Feed(name, camera, device.core) for name, camera in config.cameras.items()}
        for name, feed in feeds.items():
            device.spawn(f"camera {name}", feed.run, device.core.stopping)
        if seconds := systemd.watchdog_seconds():
            feed_watchdog = partial(_feed_watchdog, device, listeners[0])
            device.spawn("watchdog", feed_watchdog, device.core.stopping, seconds)
        _announce(device, config, listeners[0])

        from agent.api.server import serve  # Only now, while the first model is already loading.

        serve(device, feeds, listeners, token, stop)
        systemd.notify("STOPPING=1")
    log.info("Stopped.")


def _announce(device: Device, config: Config, listener: socket.socket) -> None:
    address = url("http", config.host, listener.getsockname()[1])
    log.info("%s is serving on %s", device.membership.identity.name, address)
    if config.stand_in:
        log.info("It stands in for %s: that target's artifacts run on this CPU.", config.stand_in)
    systemd.notify("READY=1")  # Requests wait from here on, and are not refused.


def _feed_watchdog(device: Device, listener: socket.socket) -> None:
    """Only if the API really answers and the journal can be had. Nothing here reads the clock."""
    with socket.create_connection(listener.getsockname()[:2], 30) as link:
        link.sendall(b"GET /v2/health/live HTTP/1.1\r\nHost: agent\r\nConnection: close\r\n\r\n")
        if link.recv(16).startswith(b"HTTP/1.1 200"):
            device.statuses()
            systemd.notify("WATCHDOG=1")
