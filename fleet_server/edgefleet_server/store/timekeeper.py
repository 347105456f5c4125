"""Reads the system clock into the timeline, and keeps that across restarts."""

import threading
import time
from collections.abc import Callable

from msgspec.structs import replace
from sqlmodel import Session

from edgefleet_server.domain.timeline import ClockError, Timeline
from edgefleet_server.store.tables.clock import SavedTimeline

Clock = Callable[[], float]


class Timekeeper:
    def __init__(self, system_clock: Clock) -> None:
        self.system_clock = system_clock
        self._lock = threading.Lock()
        self._timeline: Timeline
        self._continue_from(Timeline.beginning(system_clock()))

    def read(self) -> Timeline:
        with self._lock:
            ran, reading = self._running_time(), self.system_clock()
            self._timeline = self._timeline.after(ran, reading)
            return self._timeline

    def load(self, db: Session) -> None:
        if saved := db.get(SavedTimeline, SavedTimeline.ONLY):
            with self._lock:
                self._continue_from(saved.timeline)

    def save(self, db: Session) -> None:
        db.merge(SavedTimeline(id=SavedTimeline.ONLY, timeline=self.read()))

    def forget(self, corrected: tuple[ClockError, ...]) -> None:
        with self._lock:
            left = tuple(it for it in self._timeline.mistakes if it not in corrected)
            self._timeline = replace(self._timeline, mistakes=left)

    def _continue_from(self, timeline: Timeline) -> None:
        self._timeline, self._origin = timeline, time.monotonic() - timeline.ran

    def _running_time(self) -> float:
        return time.monotonic() - self._origin
