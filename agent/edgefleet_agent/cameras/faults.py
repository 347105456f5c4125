"""Tells the server when each camera's fault begins and when it ends.

The journal holds the faults that have been reported. So one that is fixed while the agent is
stopped, as a mistyped model is, still gets its ending.
"""

import threading
import time
from collections.abc import Collection, Mapping
from functools import partial

from msgspec.structs import replace

from edgefleet_agent.cameras.feed import CameraFeed
from edgefleet_agent.state.events import Events
from edgefleet_agent.state.journal import Journal
from edgefleet_common.toml import suggestion
from edgefleet_ota.telemetry import CAMERA_FAULTS

LOST, WITHOUT_MODEL = CAMERA_FAULTS
BACK_SECONDS = 2  # Of frames, before a camera counts as back.
STEADY_SECONDS = 60  # One that is lost again sooner must then last this long.
ORDERS_SECONDS = 30  # A new device has this long to hear which models it is to run.


class CameraFaults:
    def __init__(self, journal: Journal, events: Events, in_sync: threading.Event) -> None:
        self._journal, self._events, self._in_sync = journal, events, in_sync
        self._started = time.monotonic()
        self._back_at: dict[str, float] = {}
        self._unsteady: set[str] = set()

    def run_once(self, feeds: Mapping[str, CameraFeed], withheld: Collection[str]) -> None:
        """Nothing is known yet of the cameras whose settings are `withheld`."""
        for name, code in self._journal.state.camera_faults:
            if name not in feeds and name not in withheld:
                self._end(name, code, f"Camera {name} is no longer in the configuration.")
        for feed in feeds.values():
            self._check_frames(feed, time.monotonic())
            self._check_model(feed)

    def _check_frames(self, feed: CameraFeed, now: float) -> None:
        name, since, loss = feed.name, feed.flowing_since, feed.take_loss()
        if loss and self._begin(name, LOST, f"Camera {name} is lost. {loss}"):
            self._unsteady.discard(name)
            if name in self._back_at and now - self._back_at[name] < STEADY_SECONDS:
                self._unsteady.add(name)
        needed = STEADY_SECONDS if name in self._unsteady else BACK_SECONDS
        is_back = not loss and since is not None and now - since >= needed
        if is_back and self._end(name, LOST, f"Camera {name} is back."):
            self._back_at[name] = now

    def _check_model(self, feed: CameraFeed) -> None:
        name, wanted, models = feed.name, feed.model, self._journal.state.models
        model = models.get(wanted)
        has_heard = self._in_sync.is_set() or time.monotonic() - self._started > ORDERS_SECONDS
        if model and model.current:
            if (kind := feed.model_takes()) == feed.gives:
                self._end(name, WITHOUT_MODEL, f"Camera {name} has its model, {wanted}.", wanted)
            elif kind:
                message = f"Camera {name} asks for {wanted}, which takes {kind}, not {feed.gives}."
                message += " To give it the source's sound, set listen = true." * (kind == "sound")
                self._begin(name, WITHOUT_MODEL, message, wanted)
        elif has_heard and not (model and model.order_unmet):
            held = [it for it, state in models.items() if state.current]
            advice = suggestion(wanted, held) if held else "Roll it out to this device."
            message = f"Camera {name} asks for {wanted}, which this device does not have. {advice}"
            self._begin(name, WITHOUT_MODEL, message, wanted)

    def _begin(self, name: str, code: str, message: str, model: str | None = None) -> bool:
        reported = self._journal.state.camera_faults
        if is_news := (name, code) not in reported:
            self._events.report(code, message, model, camera=name)
            self._record((*reported, (name, code)))
        return is_news

    def _end(self, name: str, code: str, message: str, model: str | None = None) -> bool:
        reported = self._journal.state.camera_faults
        if is_news := (name, code) in reported:
            self._events.report(CAMERA_FAULTS.get(code, code), message, model, camera=name)
            self._record(tuple(it for it in reported if it != (name, code)))
        return is_news

    def _record(self, faults: tuple[tuple[str, str], ...]) -> None:
        self._journal.change(partial(replace, camera_faults=faults), even_if_unsaved=True)
