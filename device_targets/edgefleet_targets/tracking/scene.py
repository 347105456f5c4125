"""One camera's tracks and rules. The agent and `edgefleet watch` both run this."""

import math
import statistics
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol, TypeVar

import msgspec

from edgefleet_common.errors import InputError
from edgefleet_common.toml import suggestion
from edgefleet_targets.tasks import Prediction, Share, Tuning, combined
from edgefleet_targets.tracking.rules import (
    Event,
    Line,
    LineWatch,
    Point,
    State,
    StateWatch,
    Zone,
    ZoneWatch,
    directions_of,
    has_area,
    seconds_of,
)
from edgefleet_targets.tracking.sounds import SoundRule, SoundWatch
from edgefleet_targets.tracking.tracker import LOST_FRAMES, Box, Found, Track, Tracker

MAX_RULES = 32
STILL_SECONDS = 1.0  # While nothing moves, the model still sees a frame this often,
SEARCH_SECONDS = 0.3  # or this often while a track is missing.
GAP_SECONDS, GAP_FACTOR = 1.5, 4  # Frames had a gap if past both: that many times the usual.
STRANGER_SECONDS = 15  # After a longer gap, who is over a line may be somebody else.
LISTED_SOUNDS = 20  # So that a rule hears its class behind louder ones, under any threshold.
Listed = dict[str, Any]  # A prediction, as a reply has it.


class Rules(Tuning, frozen=True, kw_only=True):
    """What a camera does with its model's answers."""

    classes: tuple[str, ...] = ()  # It keeps only these. By default, all.
    track_threshold: Share = 0.4  # The score from which a box begins a track.
    skip_still: bool = True  # Whether the model is spared the frames in which nothing moves.
    lines: dict[str, Line] = msgspec.field(default_factory=dict)
    zones: dict[str, Zone] = msgspec.field(default_factory=dict)
    states: dict[str, State] = msgspec.field(default_factory=dict)
    sounds: dict[str, SoundRule] = msgspec.field(default_factory=dict)

    @property
    def rule_names(self) -> list[str]:
        return [*self.lines, *self.zones, *self.states, *self.sounds]

    @property
    def tuning(self) -> Tuning | None:
        """What it asks of the model."""
        return combined(Tuning(top_k=LISTED_SOUNDS), self) if self.sounds else self

    def check(self) -> None:
        names = self.rule_names
        if len(names) > MAX_RULES or len(set(names)) < len(names):
            raise InputError(f"A camera has at most {MAX_RULES} rules, each with its own name.")
        for name, line in self.lines.items():
            if line.points[0] == line.points[1]:
                raise InputError(f"The line {name} needs two different points.")
            if line.direction not in (None, *(ways := directions_of(line))):
                raise InputError(
                    f"The line {name} is crossed {' or '.join(ways)}, not {line.direction}."
                )
        for name, zone in self.zones.items():
            if not has_area(zone):
                raise InputError(
                    f"The points of the zone {name} lie on one line. Move one of them."
                )
        durations = [it.debounce for it in (self.zones | self.states | self.sounds).values()]
        durations += [it.dwell or 0 for it in self.zones.values()]
        for duration in (*durations, *(it.quiet for it in self.sounds.values())):
            seconds_of(duration)
        for name, rule in (self.lines | self.zones | self.sounds).items() if self.classes else ():
            if rule.classes and set(rule.classes).isdisjoint(self.classes):
                raise InputError(
                    f"The rule {name} would count nothing. Add its classes to the camera's."
                )

    def misfit(self, labels: Sequence[str], *, has_boxes: bool) -> str | None:
        """Why a model with these classes would leave a rule with nothing to count."""
        placed = self.lines | self.zones
        if placed and not has_boxes:
            return f"The model gives no boxes, and {min(placed)} needs them. Use a detector."
        named = {
            *self.classes,
            *(it for rule in (placed | self.sounds).values() for it in rule.classes),
        }
        if labels and (label := min(named.difference(labels), default=None)) is not None:
            return f"The model has no class {label!r}. {suggestion(label, labels)[:200]}"
        return None

    def are_alike(self, label: str, other: str) -> bool:
        """Whether no rule tells two labels apart."""
        rules = (*self.lines.values(), *self.zones.values())
        return all((label in it.classes) == (other in it.classes) for it in rules)


class Overlay(msgspec.Struct, frozen=True):
    """What to draw on a frame."""

    outlines: Sequence[Sequence[Point]] = ()
    predictions: Sequence[Prediction] = ()
    captions: Sequence[str] = ()


class _Visit(msgspec.Struct, frozen=True):
    zone: str
    track: int
    label: str
    box: Box
    has_dwelt: bool


class Memory(msgspec.Struct, frozen=True):
    """What a scene must know after a restart, to count nobody twice."""

    last_id: int = 0
    size: tuple[int, int] = (0, 0)
    visits: Sequence[_Visit] = ()
    labels: dict[str, str | None] = {}  # Of its states, and of the sounds that go on.


class _Watch(Protocol):
    @property
    def rule(self) -> object: ...


R = TypeVar("R")
W = TypeVar("W", bound=_Watch)


class Scene:
    def __init__(self, memory: Memory | None = None) -> None:
        self._memory = memory  # Until the first frame.
        self._tracker, self._size = Tracker(memory.last_id if memory else 0), (0, 0)
        self._lines: dict[str, LineWatch] = {}
        self._zones: dict[str, ZoneWatch] = {}
        self._states: dict[str, StateWatch] = {}
        self._sounds: dict[str, SoundWatch] = {}
        self._counts: Counter[tuple[str, str]] = Counter()
        self._best: str | None = None
        self._kept: list[Listed] = []
        self._answered, self._now = -math.inf, 0.0
        self._steps = deque([0.0], maxlen=9)  # Between the latest frames, in seconds.

    def update(
        self,
        rules: Rules,
        predictions: list[Listed],
        size: tuple[int, int],
        now: float,
        *,
        after_gap: bool = False,
    ) -> tuple[list[Listed], list[Event]]:
        """Returns what the camera keeps of one frame's answer, with tracks, and its events."""
        is_stale = self._is_a_gap(now) and now - self._now > STRANGER_SECONDS
        self._lines = _following({} if is_stale else self._lines, rules.lines, LineWatch)
        self._zones = _following(self._zones, rules.zones, ZoneWatch)
        self._states = _following(self._states, rules.states, StateWatch)
        self._sounds = _following(self._sounds, rules.sounds, SoundWatch)
        after_gap = after_gap or self._is_a_gap(now)
        if memory := self._memory:
            self._recall(memory, now)
        if memory or after_gap or size != self._size:
            width, height = self._size if all(self._size) else size
            self._tracker.resume(now, (size[0] / width, size[1] / height))
        self._now = self._now if all(self._size) else now
        self._size, self._answered = size, now
        kept = [it for it in predictions if not rules.classes or it.get("label") in rules.classes]
        boxed = [it for it in kept if it.get("box")]
        found = [Found(tuple(it["box"]), it["label"], it["score"]) for it in boxed]
        owners = self._tracker.update(
            found, now, rules.track_threshold, self._stays_at, rules.are_alike
        )
        for it, track in zip(boxed, owners, strict=True):
            it["track"] = track.id if track else None
        self._kept = kept
        # A classifier lists its runners-up too, and those are not its answer.
        is_answer = kept and (boxed or "mask" in kept[0] or kept[0] is predictions[0])
        self._best = kept[0].get("label") if is_answer else None
        heard = [
            it
            for sound in self._sounds.values()
            for it in sound.update(kept, now, after_gap=after_gap)
        ]
        return kept, self._run_rules(now, heard)

    def at_rest(self, rules: Rules, now: float) -> list[Box] | None:
        """The boxes that may fidget, if a frame in which nothing moves can do without the model.

        What has always been there, such as a table, is not among them: people pass in front of it.
        """
        tracks = self._tracker.tracks
        is_open = any(0 < it.missed < LOST_FRAMES or not it.id for it in tracks) or any(
            it.is_changing for it in self._states.values()
        )
        longest = SEARCH_SECONDS if any(it.missed for it in tracks) else STILL_SECONDS
        if is_open or not rules.skip_still or now - self._answered >= longest:
            return None
        return [it.box for it in tracks if not it.missed and it.has_travelled]

    def hold(self, now: float) -> list[Event]:
        """Takes a frame in which nothing has moved since the last answer."""
        self._tracker.hold(now)
        return self._run_rules(now)

    def memory(self) -> Memory:
        visits = [
            _Visit(name, track.id, track.label, track.box, has_dwelt)
            for name, zone in self._zones.items()
            for track, has_dwelt in zone.visitors()
        ]
        return Memory(self._tracker.last_id, self._size, visits, self.labels())

    def labels(self) -> dict[str, str | None]:
        """Of the states that have settled, and of the sounds that go on."""
        heard = {name: it.label for name, it in self._sounds.items() if it.label is not None}
        return {name: it.label for name, it in self._states.items() if it.has_settled} | heard

    def overlay(self, event: Event | None = None) -> Overlay:
        """Its rules, with all its tracks and counts, or with one event."""
        outlines: list[Sequence[Point]] = [it.rule.points for it in self._lines.values()]
        outlines += [(*it.rule.points, it.rule.points[0]) for it in self._zones.values()]
        if event:
            boxes = [self._shown(event.track, event.label, event.box)] if event.box else []
            what = event.direction or ("" if event.box else f"to {event.label or 'nothing'}")
            return Overlay(outlines, boxes, [f"{event.rule}: {event.type} {what}"])
        seen = [it for it in self._tracker.tracks if it.id and not it.missed]
        captions = [
            f"{name}: {', '.join(f'{key} {value}' for key, value in facts.items()) or 0}"
            for name, facts in self.describe().items()
        ]
        regions = [it for listed in self._kept if not listed.get("box") for it in _read(listed)]
        tracked = [self._shown(it.id, it.label, it.box) for it in seen]
        return Overlay(outlines, [*tracked, *regions], captions)

    def describe(self) -> dict[str, dict[str, object]]:
        """Each rule's counts since the start, and what it holds now. Another thread may ask."""
        rules: dict[str, dict[str, object]] = {name: {} for name in self._lines}
        rules |= {name: {"occupancy": it.occupancy} for name, it in self._zones.items()}
        rules |= {name: {"label": it.label} for name, it in (self._states | self._sounds).items()}
        for (name, kind), count in list(self._counts.items()):
            rules.get(name, {})[kind] = count
        return rules

    def _shown(self, track: int | None, label: str | None, box: Box) -> Prediction:
        """A track as it is drawn: with the mask, keypoints or corners that it had last."""
        own = (it for listed in self._kept if listed.get("track") == track for it in _read(listed))
        last = next(own, Prediction(0, "", 1))
        named = {"index": track or 0, "label": f"{label} {track}", "score": 1.0, "box": box}
        return msgspec.structs.replace(last, **named)

    def _run_rules(self, now: float, heard: Sequence[Event] = ()) -> list[Event]:
        self._steps.append(now - self._now)
        self._now = now
        tracks, events = self._tracker.tracks, list(heard)
        for line in self._lines.values():
            events += line.update(tracks, self._size, now)
        for zone in self._zones.values():
            events += zone.update(tracks, self._size, now)
        for state in self._states.values():
            events += state.update(self._best, now)
        self._counts.update((it.rule, it.direction or it.type) for it in events)
        return events

    def _is_a_gap(self, now: float) -> bool:
        step = now - self._now
        return step > GAP_SECONDS and step > GAP_FACTOR * statistics.median(self._steps)

    def _stays_at(self, track: Track, box: Box) -> bool:
        return any(it.holds(track, box, self._size) for it in self._zones.values())

    def _recall(self, memory: Memory, now: float) -> None:
        self._memory, self._size, self._now, tracks = None, memory.size, now, dict[int, Track]()
        for visit in memory.visits:
            if zone := self._zones.get(visit.zone):
                track = Track(Found(visit.box, visit.label, 1), now, visit.track)
                zone.admit(tracks.setdefault(track.id, track), now, has_dwelt=visit.has_dwelt)
        self._tracker.tracks = list(tracks.values())
        for name in self._states.keys() & memory.labels.keys():
            self._states[name].settle_on(memory.labels[name])
        for name, sound in self._sounds.items():
            if label := memory.labels.get(name):
                sound.resume(label, now)


def _read(listed: Listed) -> list[Prediction]:
    """The prediction, with its parts' answers. A plugin's reply may be anything."""
    own = Prediction.__struct_fields__
    parts = {key: it for key, it in listed.items() if key not in own and isinstance(it, list)}
    with suppress(msgspec.ValidationError):
        if parts or listed.keys() & {"mask", "keypoints", "corners"}:
            return [msgspec.convert(listed | {"extra": parts or None}, Prediction)]
    return []


def _following(
    watches: dict[str, W], rules: Mapping[str, R], make: Callable[[str, R, W | None], W]
) -> dict[str, W]:
    """The watch of a rule that has changed is made from the one before."""
    return {
        name: it if (it := watches.get(name)) and it.rule == rule else make(name, rule, it)
        for name, rule in rules.items()
    }
