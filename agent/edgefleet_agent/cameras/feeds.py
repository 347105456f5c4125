"""Keeps a feed for each camera in the settings, and judges a camera's settings on trial."""

import time
from collections.abc import Callable, Mapping

from edgefleet_agent.cameras.faults import CameraFaults
from edgefleet_agent.cameras.feed import CameraFeed
from edgefleet_agent.cameras.watcher import Watched
from edgefleet_agent.outputs.store import EventStore
from edgefleet_agent.serving.dispatcher import Dispatchers
from edgefleet_agent.settings import LiveSettings
from edgefleet_agent.state.journal import Journal
from edgefleet_agent.threads import Threads
from edgefleet_ota.settings.keys import path_of

FAILURES = 3
TRIAL_SECONDS = 10  # At least, before a camera counts as broken.
BOOT_SECONDS = 180  # After a power cut, a camera may start far more slowly than the device.


class Cameras:
    def __init__(
        self,
        settings: LiveSettings,
        journal: Journal,
        dispatchers: Dispatchers,
        faults: CameraFaults,
        store: EventStore,
        threads: Threads,
        on_frame: Callable[[Watched], None],
    ) -> None:
        """`on_frame` is called on each camera's own thread."""
        self._settings, self._journal, self._dispatchers = settings, journal, dispatchers
        self._faults, self._store, self._threads = faults, store, threads
        self._at_start = settings.state
        self.feeds: Mapping[str, CameraFeed] = {}  # Replaced, so readers need no lock.
        self._on_frame = on_frame

    def works(self, name: str) -> bool:
        """Whether nothing is known to be wrong with a camera, even while no agent runs."""
        has_fault = any(it == name for it, _ in self._journal.state.camera_faults)
        is_failing = name in self.feeds and self.feeds[name].setup.failures > 0
        return name in self._settings.now.cameras and not (has_fault or is_failing)

    def problems(self) -> dict[str, str | None]:
        """Why each camera gives no frames, or None if it does."""
        return {name: None if it.flowing_since else it.problem for name, it in self.feeds.items()}

    def run_once(self) -> None:
        state = self._settings.state  # First: the feeds then follow these settings, or later ones.
        self.follow_settings()
        if self._settings.are_known:
            self._store.limit_pictures(self._settings.now.picture_quotas)
        for part in state.on_trial:
            if (path := path_of(part))[0] != "cameras":
                continue
            if (feed := self.feeds.get(path[1])) is None or feed.setup.has_answered:
                self._settings.end_trial(part, state)
                continue
            first = self._at_start  # Which lacks the parts that were sealed.
            is_from_before = first.serial == state.serial or (
                first.parts.get(part) == state.parts.get(part)
            )
            patience = BOOT_SECONDS if is_from_before else TRIAL_SECONDS
            if feed.setup.failures >= FAILURES and time.monotonic() - feed.setup.since > patience:
                self._settings.end_trial(part, state, f"The camera stopped working. {feed.problem}")
        self._faults.run_once(self.feeds, state.withheld_from("cameras", self._settings.now.hold))

    def follow_settings(self) -> None:
        feeds, wanted = {}, self._settings.now.cameras
        for name in self.feeds.keys() - wanted.keys():
            self.feeds[name].end()
        for name, camera in wanted.items():
            if (feed := self.feeds.get(name)) is None:
                parts = self._dispatchers, self._store, self._threads.stopping
                feed = CameraFeed(name, camera, *parts, self._on_frame)
                self._threads.start(f"camera {name}", feed.run, period=0, until=feed.ended)
            elif feed.setup.camera != camera:
                feed.change(camera)
            feeds[name] = feed
        self.feeds = feeds
