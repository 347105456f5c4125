"""`edgefleet-agent run`: serve first, and let the rest catch up."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from edgefleet_agent import systemd
from edgefleet_agent.cameras.faults import Faults
from edgefleet_agent.cameras.feed import Feed
from edgefleet_agent.commands import Commands, listening
from edgefleet_agent.config import Config
from edgefleet_agent.core import Settings, log
from edgefleet_agent.decisions.installed_agents import BASE
from edgefleet_agent.device import Device
from edgefleet_agent.link.first_boot import enrol_if_need_be
from edgefleet_agent.link.link import Link
from edgefleet_agent.liveness import LOOK_SECONDS, LivenessReporter
from edgefleet_agent.monitoring.monitor import Monitor
from edgefleet_agent.selfupdate.base import claim, recover
from edgefleet_agent.selfupdate.handover import LauncherLink, LaunchOptions, Leave, Switch
from edgefleet_agent.selfupdate.launcher import become_launcher
from edgefleet_agent.selfupdate.trial import prove_model
from edgefleet_agent.serving.probe import probe_models
from edgefleet_agent.state.identity import NotEnrolledError
from edgefleet_common.listen import url
from edgefleet_common.lock import owning
from edgefleet_ota.messages import Problem


@contextmanager
def running(
    folder: Path, settings: Settings, stand_in: str | None
) -> Iterator[tuple[Device, Link]]:
    """The whole agent but for its HTTP API and cameras."""
    if not folder.is_dir():
        raise NotEnrolledError(folder)
    seat = settings.seat  # It comes with the lock.
    with (
        nullcontext() if seat else owning(folder, "agent"),
        closing(Device(folder, settings)) as device,
    ):
        core, link = device.core, Link(device)
        core.set_stand_in(stand_in)
        for name in seat.trial.models if seat and seat.trial else ():
            prove_model(core, name)
        device.start()
        if device.keystore.is_whole:
            device.spawn("link", link.run, core.stopping)
        else:
            link.state = "its identity is damaged, so enrol it again"
            log.error("It serves, but %s.", link.state)
        device.spawn("monitor", Monitor(device).run_once, core.wake_monitor, Monitor.period(core))
        with listening(folder, Commands(device, link)):
            yield device, link


def run(config: Config, options: LaunchOptions | None = None, *, as_json: bool = False) -> None:
    """`options` come from a launcher. Without them this is the base, which may become one."""
    # A request waits this long for the interpreter, each time, while a download is hashed.
    sys.setswitchinterval(0.0005)
    stop, signalled = threading.Event(), threading.Event()

    def hear_signal(*_: object) -> None:
        signalled.set()
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, hear_signal)
    token = config.read_token()
    with ExitStack() as stack:
        if options is None:
            recover(config.folder)
            if not enrol_if_need_be(config, stop):
                return
            options = replace(claim(config, stack), as_json=as_json)
            if options.agents.current != BASE:
                become_launcher(options)
        seat = LauncherLink(options, stop)
        try:
            _serve(config, token, seat, stop)
        except Exception as error:
            if seat.trial and not seat.parting:
                seat.part(Leave(Problem.of(error)))
            raise
        if isinstance(seat.parting, Switch) and options.link is None and not signalled.is_set():
            become_launcher(replace(options, trial=seat.parting))
    log.info("Stopped.")


def _serve(config: Config, token: str | None, seat: LauncherLink, stop: threading.Event) -> None:
    with ExitStack() as stack:
        settings = Settings.of(config, seat)
        device, _ = stack.enter_context(running(config.folder, settings, config.stand_in))
        # Copies, because the API closes its own, and the next agent needs them open.
        listeners = [
            stack.enter_context(socket.socket(fileno=os.dup(it))) for it in seat.options.listeners
        ]
        feeds = {name: Feed(name, camera, device.core) for name, camera in config.cameras.items()}
        for name, feed in feeds.items():
            device.spawn(f"camera {name}", feed.run, device.core.stopping)
        if feeds or device.core.journal.state.camera_faults:
            device.spawn("cameras", Faults(device.core, feeds).run_once, device.core.stopping)
        device.spawn("probe", partial(probe_models, device.core), device.core.stopping)
        if seat.options.link is not None or systemd.is_listening():
            watchdog = LivenessReporter(device, listeners[0].getsockname()[:2], seat)
            device.spawn("watchdog", watchdog.run_once, device.core.stopping, LOOK_SECONDS)
        _announce(device, config, listeners[0])

        from edgefleet_agent.api.server import (
            serve,  # Only now, while the first model is already loading.
        )

        serve(device, feeds, listeners, token, stop)
        if not seat.parting:
            systemd.notify("STOPPING=1")


def _announce(device: Device, config: Config, listener: socket.socket) -> None:
    address = url("http", config.host, listener.getsockname()[1])
    log.info("%s is serving on %s", device.keystore.identity.name, address)
    if config.stand_in:
        log.info("It stands in for %s: that target's artifacts run on this CPU.", config.stand_in)
