"""Lines, zones and states: how each is set, and when it gives an event.

Points are shares of the upright frame's width and height.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from edgefleet_common.units import parse_seconds
from edgefleet_targets.tasks import Share
from edgefleet_targets.tracking.tracker import Box, Track

MARGIN = 0.15  # Of its own size, by which a track must clear a line. So swaying counts for nothing.
HIDDEN_SECONDS = 60  # For so long, someone who vanished on a line may appear there again.

Point = tuple[Share, Share]
Duration = str | float
Direction = Literal["left", "right", "up", "down"]


class TrackRule(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    classes: tuple[str, ...] = ()  # By default, all that the camera keeps.
    anchor: Literal["centre", "center", "bottom"] = "centre"  # Of the box, which is its place.


class Line(TrackRule, frozen=True, kw_only=True):
    points: tuple[Point, Point]
    direction: Direction | None = None  # Only crossings that way count.


class Zone(TrackRule, frozen=True, kw_only=True):
    points: Annotated[tuple[Point, ...], msgspec.Meta(min_length=3, max_length=64)]
    dwell: Duration | None = None
    # How long a track must be inside to have entered, or outside to have left.
    debounce: Duration = 0.5


class State(msgspec.Struct, frozen=True, kw_only=True):
    """Follows the label of the best prediction."""

    debounce: Duration  # How long a new label must last.


class Event(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    type: str  # crossed, entered, dwelt, left, changed, heard or ended.
    rule: str
    time: float
    track: int | None
    label: str | None
    box: Box | None  # In pixels of the upright frame.
    direction: str | None = None
    occupancy: int | None = None  # Of the zone, afterwards.
    previous: str | None = None  # The label before a change.
    score: float | None = None  # Of a sound, as it is heard.

    def document(self, camera: str, offset: float = 0) -> dict[str, object]:
        """As programs get it, but for its id. `offset` takes its time to their clock."""
        fields = msgspec.to_builtins(self)
        return {"type": self.type, "camera": camera, **fields, "time": round(self.time + offset, 3)}


def seconds_of(duration: Duration) -> float:
    return parse_seconds(duration if isinstance(duration, str) else f"{duration:f}")


def directions_of(line: Line) -> tuple[Direction, Direction]:
    """The names for crossing to the negative side and to the positive, as seen in the picture."""
    (x1, y1), (x2, y2) = line.points
    if abs(y2 - y1) >= abs(x2 - x1):
        return ("right", "left") if y2 > y1 else ("left", "right")
    return ("up", "down") if x2 > x1 else ("down", "up")


@dataclass
class _Passage:
    side: int  # The one that it was last clearly on,
    place: Point  # where it was last seen on that side,
    crossed: tuple[float, Point] | None = None  # and when and where it has since stepped over.
    was_clear: bool = False  # Otherwise it has been on the line since it appeared.


class LineWatch:
    def __init__(self, name: str, rule: Line, _before: "LineWatch | None") -> None:
        """It starts afresh, because to move a line past someone is no crossing."""
        self.name, self.rule = name, rule
        self._passages: dict[Track, _Passage] = {}
        self._vanished: list[tuple[Track, int]] = []  # Just over the line, each with that side.

    def update(self, tracks: Sequence[Track], size: tuple[int, int], now: float) -> Iterator[Event]:
        self._vanished = [it for it in self._vanished if now - it[0].seen < HIDDEN_SECONDS]
        for track in [it for it in self._passages if it not in tracks]:
            passage = self._passages.pop(track)
            if track.id and passage.was_clear and passage.crossed:
                self._vanished.append((track, -passage.side))
                yield from self._crossing(track, passage)
        (x1, y1), (x2, y2) = self.rule.points
        length = math.hypot(x2 - x1, y2 - y1)
        across_x, across_y = (y1 - y2) / length, (x2 - x1) / length
        for track in _chosen(tracks, self.rule):
            x, y = place = _place_of(track.box, self.rule, size)
            distance = (x - x1) * across_x + (y - y1) * across_y
            side = 1 if distance > 0 else -1
            width, height = ((track.box[n + 2] - track.box[n]) / size[n] for n in (0, 1))
            is_clear = abs(distance) > MARGIN * (abs(across_x) * width + abs(across_y) * height)
            if track not in self._passages:
                taken_up = None if is_clear else self._take_up(place, (width, height), size)
                self._passages[track] = taken_up or _Passage(side, place)
            passage = self._passages[track]
            if side == passage.side:
                passage.place, passage.crossed = place, None
                passage.was_clear |= is_clear
                continue
            passage.crossed = passage.crossed or (track.seen, place)
            if track.id and is_clear:
                self._passages[track] = _Passage(side, place, was_clear=True)
                yield from self._crossing(track, passage)

    def _crossing(self, track: Track, passage: _Passage) -> Iterator[Event]:
        assert passage.crossed is not None
        (time, first), direction = passage.crossed, directions_of(self.rule)[passage.side < 0]
        is_wanted = self.rule.direction in (None, direction)
        if is_wanted and _meets(self.rule.points, passage.place, first):
            yield _event("crossed", self.name, time, track, direction=direction)

    def _take_up(self, place: Point, reach: Point, size: tuple[int, int]) -> _Passage | None:
        """Whoever appears on the line, where somebody vanished, has been counted already."""
        for track, side in self._vanished:
            last = _place_of(track.box, self.rule, size)
            if all(abs(a - b) < most for a, b, most in zip(place, last, reach, strict=True)):
                return _Passage(side, last)
        return None


@dataclass
class _Stay:
    since: float
    last_inside: float
    has_entered: bool = False
    has_dwelt: bool = False


class ZoneWatch:
    def __init__(self, name: str, rule: Zone, before: "ZoneWatch | None") -> None:
        self.name, self.rule = name, rule
        self._debounce = seconds_of(rule.debounce)
        self._dwell = math.inf if rule.dwell is None else seconds_of(rule.dwell)
        self._stays: dict[Track, _Stay] = before._stays if before else {}

    @property
    def occupancy(self) -> int:
        return sum(it.has_entered for it in list(self._stays.values()))

    def visitors(self) -> list[tuple[Track, bool]]:
        """Those who have entered, each with whether it has dwelt."""
        return [(track, it.has_dwelt) for track, it in self._stays.items() if it.has_entered]

    def admit(self, track: Track, now: float, *, has_dwelt: bool) -> None:
        """Takes up a stay from before a restart, with no event."""
        self._stays[track] = _Stay(now, now, has_entered=True, has_dwelt=has_dwelt)

    def holds(self, track: Track, box: Box, size: tuple[int, int]) -> bool:
        """Whether a track is staying here, and would go on staying at that box."""
        return track in self._stays and contains(self.rule.points, _place_of(box, self.rule, size))

    def update(self, tracks: Sequence[Track], size: tuple[int, int], now: float) -> Iterator[Event]:
        seen = _chosen(tracks, self.rule)
        inside = [
            it for it in seen if contains(self.rule.points, _place_of(it.box, self.rule, size))
        ]
        for track, stay in list(self._stays.items()):
            is_out = not track.missed and track not in inside
            has_left = is_out and (not stay.has_entered or now - stay.last_inside >= self._debounce)
            if has_left or track not in tracks:
                del self._stays[track]
                if stay.has_entered:
                    yield _event(
                        "left", self.name, stay.last_inside, track, occupancy=self.occupancy
                    )
        for track in inside:
            stay = self._stays.setdefault(track, _Stay(now, now))
            stay.last_inside = now
            if track.id and not stay.has_entered and now - stay.since >= self._debounce:
                stay.has_entered = True
                yield _event("entered", self.name, stay.since, track, occupancy=self.occupancy)
            if stay.has_entered and not stay.has_dwelt and now - stay.since >= self._dwell:
                stay.has_dwelt = True
                yield _event("dwelt", self.name, now, track, occupancy=self.occupancy)


class StateWatch:
    """The first state that it settles on is no change."""

    def __init__(self, name: str, rule: State, before: "StateWatch | None") -> None:
        self.name, self.rule, self._debounce = name, rule, seconds_of(rule.debounce)
        self.label: str | None = before.label if before else None
        self.has_settled: bool = before.has_settled if before else False
        self._candidate: tuple[str | None, float] | None = None

    @property
    def is_changing(self) -> bool:
        return self._candidate is not None and self._candidate[0] != self.label

    def settle_on(self, label: str | None) -> None:
        self.label, self.has_settled = label, True

    def update(self, label: str | None, now: float) -> Iterator[Event]:
        if self._candidate is None or self._candidate[0] != label:
            self._candidate = label, now
        if now - (since := self._candidate[1]) < self._debounce:
            return
        if self.has_settled and label != self.label:
            yield Event(
                type="changed",
                rule=self.name,
                time=since,
                track=None,
                label=label,
                box=None,
                previous=self.label,
            )
        self.settle_on(label)


def _chosen(tracks: Sequence[Track], rule: TrackRule) -> list[Track]:
    """Those of the rule's classes that are seen in this frame."""
    return [it for it in tracks if not it.missed and (not rule.classes or it.label in rule.classes)]


def _event(
    kind: str,
    rule: str,
    time: float,
    track: Track,
    direction: str | None = None,
    occupancy: int | None = None,
) -> Event:
    return Event(
        type=kind,
        rule=rule,
        time=time,
        track=track.id,
        label=track.label,
        box=track.box,
        direction=direction,
        occupancy=occupancy,
    )


def _place_of(box: Box, rule: TrackRule, size: tuple[int, int]) -> Point:
    """It is kept just inside the frame, so that a zone drawn to the edge holds feet at the edge."""
    y = box[3] if rule.anchor == "bottom" else (box[1] + box[3]) / 2
    return (box[0] + box[2]) / 2 / size[0], min(y / size[1], 1 - 1e-6)


def _meets(line: tuple[Point, Point], start: Point, end: Point) -> bool:
    """Whether a step across the endless line passes between its two ends."""
    dx, dy = end[0] - start[0], end[1] - start[1]
    first, second = (dx * (y - start[1]) - dy * (x - start[0]) for x, y in line)
    return first * second <= 0


def has_area(zone: Zone) -> bool:
    (x, y), *others = zone.points
    return any(
        abs((x1 - x) * (y2 - y) - (x2 - x) * (y1 - y)) > 1e-9
        for x1, y1 in others
        for x2, y2 in others
    )


def contains(corners: Sequence[Point], point: Point) -> bool:
    (x, y), crossings = point, 0
    for (x1, y1), (x2, y2) in zip(corners, (*corners[1:], corners[0]), strict=True):
        crossings += (y1 > y) != (y2 > y) and x < x1 + (y - y1) * (x2 - x1) / (y2 - y1)
    return crossings % 2 == 1
