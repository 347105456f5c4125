"""Runs one camera's tracks and rules on its results, and stores their events."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec

from edgefleet_agent.cameras.reader import CameraError
from edgefleet_agent.outputs.store import EventStore, NewEvent
from edgefleet_agent.serving.call import Reply
from edgefleet_agent.serving.wire import Captured
from edgefleet_ota.messages import Installed
from edgefleet_ota.settings.values import Camera
from edgefleet_targets.tasks import Task
from edgefleet_targets.tracking.rules import Event
from edgefleet_targets.tracking.scene import Memory, Overlay, Scene
from edgefleet_targets.tracking.tracker import Box

RATE_FRAMES = 30  # The frame rate is that of so many.

Draw = Callable[[Overlay], bytes]


class Watched(NamedTuple):
    """One frame that has a result."""

    camera: str
    model: str
    version: str
    seconds: float  # Since the last. 0 after a time with no results.
    rules: Camera
    events: list[Event]


class _Last(NamedTuple):
    camera: Camera
    reply: Reply
    monotonic: float
    arrived: float  # The stream's clock may be a little off this one.


class Watcher:
    def __init__(self, name: str, store: EventStore, on_frame: Callable[[Watched], None]) -> None:
        self._name, self._store, self._on_frame = name, store, on_frame
        memory = None
        with suppress(msgspec.MsgspecError):
            memory = msgspec.json.decode(store.memory(name) or b"", type=Memory)
        self.scene = Scene(memory)
        self._labels = memory.labels if memory else {}  # As they are stored.
        self._last: _Last | None = None
        self._times: deque[float] = deque(maxlen=RATE_FRAMES)

    def fps(self, now: float) -> float:
        """Results a second, lately. Another thread may ask."""
        if len(times := list(self._times)) < 2:
            return 0
        usual = (times[-1] - times[0]) / (len(times) - 1)
        return round(1 / usual, 1) if usual and now - times[-1] < 5 + 2 * usual else 0

    def note_gap(self) -> None:
        self._last = None

    def at_rest(self, camera: Camera, serving: Installed | None) -> list[Box] | None:
        """The tracked boxes, if the last result may stand for a frame in which nothing moves."""
        last = self._last
        if last and last.camera is camera and last.reply.installed == serving:
            return self.scene.at_rest(camera, last.monotonic + time.monotonic() - last.arrived)
        return None

    def watch(self, camera: Camera, seen: Captured, reply: Reply, draw: Draw) -> Reply:
        """Takes the model's answer to a frame. The reply gains tracks."""
        has_predictions = reply.answer.key == Task.reply_key
        listed = msgspec.json.decode(reply.body) if has_predictions else []
        kept, events = self.scene.update(
            camera, listed, seen.size or (1, 1), seen.monotonic, after_gap=not self._last
        )
        if has_predictions:
            reply = reply._replace(body=memoryview(msgspec.json.encode(kept)))
        return self._record(camera, seen, reply, events, draw)

    def repeat(self, camera: Camera, seen: Captured, draw: Draw) -> Reply:
        """Takes a frame in which nothing has moved, and gives the last result again."""
        assert self._last is not None
        return self._record(camera, seen, self._last.reply, self.scene.hold(seen.monotonic), draw)

    def _record(
        self, camera: Camera, seen: Captured, reply: Reply, events: list[Event], draw: Draw
    ) -> Reply:
        labels = self.scene.labels()
        if events or labels != self._labels:  # A state's first label is no event.
            self._labels = labels
            new = [self._described(camera, seen, it, draw) for it in events]
            self._store.add(new, {self._name: msgspec.json.encode(self.scene.memory())})
        seconds = seen.monotonic - self._last.monotonic if self._last else 0
        if not self._last:
            self._times.clear()
        self._times.append(seen.monotonic)
        self._last = _Last(camera, reply, seen.monotonic, time.monotonic())
        version = reply.installed.version
        self._on_frame(Watched(self._name, camera.model, version, seconds, camera, events))
        return reply

    def _described(self, camera: Camera, seen: Captured, event: Event, draw: Draw) -> NewEvent:
        picture = None
        with suppress(CameraError):  # The event counts even without it.
            picture = draw(self.scene.overlay(event)) if camera.picture_bytes else None
        document = event.document(self._name, seen.time - seen.monotonic)
        return NewEvent(document, picture, camera.picture_bytes)
