"""The rule for a sound: how it is set, and when it gives an event."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import msgspec

from edgefleet_targets.tasks import Share
from edgefleet_targets.tracking.rules import Duration, Event, seconds_of

ROUNDING = 0.02  # Seconds. The times of windows follow a clock that is being corrected.


class SoundRule(msgspec.Struct, frozen=True, kw_only=True):
    classes: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]  # Any of them counts.
    threshold: Share = 0.5
    debounce: Duration = 0  # From the first window that has it to the one that raises the event.
    quiet: Duration = 2  # How long it must be gone, to have ended.


class SoundWatch:
    def __init__(self, name: str, rule: SoundRule, before: "SoundWatch | None") -> None:
        self.name, self.rule = name, rule
        self._debounce, self._quiet = seconds_of(rule.debounce), seconds_of(rule.quiet)
        self.label: str | None = before.label if before else None  # While it is heard.
        self._last: float = before._last if before else 0.0
        self._since: float | None = None

    def resume(self, label: str, now: float) -> None:
        """Takes up a sound from before a restart, with no event."""
        self.label, self._last = label, now

    def update(
        self, predictions: Sequence[Mapping[str, Any]], now: float, *, after_gap: bool
    ) -> Iterator[Event]:
        own = (it for it in predictions if it.get("label") in self.rule.classes)
        best = max(own, key=lambda it: it["score"], default=None)
        if best is None or best["score"] <= self.rule.threshold:
            self._since = None
            if self.label is not None and now - self._last >= self._quiet - ROUNDING:
                yield self._event("ended", self._last)
                self.label = None
            return
        self._since, self._last = now if self._since is None or after_gap else self._since, now
        if self.label is None and now - self._since >= self._debounce - ROUNDING:
            self.label = best["label"]
            yield self._event("heard", self._since, best["score"])

    def _event(self, kind: str, time: float, score: float | None = None) -> Event:
        return Event(
            type=kind,
            rule=self.name,
            time=time,
            track=None,
            label=self.label,
            box=None,
            score=score,
        )
