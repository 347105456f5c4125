"""Asks each model its known inputs in turn, so that readiness means that it answers rightly."""

import time
from contextlib import suppress

from edgefleet_agent.serving.dispatcher import Dispatcher, Dispatchers
from edgefleet_agent.serving.wire import Probe
from edgefleet_agent.serving.worker import CrashedError, FailedError, ModelInstance, WorkerGoneError
from edgefleet_agent.state.events import Events
from edgefleet_agent.threads import StopFlag

IDLE_SECONDS, BUSY_SECONDS = 10, 60
# Times a model's usual time, so that asking takes little of a slow device.
IDLE_FACTOR, BUSY_FACTOR = 200, 1000


def probe_models(dispatchers: Dispatchers, events: Events, stopping: StopFlag) -> None:
    for dispatcher in dispatchers.all.values():
        running = dispatcher.active
        if running and not running.worker.death() and _is_due(dispatcher, running):
            stopping.check()
            _probe(dispatchers, events, dispatcher, running)


def _is_due(dispatcher: Dispatcher, running: ModelInstance) -> bool:
    now, usual = time.monotonic(), dispatcher.usual_seconds
    if running.is_generator:  # Its usual time is for a few tokens, and a probe reads a prompt.
        usual = max(usual, running.worker.loaded.usual_seconds)
    is_idle = now - dispatcher.used_at > max(IDLE_SECONDS, IDLE_FACTOR * usual)
    is_overdue = now - dispatcher.probed_at > max(BUSY_SECONDS, BUSY_FACTOR * usual)
    is_free = not dispatcher.is_busy(running)
    return dispatcher.failing is running or is_overdue or (is_idle and is_free)


def _probe(
    dispatchers: Dispatchers, events: Events, dispatcher: Dispatcher, running: ModelInstance
) -> None:
    dispatcher.probed_at = time.monotonic()
    try:
        # The supervisor replaces a worker that crashes or hangs.
        with suppress(CrashedError, WorkerGoneError):
            dispatcher.ask_uncounted(running, Probe(), b"")
    except FailedError as error:
        message = f"Its worker fails its known input, and is replaced. {error.summary}"
        events.report("worker_broken", message, dispatcher.name, running.installed.version)
        running.worker.stop()
        dispatcher.failing = None
        dispatchers.wake_supervisors()
