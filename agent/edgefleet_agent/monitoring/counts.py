"""Counts the cameras' events by the minute, with how long each was watched, and spools that.

It keeps time by the uptime, and names the minutes by the clock only when it reports. So a clock
that jumps splits no report.
"""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import msgspec
from msgspec.structs import replace

from edgefleet_agent.settings import LiveSettings
from edgefleet_agent.state.spool import Spool
from edgefleet_ota.counts import (
    MAX_A_MINUTE,
    MAX_MINUTES,
    MINUTE,
    CameraReport,
    CameraState,
    RuleCounts,
    Series,
)
from edgefleet_ota.formats import digest_of
from edgefleet_ota.settings.values import Camera, shown
from edgefleet_targets.tasks import Tuning
from edgefleet_targets.tracking.rules import Event, directions_of
from edgefleet_targets.tracking.scene import Rules

STALL_SECONDS = 5  # Of a longer wait for a result, the rest was not watched.
# Long after it last heard its server, a device reports seldom, so that its spool lasts for months.
AWAY_SECONDS, AWAY_PERIOD_SECONDS = 3600, 300
REPORT_BYTES = 16_000
MAX_TOLD = 300  # Characters of a camera's problem, warning or decoder.


class Frame(Protocol):
    """One frame that has a result."""

    @property
    def camera(self) -> str: ...
    @property
    def model(self) -> str: ...
    @property
    def version(self) -> str: ...
    @property
    def seconds(self) -> float: ...
    @property
    def rules(self) -> Camera: ...
    @property
    def events(self) -> Sequence[Event]: ...


class _Rule(NamedTuple):
    name: str
    setup: str
    kinds: tuple[str, ...]


class _Source(NamedTuple):
    camera: str
    model: str
    version: str
    rules: tuple[_Rule, ...]


@dataclass
class _Minute:
    watched: float = 0
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)  # By rule and kind.


class Tallies:
    """The counts since they were last taken. No I/O, and times are the caller's."""

    def __init__(self) -> None:
        self._minutes: dict[_Source, dict[int, _Minute]] = {}
        self._rules: dict[str, tuple[Camera, Tuning | None, tuple[_Rule, ...]]] = {}

    def add(self, frame: Frame, tuning: Tuning | None, now: float) -> None:
        known = self._rules.get(frame.camera)
        if not known or known[0] is not frame.rules or known[1] is not tuning:
            known = frame.rules, tuning, tuple(_rules_of(frame.rules, tuning))
            self._rules[frame.camera] = known
        if not known[2]:
            return
        source = _Source(frame.camera, frame.model, frame.version, known[2])
        minutes = self._minutes.setdefault(source, defaultdict(_Minute))
        longest = max(STALL_SECONDS, 2 / (frame.rules.max_fps or 1))
        since = now - min(frame.seconds, longest, MAX_MINUTES * MINUTE)
        for number in range(int(since // MINUTE), int(now // MINUTE) + 1):
            minutes[number].watched += min(now, (number + 1) * MINUTE) - max(since, number * MINUTE)
        for it in frame.events:
            minutes[int(now // MINUTE)].counts[it.rule, it.direction or it.type] += 1

    def take(self) -> list[Series]:
        """Returns the counts, oldest first, and starts afresh."""
        taken, self._minutes, self._rules = self._minutes, {}, {}
        series = []
        for source, minutes in taken.items():
            while minutes:
                first = min(minutes)
                last = max(it for it in minutes if it < first + MAX_MINUTES)
                some = [minutes.pop(it, _Minute()) for it in range(first, last + 1)]
                series.append(_series(source, first * MINUTE, some))
        return sorted(series, key=lambda it: it.start)


class CountReporter:
    def __init__(
        self,
        settings: LiveSettings,
        spool: Spool,
        in_sync: threading.Event,
        describe: Callable[[], Mapping[str, Mapping[str, Any]]],
    ) -> None:
        self._settings, self._spool = settings, spool
        self._in_sync, self._describe = in_sync, describe
        self._tallies, self._lock = Tallies(), threading.Lock()
        self._heard_at = self._spooled_at = time.monotonic()
        self._offset = time.time() - time.monotonic()  # From the uptime to the clock.

    def add(self, frame: Frame) -> None:
        tuning = self._settings.now.models.get(frame.model)
        with self._lock:
            self._tallies.add(frame, tuning, time.monotonic() + self._offset)

    def spool_if_due(self) -> None:
        """Call it at each heartbeat."""
        now = time.monotonic()
        self._heard_at = now if self._in_sync.is_set() else self._heard_at
        if now - self._heard_at < AWAY_SECONDS or now - self._spooled_at >= AWAY_PERIOD_SECONDS:
            self.spool()

    def spool(self) -> None:
        states = {name: _state(it) for name, it in self._describe().items()}
        with self._lock:
            self._spooled_at = now = time.monotonic()
            series, clock = self._tallies.take(), round(now + self._offset, 1)
            self._offset = time.time() - now
        for report in reports_of(clock, states, series):
            self._spool.add(report)


def reports_of(
    clock: float, states: dict[str, CameraState], series: Sequence[Series]
) -> Iterator[CameraReport]:
    """Divides the counts among reports that each fit a packet."""
    some: list[Series] = []
    room = REPORT_BYTES
    for it in series:
        size = len(msgspec.json.encode(it))
        if some and size > room:
            yield CameraReport(clock, series=tuple(some))
            some, room = [], REPORT_BYTES
        some.append(it)
        room -= size
    if some or states:
        yield CameraReport(clock, states, tuple(some))


def _rules_of(camera: Camera, tuning: Tuning | None) -> Iterator[_Rule]:
    source = str(shown("cameras.any.source", camera.source))  # A digest could give a password away.
    rules = Rules(**{key: getattr(camera, key) for key in Rules.__struct_fields__})
    common = (
        source,
        camera.max_fps,
        tuning,
        replace(rules, lines={}, zones={}, states={}, sounds={}),
    )

    def setup(rule: object) -> str:
        return digest_of(msgspec.json.encode((common, rule), order="deterministic"))[:8]

    for name, line in camera.lines.items():
        yield _Rule(name, setup(line), (line.direction,) if line.direction else directions_of(line))
    for name, zone in camera.zones.items():
        yield _Rule(name, setup(zone), ("entered", "left", *["dwelt"] * (zone.dwell is not None)))
    for name, state in camera.states.items():
        yield _Rule(name, setup(state), ("changed",))
    for name, sound in camera.sounds.items():
        yield _Rule(name, setup(sound), ("heard", "ended"))


def _series(source: _Source, start: int, minutes: Sequence[_Minute]) -> Series:
    def tallies(rule: str, kind: str) -> tuple[int, ...]:
        counts = [min(it.counts[rule, kind], MAX_A_MINUTE) for it in minutes]
        while counts and not counts[-1]:
            counts.pop()
        return tuple(counts)

    rules = {
        it.name: RuleCounts(it.setup, {kind: tallies(it.name, kind) for kind in it.kinds})
        for it in source.rules
    }
    watched = tuple(round(min(it.watched, MINUTE), 2) for it in minutes)
    return Series(source.camera, source.model, source.version, start, watched, rules)


def _state(told: Mapping[str, Any]) -> CameraState:
    return CameraState(
        problem=told["problem"] and told["problem"][:MAX_TOLD],
        fps=round(told["fps"] or 0, 2),
        width=told["width"] or 0,
        height=told["height"] or 0,
        decoder=(told["decoder"] or "")[:MAX_TOLD],
        warning=told["warning"] and told["warning"][:MAX_TOLD],
    )
