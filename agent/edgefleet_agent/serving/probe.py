"""Asks each idle model its known input, so that readiness means that it answers."""

import time
from contextlib import suppress

from edgefleet_agent.serving.station import Station
from edgefleet_agent.serving.stations import Stations
from edgefleet_agent.serving.wire import File
from edgefleet_agent.serving.worker import CrashedError, FailedError, GoneError, Running
from edgefleet_agent.state.events import Events
from edgefleet_agent.state.slots import Slots
from edgefleet_agent.threads import StopFlag
from edgefleet_common.errors import InputError
from edgefleet_ota.errors import TamperedError

IDLE_SECONDS = 10
IDLE_FACTOR = 200  # Times a model's usual time, so that asking takes little of a slow device.


def probe_models(stations: Stations, slots: Slots, events: Events, stopping: StopFlag) -> None:
    for station in stations.all.values():
        if (running := station.active) and not running.worker.death() and _is_due(station, running):
            stopping.check()
            _probe(stations, slots, events, station, running)


def _is_due(station: Station, running: Running) -> bool:
    idle = time.monotonic() - station.used_at
    is_idle = idle > max(IDLE_SECONDS, IDLE_FACTOR * station.usual_seconds)
    return station.failing is running or (is_idle and not station.is_busy(running))


def _probe(
    stations: Stations, slots: Slots, events: Events, station: Station, running: Running
) -> None:
    try:
        sample = slots.known_input(station.name, running.installed)
        # The supervisor replaces a worker that crashes or hangs.
        with suppress(CrashedError, GoneError, InputError):
            station.ask_aside(running, File(), sample)
    except TamperedError:  # It is the input that is broken, and there is nothing to judge by.
        station.failing, station.used_at = None, time.monotonic()
    except FailedError as error:
        message = f"Its worker fails its known input, and is replaced. {error.summary}"
        events.report("worker_broken", message, station.name, running.installed.version)
        running.worker.stop()
        station.failing = None
        stations.wake_supervisors()
