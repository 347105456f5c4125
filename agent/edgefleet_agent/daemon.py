"""`edgefleet-agent run`: starts the models first, and then the link, cameras and local API."""

import logging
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

from edgefleet_agent import logs, systemd
from edgefleet_agent.commands import Commands, listening
from edgefleet_agent.config import Config
from edgefleet_agent.decisions.installed_agents import BASE
from edgefleet_agent.device import Device
from edgefleet_agent.doctor.doctor import LOOK_SECONDS
from edgefleet_agent.link.first_boot import enrol_if_needed
from edgefleet_agent.link.link import Link
from edgefleet_agent.liveness import CHECK_SECONDS, LivenessReporter
from edgefleet_agent.sealer import sealed_releases
from edgefleet_agent.selfupdate import base
from edgefleet_agent.selfupdate.handover import LauncherLink, LaunchOptions, Leave, Switch
from edgefleet_agent.selfupdate.launcher import become_launcher, start_again
from edgefleet_agent.selfupdate.rehearsal import prove_model
from edgefleet_agent.serving.probe import probe_models
from edgefleet_agent.settings import Settings
from edgefleet_agent.state.identity import NotEnrolledError
from edgefleet_common.listen import url
from edgefleet_common.lock import owning
from edgefleet_ota.messages import Problem

log = logging.getLogger(__name__)


@contextmanager
def running(
    folder: Path, settings: Settings, stand_in: str | None, launcher: LauncherLink | None = None
) -> Iterator[tuple[Device, Link]]:
    """Run the whole agent except its HTTP API."""
    if not folder.is_dir():
        raise NotEnrolledError(folder)
    with (
        nullcontext() if launcher else owning(folder, "agent"),  # A launcher brings the lock.
        closing(Device(folder, settings, launcher)) as device,
    ):
        link = Link(device)
        device.journal.change(partial(replace, stand_in=stand_in), even_if_unsaved=True)
        if launcher and launcher.trial and sealed_releases(device.slots, device.journal.state):
            device.sealer.unlock()
        for name in launcher.trial.models if launcher and launcher.trial else ():
            prove_model(device.prover, name, device.stopping.check)
        device.start()
        if device.keystore.is_whole:
            device.threads.start("link", link.run)
            device.threads.start("commands", link.commands.run_once, device.wake_commands, 60)
            device.threads.start("sample sender", link.samples.run_once, device.wake_sender)
        else:
            log.error("It serves, but %s.", link.state)
        with listening(folder, Commands(device, link)):
            yield device, link


def run(config: Config, options: LaunchOptions | None = None, *, as_json: bool = False) -> None:
    """Run until a signal or a switch. Without a launcher's `options`, this is the base."""
    ring = logs.configure(config)
    # A request waits this long for the interpreter, each time, while a download is hashed.
    sys.setswitchinterval(0.0005)
    stop, signalled = threading.Event(), threading.Event()

    def on_signal(*_: object) -> None:
        signalled.set()
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    token = config.read_token()
    with ExitStack() as stack:
        if options is None:
            base.recover(config.folder)
            if not enrol_if_needed(config, stop):
                return
            options = replace(base.acquire(config, stack), as_json=as_json)
            if options.agents.current != BASE:
                become_launcher(options)
        launcher = LauncherLink(options, stop)
        try:
            _serve(config, ring, token, launcher, stop)
        except Exception as error:
            if launcher.trial and not launcher.exit_request:
                launcher.request_exit(Leave(Problem.of(error)))
            raise
        request = launcher.exit_request
        if request and options.link is None and not signalled.is_set():
            if isinstance(request, Switch):
                become_launcher(replace(options, trial=request))
            start_again(options)
    log.info("Stopped.")


def _serve(
    config: Config,
    ring: logs.LogRing,
    token: str | None,
    launcher: LauncherLink,
    stop: threading.Event,
) -> None:
    with ExitStack() as stack:
        agent = running(config.folder, Settings.of(config, ring), config.stand_in, launcher)
        device, _ = stack.enter_context(agent)
        # Copies, because the API closes its own, and the next agent needs them open.
        copies = map(os.dup, launcher.options.listeners)
        listeners = [stack.enter_context(socket.socket(fileno=it)) for it in copies]
        device.threads.start("doctor", device.doctor.run_once, period=LOOK_SECONDS)
        parts = (device.dispatchers, device.events, device.stopping)
        device.threads.start("probe", partial(probe_models, *parts))
        if launcher.options.link is not None or systemd.is_listening():
            address = listeners[0].getsockname()[:2]
            liveness = LivenessReporter(device.dispatchers, device.statuses, address, launcher)
            device.threads.start("watchdog", liveness.run_once, period=CHECK_SECONDS)
        _announce(device, config, listeners[0])

        # Imported only now, while the first model is already loading.
        from edgefleet_agent.api.server import serve

        serve(device, listeners, token, stop, lambda: device.updater.is_switching)
        if not launcher.exit_request:
            systemd.notify("STOPPING=1")


def _announce(device: Device, config: Config, listener: socket.socket) -> None:
    address = url("http", config.host, listener.getsockname()[1])
    log.info("%s is serving on %s", device.keystore.identity.name, address)
    if config.stand_in:
        log.info("It stands in for %s: that target's artifacts run on this CPU.", config.stand_in)
