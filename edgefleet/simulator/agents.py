"""Real agents, each on threads of its own, with a simulated runtime and simulated traffic."""

import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from edgefleet.simulator.scenario import DeviceGroup, Scenario
from edgefleet.simulator.worker import Site
from edgefleet_agent import daemon
from edgefleet_agent.serving.wire import File
from edgefleet_agent.settings import Settings
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.messages import Hello

PER_PROCESS = 100  # paho waits with select(), which fails past a thousand open files.


def run_devices(group: DeviceGroup, parent: Connection, ready: Callable[[], None]) -> Counter[str]:
    """Run until the parent says to stop. Agents keep what is unsent, so nothing is counted."""
    stop, threads = threading.Event(), []
    try:
        for number in group.numbers:
            if parent.poll():
                break
            arguments = (group.scenario, number, *group.enrol(number), stop)
            threads.append(threading.Thread(target=_run_agent, args=arguments))
            threads[-1].start()
        ready()
        parent.poll(None)
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    return Counter()


def _run_agent(
    scenario: Scenario, number: int, folder: Path, hello: Hello, stop: threading.Event
) -> None:
    site, rate = Site(str(number), scenario.faults), scenario.rate
    settings = Settings(
        heartbeat_seconds=scenario.heartbeat_seconds,
        launch=site.launch,
        probe=lambda _: hello.capabilities,
        sensor_root=folder,
    )
    with daemon.running(folder, settings, None) as (device, _):
        while not stop.wait(min(site.chance.expovariate(rate), 5) if rate else 1):
            for dispatcher in device.dispatchers.all.values():
                now = dispatcher.active.installed if dispatcher.active else None
                if now and "silence" in site.faults_of(now.version, now.target):
                    stop.wait(settings.heartbeat_seconds)  # The server has heard of the switch.
                    return
                if now and rate:
                    with suppress(EdgefleetError):
                        dispatcher.ask(File(), b"")
