"""Asks each idle model its known input, so that readiness means that it answers."""

import time
from contextlib import suppress

from edgefleet_agent.serving.dispatcher import Dispatcher, Dispatchers
from edgefleet_agent.serving.wire import File
from edgefleet_agent.serving.worker import CrashedError, FailedError, ModelInstance, WorkerGoneError
from edgefleet_agent.state.events import Events
from edgefleet_agent.state.slots import Slots
from edgefleet_agent.threads import StopFlag
from edgefleet_common.errors import InputError
from edgefleet_ota.errors import TamperedError

IDLE_SECONDS = 10
IDLE_FACTOR = 200  # Times a model's usual time, so that asking takes little of a slow device.


def probe_models(
    dispatchers: Dispatchers, slots: Slots, events: Events, stopping: StopFlag
) -> None:
    for dispatcher in dispatchers.all.values():
        if (
            (running := dispatcher.active)
            and not running.worker.death()
            and _is_due(dispatcher, running)
        ):
            stopping.check()
            _probe(dispatchers, slots, events, dispatcher, running)


def _is_due(dispatcher: Dispatcher, running: ModelInstance) -> bool:
    idle = time.monotonic() - dispatcher.used_at
    is_idle = idle > max(IDLE_SECONDS, IDLE_FACTOR * dispatcher.usual_seconds)
    return dispatcher.failing is running or (is_idle and not dispatcher.is_busy(running))


def _probe(
    dispatchers: Dispatchers,
    slots: Slots,
    events: Events,
    dispatcher: Dispatcher,
    running: ModelInstance,
) -> None:
    try:
        sample = slots.known_input(dispatcher.name, running.installed)
        # The supervisor replaces a worker that crashes or hangs.
        with suppress(CrashedError, WorkerGoneError, InputError):
            dispatcher.ask_uncounted(running, File(), sample)
    except TamperedError:  # It is the input that is broken, and there is nothing to judge by.
        dispatcher.failing, dispatcher.used_at = None, time.monotonic()
    except FailedError as error:
        message = f"Its worker fails its known input, and is replaced. {error.summary}"
        events.report("worker_broken", message, dispatcher.name, running.installed.version)
        running.worker.stop()
        dispatcher.failing = None
        dispatchers.wake_supervisors()
