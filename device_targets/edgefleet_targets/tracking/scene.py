"""One camera's tracks and rules. The agent and `edgefleet watch` both run this."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

import msgspec

from edgefleet_common.errors import InputError
from edgefleet_targets.tasks import Share, Tuning
from edgefleet_targets.tracking.rules import (
    Event,
    Line,
    LineWatch,
    State,
    StateWatch,
    Zone,
    ZoneWatch,
    directions_of,
    seconds_of,
)
from edgefleet_targets.tracking.tracker import Found, Tracker

MAX_RULES = 32
Listed = dict[str, Any]  # A prediction, as a reply has it.


class Rules(Tuning, frozen=True, kw_only=True):
    """What a camera does with its model's answers."""

    classes: tuple[str, ...] = ()  # It keeps only these. By default, all.
    track_threshold: Share = 0.4  # The score from which a box begins a track.
    lines: dict[str, Line] = msgspec.field(default_factory=dict)
    zones: dict[str, Zone] = msgspec.field(default_factory=dict)
    states: dict[str, State] = msgspec.field(default_factory=dict)

    def check(self) -> None:
        names = [*self.lines, *self.zones, *self.states]
        if len(names) > MAX_RULES or len(set(names)) < len(names):
            raise InputError(f"A camera has at most {MAX_RULES} rules, each with its own name.")
        for name, line in self.lines.items():
            if line.points[0] == line.points[1]:
                raise InputError(f"The line {name} needs two different points.")
            if line.direction not in (None, *(ways := directions_of(line))):
                raise InputError(
                    f"The line {name} is crossed {' or '.join(ways)}, not {line.direction}."
                )
        for zone in self.zones.values():
            seconds_of(zone.debounce), seconds_of(zone.dwell or 0)
        for state in self.states.values():
            seconds_of(state.debounce)


class _Watch(Protocol):
    @property
    def rule(self) -> object: ...


R = TypeVar("R")
W = TypeVar("W", bound=_Watch)


class Scene:
    def __init__(self) -> None:
        self._tracker, self._size = Tracker(), (0, 0)
        self._lines: dict[str, LineWatch] = {}
        self._zones: dict[str, ZoneWatch] = {}
        self._states: dict[str, StateWatch] = {}
        self._counts: Counter[tuple[str, str]] = Counter()

    def update(
        self, rules: Rules, predictions: list[Listed], size: tuple[int, int], now: float
    ) -> tuple[list[Listed], list[Event]]:
        """Returns what the camera keeps of one frame's answer, with tracks, and its events."""
        self._lines = _following(self._lines, rules.lines, LineWatch)
        self._zones = _following(self._zones, rules.zones, ZoneWatch)
        self._states = _following(self._states, rules.states, StateWatch)
        if size != self._size:
            self._size, self._tracker.tracks = size, []
        kept = [it for it in predictions if not rules.classes or it.get("label") in rules.classes]
        boxed = [it for it in kept if it.get("box")]
        found = [Found(tuple(it["box"]), it["label"], it["score"]) for it in boxed]
        for it, track in zip(
            boxed, self._tracker.update(found, now, rules.track_threshold), strict=True
        ):
            it["track"] = track.id if track else None
        tracks, events = self._tracker.tracks, list[Event]()
        for line in self._lines.values():
            events += line.update(tracks, size, now)
        for zone in self._zones.values():
            events += zone.update(tracks, size, now)
        # A classifier lists its runners-up too, and those are not its answer.
        best = kept[0].get("label") if kept and (boxed or kept[0] is predictions[0]) else None
        for state in self._states.values():
            events += state.update(best, now)
        self._counts.update((it.rule, it.direction or it.type) for it in events)
        return kept, events

    def describe(self) -> dict[str, dict[str, object]]:
        """Each rule's counts since the start, and what it holds now. Another thread may ask."""
        rules: dict[str, dict[str, object]] = {name: {} for name in self._lines}
        rules |= {name: {"occupancy": it.occupancy} for name, it in self._zones.items()}
        rules |= {name: {"label": it.label} for name, it in self._states.items()}
        for (name, kind), count in list(self._counts.items()):
            rules.get(name, {})[kind] = count
        return rules


def _following(
    watches: dict[str, W], rules: Mapping[str, R], make: Callable[[str, R], W]
) -> dict[str, W]:
    """A rule that has not changed keeps what it has seen."""
    return {
        name: watches[name] if name in watches and watches[name].rule == rule else make(name, rule)
        for name, rule in rules.items()
    }
